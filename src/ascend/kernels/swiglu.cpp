// Grouped matmul, SwiGLU and quantization per row. The first pass leaves float32 results in the
// workspace and tracks each row's maximum, and the second quantizes.
//
// With row blocks, a core has whole rows and goes straight on. With split columns, each vector core
// leaves its partial maxima in a slot of its own, and they are reduced after a barrier.
#include <cmath>
#include <limits>

#include "ascend/kernels/vector.hpp"
#include "plan/planner.hpp"
#include "tilefold/ascend/kernels.hpp"

namespace tilefold::ascend {
namespace detail {
namespace {

// The second pass works on pieces of this size.
constexpr Index pass_rows = 8;
constexpr Index pass_columns = 512;

double swiglu(std::span<const Values> sums, Index row, Index column) {
  const double gate = dequantized(sums, row, column);
  return gate / (1 + std::exp(-gate)) * dequantized(sums, row, column + sums[0].width / 2);
}

/// Over that row of every input. It passes NaN on.
double largest_magnitude(std::span<const Values> inputs, Index row, Index /*column*/) {
  double top = 0;
  for (const Values& input : inputs) {
    for (Index column = 0; column < input.width; ++column) {
      const double magnitude = std::abs(input.at(row, column));
      if (std::isnan(magnitude) || magnitude > top) top = magnitude;
    }
  }
  return top;
}

double row_scale(std::span<const Values> maxima, Index row, Index /*column*/) {
  const auto top = static_cast<float>(maxima[0].at(row, 0));
  return std::isfinite(top) ? top / 127 : std::numeric_limits<float>::quiet_NaN();
}

/// The inputs are the maxima and the values.
double int8_code(std::span<const Values> inputs, Index row, Index column) {
  const auto scale = static_cast<float>(row_scale(inputs, row, 0));
  if (!(scale > 0)) return 0;
  return std::clamp(static_cast<float>(inputs[1].at(row, column)) / scale, -127.0F, 127.0F);
}

/// In global memory.
struct Results {
  Buffer hidden;
  /// A column for each vector core, if the columns are split.
  std::optional<Buffer> slots;
  Buffer codes;
  Buffer scales;
};

/// What one vector core does with its sums.
class Requantizer {
 public:
  Requantizer(Core core, const Results& results, const Tiling& tiling)
      : core_(core),
        results_(results),
        maxima_(core.allocate("maxima", Memory::ub, Format::float32, tiling.rows, 1)),
        hidden_(core, "activations", Format::float32, Cluster::piece_rows(tiling),
                tiling.columns / 2, Pipe::vector, Pipe::mte3, 0),
        reloaded_(core, "reloaded", Format::float32, pass_rows, pass_columns, Pipe::mte2,
                  Pipe::vector, 6),
        codes_(core, "codes", Format::int8, pass_rows, pass_columns, Pipe::vector, Pipe::mte3, 2),
        scales_(core, "scales", Format::float32, pass_rows, 1, Pipe::vector, Pipe::mte3, 4) {
    if (results.slots) clear_slot(results.slots->columns(core.index(), 1));
  }

  /// Begins the first pass over these rows, and ends that over any others.
  void move_to(Range rows) {
    if (rows == rows_) return;
    end_rows();
    rows_ = rows;
    if (rows.empty()) return;
    core_.pipe_barrier(Pipe::vector);
    core_.compute("reset", maxima_, {}, 1, zero);
  }

  void activate(const Sums& sums, Range columns) {
    constexpr int passes = 6;  // three to dequantize, and six over half the columns
    const Buffer hidden = hidden_.acquire(sums.rows.size(), columns.size());
    const Buffer maxima = maxima_.rows(sums.rows.begin - rows_.begin, sums.rows.size());
    core_.compute("SwiGLU", hidden, {sums.values, sums.row_scales, sums.column_scales}, passes,
                  swiglu);
    core_.pipe_barrier(Pipe::vector);
    core_.compute("row maximum", maxima, {maxima, hidden}, 2, largest_magnitude);
    hidden_.store(block(results_.hidden, sums.rows, columns));
  }

  void finish() {
    end_rows();
    if (results_.slots) reduce_and_quantize(*results_.slots);
    reloaded_.drain();
    codes_.drain();
    scales_.drain();
  }

 private:
  void order(Pipe from, Pipe to, Line line = Line::here()) const {
    core_.set_flag(from, to, 0, line);
    core_.wait_flag(from, to, 0, line);
  }

  /// This core will fill in only the rows that it works on.
  void clear_slot(const Buffer& slot) const {
    constexpr Index most = 1024;
    const Buffer zeros = core_.allocate("zeros", Memory::ub, Format::float32, most, 1);
    core_.compute("reset", zeros, {}, 1, zero);
    order(Pipe::vector, Pipe::mte3);
    for (const Range piece : pieces_of({0, slot.height}, most)) {
      core_.copy(rows(slot, piece), zeros.rows(0, piece.size()));
    }
  }

