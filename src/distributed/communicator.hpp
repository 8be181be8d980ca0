// What the library keeps for a user's communicator, and how its ranks come to one verdict.
#pragma once

#include <mpi.h>

#include <exception>
#include <span>
#include <string>
#include <string_view>

#include "support/arena.hpp"
#include "support/function_ref.hpp"
#include "support/pages.hpp"

namespace tilefold::detail {

/// What a rank brings to an agreement.
struct Terms {
  /// Whatever must be the same on all the ranks, in words fit for an error message.
  std::string text = {};
  /// The ranks settle on the least of these.
  Index offer = 0;
};

class Communicator {
 public:
  /// MPI counts are ints, and Linux moves less than 2 GiB at a time.
  static constexpr Index default_message_limit = Index{1} << 30;

  /// Collective the first time. The result lives until `comm` is freed.
  static Communicator& of(MPI_Comm comm, std::string_view operation);

  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  /// An MPI call that fails on this ends the job, so its status needs no check.
  MPI_Comm handle() const { return handle_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Runs `prepare`, and returns the least offer if it succeeds on every rank with the same text.
  /// Otherwise every rank throws. All agreements look alike to MPI, so ranks that are in different
  /// operators still meet here.
  Index agree(std::string_view operation, FunctionRef<Terms()> prepare) const;
  /// Ends the job, when the other ranks would otherwise wait for this one forever.
  [[noreturn]] void abort(const char* why) const;

  /// At least `bytes` of exchange buffers, which are kept for the next call.
  std::span<std::byte> buffers(Index bytes);
  /// Calls `lay_out` twice, to count and then to carve them.
  void in_buffers(FunctionRef<void(Arena&)> lay_out);
  Index buffer_bytes() const { return Index(buffers_.size()); }

  /// Longer messages are split.
  Index message_limit = default_message_limit;
  /// What a byte takes between the slowest pair of neighbours, as measured once. 0 for one rank.
  double seconds_per_byte = 0;

 private:
  explicit Communicator(MPI_Comm original);

  double time_link();
  std::string broadcast(std::string text, int root) const;
  [[noreturn]] void throw_failure(const std::exception_ptr& own, int root) const;
  [[noreturn]] void throw_disagreement(const std::string& own) const;

  MPI_Comm handle_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  Pages buffers_;
};

}  // namespace tilefold::detail
