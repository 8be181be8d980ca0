// The processes over which `tilefold run` spreads a layer: one, or those that mpirun started.
// Rank 0 does what a single process would, and the others only serve it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "support/arithmetic.hpp"
#include "tilefold/experts.hpp"

namespace tilefold::cli {

/// This class is the single process. ranks_mpi.cpp derives the rest.
class Ranks {
 public:
  /// The experts in a rank's `share`, and text that is the same wherever the whole layer is.
  struct Loaded {
    Experts experts;
    std::string identity = {};
  };
  using Loader = std::function<Loaded()>;

  /// Joins the MPI job, if a launcher started this process as part of one.
  static std::unique_ptr<Ranks> join();
  virtual ~Ranks() = default;

  int index() const { return index_; }
  int count() const { return count_; }
  detail::Range share(std::int64_t total) const {
    return detail::Range{0, total}.share(index_, count_);
  }

  /// For the other ranks: follows rank 0 until it is done. Rank 0 reports their errors.
  virtual void serve(const Loader&) {}

  /// The rest is for rank 0.
  virtual void load(const Loader& loader) {
    Loaded loaded = loader();
    local_ = std::move(loaded.experts);
    identity_ = std::move(loaded.identity);
    packed_bytes_ = std::int64_t(local_->gate_up().size_bytes() + local_->down().size_bytes());
  }

  /// Runs the whole layer. `x` and `y` are contiguous float32.
  virtual void run(const View& x, const Routing& routing, const MutableView& y) {
    (*local_)(x, routing, y);
  }

  /// Of all the ranks together.
  std::int64_t packed_bytes() const { return packed_bytes_; }

 protected:
  int index_ = 0;
  int count_ = 1;
  std::optional<Experts> local_;
  std::string identity_;
  std::int64_t packed_bytes_ = 0;
};

/// Defined only in a build with MPI.
std::unique_ptr<Ranks> join_mpi_job();

}  // namespace tilefold::cli
