#include "checkpoint/gather.hpp"

namespace tilefold::detail {
namespace {

void check_runs(std::span<const StoredWeights> sources, std::span<const RowRun> runs,
                const Shape& shape) {
  std::int64_t rows = 0;
  for (const RowRun& run : runs) {
    if (run.source >= sources.size()) fail("there is no source ", run.source);
    const StoredWeights& source = sources[run.source];
    if (source.shape.columns != shape.columns || run.first < 0 || run.count < 1 ||
        run.count > source.shape.matrices * source.shape.rows - run.first) {
      fail(source.data->label(), " does not fit weights of ", shape);
    }
    check_same_format(sources[runs.front().source], source);
    rows += run.count;
  }
  if (rows == 0 || rows != shape.matrices * shape.rows) {
    fail(rows, " rows do not fill weights of ", shape);
  }
}

}  // namespace

PackedWeights pack_rows(std::span<const StoredWeights> sources, std::span<const RowRun> runs,
                        const Shape& shape, Gated gated, const LoadOptions& options,
                        const Context& context) {
  check_runs(sources, runs, shape);
  Tensor matrix = matrix_for(sources[runs.front().source], shape, options.format, options.group);
  auto run = runs.begin();
  std::int64_t done = 0;
  const auto next = [&](std::int64_t) -> View {
    for (std::int64_t row = 0; row < shape.rows;) {
      const StoredWeights& source = sources[run->source];
      const std::int64_t at = run->first + done;
      const std::int64_t first = at % source.shape.rows;
      const std::int64_t count =
          std::min({run->count - done, shape.rows - row, source.shape.rows - first});
      source.read(at / source.shape.rows, first, matrix.view().rows(row, count),
                  options.scale_rule.value_or(ScaleRule::floor), context);
      row += count;
      done = (done + count) % run->count;
      if (done == 0) ++run;
    }
    return matrix;
  };
  return shape.rank == 3 ? pack(shape.matrices, next, {gated}, context)
                         : pack(next(0), {gated}, context);
}

}  // namespace tilefold::detail
