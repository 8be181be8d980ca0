// How the model's kernels cut a matmul up: a pure function of the chip and the shape.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tilefold/ascend/chip.hpp"

namespace tilefold::ascend {

/// `[m, k] @ [n, k].T`, with both operands in `format`: int8 or an MX format.
struct MatmulShape {
  Format format = Format::mxfp4;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;

  friend bool operator==(const MatmulShape&, const MatmulShape&) = default;
};

struct Tiling {
  /// The base tile. Its rows are a multiple of 16, and its columns of 32.
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  /// The values along K in one transfer to L1, and in one MMAD: multiples of 64.
  std::int64_t l1_depth = 0;
  std::int64_t l0_depth = 0;
  /// The values along K whose MX scales travel together: a multiple of `l1_depth`.
  std::int64_t scale_depth = 0;
  /// MTE2 preloads `l1_stages - 1` slices ahead, into the next tile if need be.
  int l1_stages = 1;
  int l0_stages = 1;
  int l0c_stages = 1;
  /// Tiles per core in the ring from the cube to the vector cores.
  int workspace_stages = 2;

  bool sliding_window = false;
  /// Even out a thin last row of tiles with the others, and split the last tiles among idle cores.
  bool tail_balance = false;
  bool unit_flag = false;
  bool separate_banks = false;
  bool resident_a = false;
  /// For an operand that is read only once.
  bool a_bypasses_l2 = false;
  bool b_bypasses_l2 = false;

  /// Why A is resident or streamed.
  std::string residency_reason = {};
};

inline constexpr int last_step = 7;

/// A zero leaves a size to the planner.
struct TilingOptions {
  /// Each step keeps the earlier ones. 0: single buffers, tiles column by column. 1: ping-pong.
  /// 2: sliding window. 3: tail balance. 4: unit flag. 5: separate banks. 6: merged scale loads.
  /// 7: A resident, if it fits. With no step, the same as 7, but A is resident only if it is
  /// reused.
  std::optional<int> step = {};
  /// Overrides the step. If true, an A that does not fit is an Error.
  std::optional<bool> resident_a = {};
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t l1_depth = 0;
  std::int64_t scale_depth = 0;
};

/// Throws Error if the chip lacks the format, or the sizes asked for do not fit it.
Tiling plan_tiling(const Chip& chip, const MatmulShape& shape, const TilingOptions& options = {});

}  // namespace tilefold::ascend