  void end_rows() {
    if (rows_.empty()) return;
    hidden_.drain();
    if (results_.slots) {
      order(Pipe::vector, Pipe::mte3);
      core_.copy(rows(*results_.slots, rows_).columns(core_.index(), 1),
                 maxima_.rows(0, rows_.size()));
      order(Pipe::mte3, Pipe::vector);
      return;
    }
    order(Pipe::mte3, Pipe::mte2);
    for (const Range piece : pieces_of(rows_, pass_rows)) {
      quantize(piece, maxima_.rows(piece.begin - rows_.begin, piece.size()));
    }
  }

  void reduce_and_quantize(const Buffer& slots) {
    core_.cross_core_barrier(CoreKind::vector);
    const Range mine = Range{0, slots.height}.share(core_.index(), slots.width);
    for (const Range piece : pieces_of(mine, pass_rows)) {
      const Buffer maxima = maxima_.rows(0, piece.size());
      const Buffer partial = reloaded_.load(rows(slots, piece));
      core_.pipe_barrier(Pipe::vector);
      core_.compute("reduction", maxima, {partial}, 1, largest_magnitude);
      reloaded_.release();
      quantize(piece, maxima);
    }
  }

  void quantize(Range piece, const Buffer& maxima) {
    constexpr int passes = 3;  // divide, round, and narrow
    core_.pipe_barrier(Pipe::vector);
    core_.compute("row scale", scales_.acquire(piece.size(), 1), {maxima}, 1, row_scale);
    scales_.store(rows(results_.scales, piece));
    for (const Range along : pieces_of({0, results_.hidden.width}, pass_columns)) {
      const Buffer values = reloaded_.load(block(results_.hidden, piece, along));
      const Buffer codes = codes_.acquire(piece.size(), along.size());
      core_.compute("quantization", codes, {maxima, values}, passes, int8_code);
      reloaded_.release();
      codes_.store(block(results_.codes, piece, along));
    }
  }

  Core core_;
  const Results& results_;
  Buffer maxima_;
  PingPong hidden_;
  PingPong reloaded_;
  PingPong codes_;
  PingPong scales_;
  Range rows_;
};

void check_swiglu(const MatmulShape& shape, const View& out, const Tiling& tiling) {
  if (shape.n % 2 != 0) fail("N is ", shape.n, ", and SwiGLU needs it even");
  if (out.format != Format::int8 || out.group != 0 || out.shape != Shape{shape.m, shape.n / 2}) {
    fail("out is ", out.format, " ", out.shape, ", and must be int8 ", Shape{shape.m, shape.n / 2},
         " with a scale per row");
  }
  if (tiling.columns % (2 * panel_columns) != 0) {
    fail("a tile has ", tiling.columns, " columns, and SwiGLU needs a multiple of 64");
  }
}

}  // namespace
}  // namespace detail

Program grouped_swiglu_kernel(const Chip& chip, const View& a, const View& w,
                              std::span<const std::int64_t> counts, const MutableView& out,
                              const Tiling& tiling, RowSchedule schedule) {
  using namespace detail;
  const MatmulShape shape = checked_shape(chip, a, w, tiling);
  check_groups(shape, counts, w.shape.matrices, "M", shape.m);
  check_swiglu(shape, out, tiling);
  const Index half = shape.n / 2;
  Index row_blocks = 0;
  for (const Index count : counts) row_blocks += divide_up(count, tiling.rows);
  const bool split = !tilefold::detail::plan_whole_strips(row_blocks, chip.cube_cores, schedule);

  Program program(chip);
  const Matrix tokens = Matrix::input(program, "a", a);
  std::vector<Matrix> experts(counts.size());
  for (Index e = 0; e < std::ssize(counts); ++e) {
    if (counts[e] > 0) experts[e] = Matrix::input(program, "w", w.matrix(e));
  }
  Results results{program.workspace("hidden", Format::float32, shape.m, half), std::nullopt,
                  program.output("out", out), program.output_scales("out scales", out)};
  if (split) {
    results.slots = program.workspace("partial maxima", Format::float32, shape.m,
                                      chip.cube_cores * vectors_per_cube);
  }

  Tiling of_output = tiling;
  of_output.columns /= 2;
  const auto tiles =
      deal_tiles(chip.cube_cores, counts, half, of_output, split ? Dealing::runs : Dealing::strips);
  for (int core = 0; core < chip.cube_cores; ++core) {
    Cluster cluster(program, core, shape.k, tiling);
    std::array vectors = {
        Requantizer(program.vector(core * vectors_per_cube), results, tiling),
        Requantizer(program.vector(core * vectors_per_cube + 1), results, tiling)};
    for (const OutputTile& tile : tiles[core]) {
      for (int which = 0; which < vectors_per_cube; ++which) {
        vectors[which].move_to(Cluster::share(tile.rows, which));
      }
      const Matrix gate = experts[tile.group].rows(tile.columns);
      const Matrix up = experts[tile.group].rows({half, shape.n}).rows(tile.columns);
      cluster.run_tile(tokens, tile.rows, std::array{gate, up}, [&](int which, const Sums& sums) {
        vectors[which].activate(sums, tile.columns);
      });
    }
    cluster.finish();
    for (Requantizer& vector : vectors) vector.finish();
  }
  return program;
}

}  // namespace tilefold::ascend
