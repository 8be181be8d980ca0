#include "ascend/tiling.hpp"

#include "tilefold/matmul.hpp"

namespace tilefold::ascend {
namespace detail {
namespace {

constexpr Index base_columns = 256;
/// Deeper slices would delay the first MMAD for little gain.
constexpr Index deepest_slice = 512;
constexpr Index usual_scale_depth = 1024;
/// A slice whose sums leave L0C costs about as much as this many transfers of scales.
constexpr Index drained_slice_cost = 4;
constexpr Index largest_extent = Index{1} << 24;

void require_multiple(const char* name, Index value, Index step) {
  if (value < step || value % step != 0 || value > largest_extent) {
    fail("the tiling's ", name, " is ", value, ", and must be a multiple of ", step, " from ", step,
         " to ", largest_extent);
  }
}

class Planner {
 public:
  Planner(const Chip& chip, const MatmulShape& shape, const TilingOptions& options, Adder adder)
      : chip_(chip),
        shape_(shape),
        options_(options),
        adder_(adder),
        step_(options.step.value_or(last_step)) {}

  Tiling plan() {
    if (step_ < 0 || step_ > last_step) fail("the step is ", step_, ", and must be 0 to 7");
    if (options_.l1_depth != 0) require_multiple("L1 depth", options_.l1_depth, depth_step);
    if (options_.scale_depth != 0) {
      require_multiple("scale depth", options_.scale_depth,
                       std::max(options_.l1_depth, depth_step));
    }
    choose_tile();
    choose_residency();
    if (!fit_l1(tiling_.resident_a)) {
      fail("no slices of a ", tiling_.rows, "x", tiling_.columns,
           " tile with these depths fit the ", chip_.l1, " bytes of L1");
    }
    choose_l0_depth();

    const int stages = step_ >= 1 ? 2 : 1;
    tiling_.l1_stages = tiling_.l0_stages = stages;
    tiling_.l0c_stages = 2 * sum_bytes(tiling_.columns) <= chip_.l0c ? stages : 1;
    tiling_.sliding_window = step_ >= 2;
    tiling_.tail_balance = step_ >= 3;
    tiling_.unit_flag = step_ >= 4;
    tiling_.separate_banks = step_ >= 5;
    tiling_.a_bypasses_l2 = step_ >= 6 && shape_.n <= tiling_.columns && !splits_tiles();
    tiling_.b_bypasses_l2 = step_ >= 6 && strips() == 1;
    return tiling_;
  }

 private:
  Index cores() const { return chip_.cube_cores; }
  Index strips() const { return divide_up(shape_.m, tiling_.rows); }
  Index tiles() const { return strips() * divide_up(shape_.n, tiling_.columns); }
  Index depth() const { return round_up(shape_.k, depth_step); }
  Index sum_bytes(Index columns) const { return bytes_of(Format::float32, tiling_.rows, columns); }
  Index element_bytes(Index rows, Index k) const { return bytes_of(shape_.format, rows, k); }
  Index scale_size(Index rows, Index k) const {
    return is_mx(shape_.format) ? rows * k / mx_block : 0;
  }

  /// Whether tail balance shares some tile, and so its rows of A, among several cores.
  bool splits_tiles() const {
    const Index left = tiles() % cores();
    return left != 0 && (tiling_.resident_a || 2 * left <= cores());
  }

  /// The base tile fills L0C. A lower tile takes the width that frees, while no core goes without.
  void choose_tile() {
    const Index base_rows =
        std::max(fractal, round_down(chip_.l0c / sizeof(float) / base_columns, fractal));
    tiling_.rows =
        options_.rows != 0 ? options_.rows : std::min(base_rows, round_up(shape_.m, fractal));
    require_multiple("rows", tiling_.rows, fractal);
    tiling_.columns = options_.columns;
    if (options_.columns == 0) {
      tiling_.columns = 2 * base_columns;
      while (tiling_.columns > 2 * panel_columns && sum_bytes(tiling_.columns) > chip_.l0c) {
        tiling_.columns /= 2;
      }
      while (tiling_.rows < base_rows && tiling_.columns > base_columns / 2 && tiles() < cores()) {
        tiling_.columns /= 2;
      }
      tiling_.columns = std::min(tiling_.columns, round_up(shape_.n, 2 * panel_columns));
    }
    require_multiple("columns", tiling_.columns, panel_columns);
    if (sum_bytes(tiling_.columns) > chip_.l0c) {
      fail("a ", tiling_.rows, "x", tiling_.columns, " tile needs ", sum_bytes(tiling_.columns),
           " bytes of L0C, and ", chip_.name, " has ", chip_.l0c);
    }
  }

  void choose_residency() {
    const Index bytes = element_bytes(tiling_.rows, depth());
    const Index weights = element_bytes(shape_.n, depth());
    const bool automatic = !options_.step && !options_.resident_a;
    std::string& reason = tiling_.residency_reason;
    if (!options_.resident_a.value_or(step_ == last_step)) {
      reason = "residency was not asked for";
    } else if (bytes > chip_.l1 / 2) {
      reason = "residency is refused, as a tile's rows of A take " + std::to_string(bytes) +
               " bytes, over half of L1";
    } else if (!fit_l1(true)) {
      reason = "residency is refused, as A would leave no room in L1 for slices of B";
    } else if (automatic && (tiles() <= cores() || shape_.n <= tiling_.columns)) {
      reason = "no core would use its rows of A twice";
    } else if (automatic && strips() > 1 && weights > chip_.l2 / 2) {
      reason = "B is too large for L2 without the sliding window";
    } else {
      reason = "a tile's rows take " + std::to_string(bytes) + " bytes, within half of L1";
      tiling_.resident_a = true;
    }
    if (options_.resident_a.value_or(false) && !tiling_.resident_a) fail(reason);
  }

