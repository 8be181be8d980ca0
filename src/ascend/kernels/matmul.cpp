// The kernels with float results: MX, W8A8, and W8A8 in groups along M or along K.
#include "ascend/kernels/vector.hpp"
#include "tilefold/ascend/kernels.hpp"

namespace tilefold::ascend {

Program matmul_kernel(const Chip& chip, const View& a, const View& w, const MutableView& out,
                      const Tiling& tiling) {
  using namespace detail;
  const MatmulShape shape = checked_shape(chip, a, w, tiling);
  check_float_output(out, {shape.m, shape.n});
  Program program(chip);
  const Matrix left = Matrix::input(program, "a", a);
  const Matrix right = Matrix::input(program, "w", w);
  const Buffer result = program.output("out", out);
  const auto tiles = deal_tiles(chip.cube_cores, shape, tiling);
  for (int core = 0; core < chip.cube_cores; ++core) {
    if (tiles[core].empty()) continue;
    if (is_mx(shape.format)) {
      CubeLoop cube(program.cube(core), shape.format, shape.k, tiling);
      for (const OutputTile& tile : tiles[core]) {
        cube.accumulate(left.rows(tile.rows), std::array{right.rows(tile.columns)});
        cube.store(block(result, tile.rows, tile.columns));
      }
      cube.finish();
      continue;
    }
    ScalingCluster cluster(program, core, shape.k, tiling, out.format);
    for (const OutputTile& tile : tiles[core]) {
      cluster.add_term(left, tile.rows, right.rows(tile.columns), columns(result, tile.columns));
    }
    cluster.finish();
  }
  return program;
}

Program grouped_kernel(const Chip& chip, const View& a, const View& w,
                       std::span<const std::int64_t> counts, const MutableView& out,
                       const Tiling& tiling, RowSchedule schedule) {
  using namespace detail;
  const MatmulShape shape = checked_shape(chip, a, w, tiling);
  check_groups(shape, counts, w.shape.matrices, "M", shape.m);
  check_float_output(out, {shape.m, shape.n});
  Program program(chip);
  const Matrix tokens = Matrix::input(program, "a", a);
  std::vector<Matrix> experts(counts.size());
  for (Index e = 0; e < std::ssize(counts); ++e) {
    if (counts[e] > 0) experts[e] = Matrix::input(program, "w", w.matrix(e));
  }
  const Buffer result = program.output("out", out);
  const auto tiles =
      deal_tiles(chip.cube_cores, counts, shape.n, tiling,
                 schedule == RowSchedule::row_blocks ? Dealing::strips : Dealing::runs);
  for (int core = 0; core < chip.cube_cores; ++core) {
    ScalingCluster cluster(program, core, shape.k, tiling, out.format);
    for (const OutputTile& tile : tiles[core]) {
      cluster.add_term(tokens, tile.rows, experts[tile.group].rows(tile.columns),
                       columns(result, tile.columns));
    }
    cluster.finish();
  }
  return program;
}

Program grouped_k_kernel(const Chip& chip, const View& a, const View& w,
                         std::span<const std::int64_t> counts, const MutableView& out,
                         const Tiling& tiling) {
  using namespace detail;
  const MatmulShape shape = checked_shape(chip, a, w, tiling);
  check_groups(shape, counts, out.shape.matrices, "K", shape.k);
  check_float_output(out.matrix(0), {shape.m, shape.n});
  if (tiling.resident_a) fail("groups along K stream A, and the tiling keeps it resident");
  Program program(chip);
  const Matrix left = Matrix::input(program, "a", a);
  const Matrix right = Matrix::input(program, "w", w);
  std::vector<Buffer> results(counts.size());
  for (Index g = 0; g < std::ssize(counts); ++g) results[g] = program.output("out", out.matrix(g));
  const auto tiles = deal_tiles(chip.cube_cores, shape, tiling);
  for (int core = 0; core < chip.cube_cores; ++core) {
    ScalingCluster cluster(program, core, shape.k, tiling, out.format);
    for (const OutputTile& tile : tiles[core]) {
      Range slice;
      for (Index g = 0; g < std::ssize(counts); ++g) {
        slice = {slice.end, slice.end + counts[g]};
        const Buffer result = columns(results[g], tile.columns);
        if (slice.empty()) {
          cluster.store_zeros(tile.rows, result);
        } else {
          cluster.add_term(left.along(slice), tile.rows, right.rows(tile.columns).along(slice),
                           result);
        }
      }
    }
    cluster.finish();
  }
  return program;
}

}  // namespace tilefold::ascend
