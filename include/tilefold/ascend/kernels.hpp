// Kernels written against the model, on the library's own tile schedules. Operands are as in
// tilefold::matmul, but unpacked: `a` is `[M, K]`, and `w` is `[N, K]` in the same format. Views
// need data only if the program is to be executed.
#pragma once

#include <cstdint>
#include <span>

#include "tilefold/ascend/program.hpp"
#include "tilefold/ascend/tiling.hpp"
#include "tilefold/tuning.hpp"

namespace tilefold::ascend {

/// `out = a @ w.T`, in any float format. MX operands stay on the cube cores. With int8 operands,
/// which have one scale per row, the sums pass through a ring in the workspace to the vector cores.
Program matmul_kernel(const Chip& chip, const View& a, const View& w, const MutableView& out,
                      const Tiling& tiling);

/// Consecutive `counts` rows of int8 `a`, which sum to M, meet the matrices of `w`, `[E, N, K]`.
/// `out` is floats of `[M, N]`.
Program grouped_kernel(const Chip& chip, const View& a, const View& w,
                       std::span<const std::int64_t> counts, const MutableView& out,
                       const Tiling& tiling, RowSchedule schedule = RowSchedule::automatic);

/// Group g multiplies its own `counts[g]` columns of int8 `a` and `w` into matrix g of `out`, which
/// is floats of `[G, M, N]`. The counts sum to K.
Program grouped_k_kernel(const Chip& chip, const View& a, const View& w,
                         std::span<const std::int64_t> counts, const MutableView& out,
                         const Tiling& tiling);

/// As `grouped_kernel`, followed by SwiGLU and quantization.
/// `out` is int8 `[M, N / 2]`: SwiGLU of the two halves of N, quantized per row. A tile's columns
/// are half gate and half up, so they must be a multiple of 64.
Program grouped_swiglu_kernel(const Chip& chip, const View& a, const View& w,
                              std::span<const std::int64_t> counts, const MutableView& out,
                              const Tiling& tiling, RowSchedule schedule = RowSchedule::automatic);

struct Exchange {
  int ranks = 2;
  /// The pieces into which the rows are cut, at most. 0 gives one for each round of tiles.
  std::int64_t chunks = 0;
};

/// One rank of an all-to-all followed by a matmul. `a` is the matrix after the exchange: equal
/// slices of K come from this rank and then from the others. An MX slice is a multiple of 64, and
/// an int8 slice is one group of scales. The vector cores send the others' scales over the link,
/// and then their rows through a ring of four chunks, while the cube accumulates rank by rank. All
/// ranks do the same work, so what this one sends stands for what it receives.
Program all_to_all_kernel(const Chip& chip, const View& a, const View& w, const MutableView& out,
                          const Tiling& tiling, const Exchange& exchange);

}  // namespace tilefold::ascend