  /// With double buffers, even at step 0, so that the steps differ in one thing at a time.
  bool l1_holds(bool resident, Index slice, Index scales) const {
    const Index streamed = tiling_.columns + (resident ? 0 : tiling_.rows);
    const Index kept = resident ? tiling_.rows : 0;
    return 2 * (element_bytes(streamed, slice) + scale_size(streamed, scales)) +
               element_bytes(kept, depth()) + scale_size(kept, depth()) <=
           chip_.l1;
  }

  /// The most scales, up to `limit`, that fit beside slices of this depth. 0 if none do.
  Index scales_beside(bool resident, Index slice, Index limit) const {
    if (const Index wish = options_.scale_depth; wish != 0) {
      return wish % slice == 0 && l1_holds(resident, slice, wish) ? wish : 0;
    }
    Index scales = round_up(std::min(limit, depth()), slice);
    while (scales > 0 && !l1_holds(resident, slice, scales)) scales -= slice;
    return scales;
  }

  /// Every transfer pays a latency, so this takes the depths that need the fewest.
  bool fit_l1(bool resident) {
    const Index wish = options_.l1_depth;
    const bool drains = adder_ == Adder::vectors;
    const Index deepest = drains ? depth() : std::min(deepest_slice, depth());
    Index fewest = 0;
    for (Index slice = wish != 0 ? wish : deepest; slice >= std::max(wish, depth_step);
         slice -= depth_step) {
      const Index scales = scales_beside(resident, slice, depth());
      if (scales == 0) continue;
      const Index transfers = divide_up(depth(), slice) * (drains ? drained_slice_cost : 1) +
                              (is_mx(shape_.format) ? divide_up(depth(), scales) : 0);
      // Of equals, the vector cores get the most even slices.
      if (fewest != 0 && transfers >= fewest + int(drains)) continue;
      fewest = transfers;
      tiling_.l1_depth = slice;
      tiling_.scale_depth =
          step_ >= 6 ? scales : scales_beside(resident, slice, drains ? slice : usual_scale_depth);
    }
    return fewest != 0;
  }

  void choose_l0_depth() {
    const auto l0_holds = [&](Index k) {
      return 2 * element_bytes(tiling_.rows, k) <= chip_.l0a &&
             2 * element_bytes(tiling_.columns, k) <= chip_.l0b &&
             2 * scale_size(std::max(tiling_.rows, tiling_.columns), k) <= chip_.l0_scales;
    };
    Index k = depth_step;
    if (!l0_holds(k)) {
      fail("two slices of a ", tiling_.rows, "x", tiling_.columns, " tile do not fit L0A and L0B");
    }
    while (k < tiling_.l1_depth && l0_holds(2 * k)) k *= 2;
    tiling_.l0_depth = std::min(k, tiling_.l1_depth);
  }

  const Chip& chip_;
  const MatmulShape& shape_;
  const TilingOptions& options_;
  Adder adder_;
  int step_;
  Tiling tiling_;
};

}  // namespace

void validate(const Chip& chip, const MatmulShape& shape) {
  validate(chip);
  if (shape.format != Format::int8 && !is_mx(shape.format)) {
    fail("the model's kernels take int8 or an MX format, not ", shape.format);
  }
  if (chip.multiply_adds(shape.format) == 0) fail(chip.name, " cannot multiply ", shape.format);
  if (std::min({shape.m, shape.n, shape.k}) < 1 || std::max(shape.m, shape.n) > largest_extent ||
      shape.k > max_k) {
    fail("M, N and K are ", shape.m, ", ", shape.n, " and ", shape.k, "; M and N must be 1 to ",
         largest_extent, ", and K 1 to ", max_k);
  }
}

void validate(const Tiling& tiling) {
  require_multiple("rows", tiling.rows, fractal);
  require_multiple("columns", tiling.columns, panel_columns);
  require_multiple("L1 depth", tiling.l1_depth, depth_step);
  require_multiple("L0 depth", tiling.l0_depth, depth_step);
  require_multiple("scale depth", tiling.scale_depth, tiling.l1_depth);
  for (const int stages :
       {tiling.l1_stages, tiling.l0_stages, tiling.l0c_stages, tiling.workspace_stages}) {
    if (stages < 1 || stages > 4) fail("the tiling has ", stages, " stages, and must have 1 to 4");
  }
}

Tiling plan_tiling(const Chip& chip, const MatmulShape& shape, const TilingOptions& options,
                   Adder adder) {
  validate(chip, shape);
  return Planner(chip, shape, options, adder).plan();
}

}  // namespace detail

Tiling plan_tiling(const Chip& chip, const MatmulShape& shape, const TilingOptions& options) {
  return detail::plan_tiling(chip, shape, options, detail::Adder::cube);
}

}  // namespace tilefold::ascend
