// Operators over the ranks of an MPI communicator, which multiply while their data travels. Link
// tilefold::distributed. Results equal those of one process, bit for bit: see docs/distributed.md.
//
// Everything here is collective: all the ranks call it, in the same order. If the ranks disagree on
// shapes or formats, or one has a bad argument, all throw the same Error and write nothing. After
// any other exception on one rank, the rest throw a std::runtime_error that repeats its message.
//
// MPI is called on the calling thread only, so MPI_THREAD_FUNNELED is enough. The messages use a
// duplicate of the communicator, which is kept with the exchange buffers until that is freed.
// `Context::workspace` is not used.
#pragma once

#include <mpi.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "tilefold/checkpoint.hpp"
#include "tilefold/experts.hpp"
#include "tilefold/matmul.hpp"

namespace tilefold::distributed {

/// How rows move between the ranks. No setting changes a bit of the result.
struct Pipeline {
  /// The pieces into which the rows are cut, at most. 0 lets the plan choose, and 1 overlaps
  /// nothing.
  std::int64_t chunks = 0;
  /// The chunks that may be under way at once, each with its own buffer.
  std::int64_t depth = 4;
};

/// Each of R ranks holds `x` of `[S, H]`, and `w` of `[N, R * H]`. With b = S / R, rank r computes
/// `matmul(A, w, out, options)` for the b rows `A[i, s * H + h] = x_of_rank_s[r * b + i, h]`.
///
/// `x` travels in its own format. An int8 row's scale becomes a group scale of A, with `group = H`.
/// If `x` has MX blocks or groups, their size must divide H.
void all_to_all_matmul(const View& x, const PackedWeights& w, const MutableView& out, MPI_Comm comm,
                       const MatmulOptions& options = {}, const Pipeline& pipeline = {},
                       const Context& context = {});

/// Each of R ranks computes `matmul(a, w, C, options)`, with C of `[S, N]`. With c = N / R, rank r
/// receives the floats `out[s * S + i, j] = C_of_rank_s[i, r * c + j]`, of shape `[R * S, c]`.
void matmul_all_to_all(const View& a, const PackedWeights& w, const MutableView& out, MPI_Comm comm,
                       const MatmulOptions& options = {}, const Pipeline& pipeline = {},
                       const Context& context = {});

/// An expert layer whose experts are spread over the ranks.
class Experts {
 public:
  /// `local` holds this rank's experts, which are numbered after those of the ranks before it.
  /// Ranks may hold different numbers, even none. `comm` must outlive the calls of the layer.
  Experts(tilefold::Experts local, MPI_Comm comm);

  /// As `tilefold::Experts`, on this rank's own tokens, of which it may have any number. The ids
  /// count through the experts of all the ranks.
  void operator()(const View& x, const Routing& routing, const MutableView& out,
                  const Context& context = {}) const;

  /// Of all the ranks together. This and the rest are not collective.
  std::int64_t expert_count() const { return firsts_.back(); }
  std::int64_t first_expert() const { return firsts_[rank_]; }
  const tilefold::Experts& local() const { return local_; }

 private:
  tilefold::Experts local_;
  MPI_Comm comm_;
  int rank_ = 0;
  std::vector<std::int64_t> firsts_;  // each rank's first expert, and then the total
  std::string terms_;  // what the ranks compare, to be sure that they call the same layer
};

/// Shares out a layer's experts evenly, or the range that `options` names. Each rank reads only its
/// own from the checkpoint. `settings` are as for a Checkpoint.
Experts load_experts(const std::filesystem::path& path, std::int64_t layer, MPI_Comm comm,
                     const LoadOptions& options = {}, const Context& context = {},
                     const ModelSettings& settings = {});

/// Runs `work` on each rank, and if it throws on any, throws on all as the operators do. A rank
/// that cannot even make a call that the others make may call this in its place, with `work` that
/// throws.
void together(MPI_Comm comm, const std::function<void()>& work);

}  // namespace tilefold::distributed
