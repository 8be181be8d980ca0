#include "tilefold/float_linear.hpp"

#include "cpu/attention/operands.hpp"
#include "cpu/row_codec.hpp"
#include "ops/check_floats.hpp"
#include "plan/planner.hpp"

namespace tilefold {
namespace {

using namespace detail;

constexpr const char* float_linear_op = "float_linear";

/// One worker's share: rows of x are its queries, and rows of the weights its
/// keys.
class LinearBlock {
 public:
  LinearBlock(Arena& arena, const Team& team, Index rows, Index depth)
      : codecs_(team.kernels()),
        rows_(arena, team, rows, depth),
        reader_(arena, team, depth),
        sums_(arena.take<float>(QueryRows::score_rows(rows) * chunk_keys)),
        bias_(arena.take<float>(chunk_keys)) {}

  void load(const View& x) {
    rows_.clear();
    for (Index row = 0; row < x.shape.rows; ++row) rows_.append(x, row);
  }

  void multiply(const View& weights, const std::optional<View>& bias, Range columns,
                const MutableView& out) {
    // Rows of weights are long, so one tile of them is far enough ahead.
    const Index next = std::min(columns.begin + dot_chains, weights.shape.rows - 1);
    rows_.score({0, out.shape.rows},
                reader_.read({weights}, columns, element_address(weights, next)), reader_.scratch(),
                sums_);
    if (bias) load_floats(codecs_, bias->columns(columns.begin, columns.size()), 0, bias_);
    const MutableView part = out.columns(columns.begin, columns.size());
    for (Index row = 0; row < out.shape.rows; ++row) {
      float* sums = sums_ + row * chunk_keys;
      for (Index i = 0; bias && i < columns.size(); ++i) sums[i] += bias_[i];
      store_floats(codecs_, sums, part, row);
    }
  }

 private:
  const Kernels& codecs_;
  QueryRows rows_;
  ChunkReader reader_;
  float* sums_;
  float* bias_;
};

/// A task is one block of rows times one chunk of the weights.
struct LinearPlan {
  LinearPlan(Arena& arena, const Team& team, const Shape& x, Index columns)
      : chunks(divide_up(columns, chunk_keys)) {
    if (x.columns < 1 || x.columns > max_float_width) {
      fail(float_linear_op, ": x has ", x.columns, " columns, not 1 to ", max_float_width);
    }
    // A block of x stays in half of L2 while the weights go by.
    const Index fitting =
        round_down(host_caches().l2 / 2 / (x.columns * Index{sizeof(float)}), query_tile);
    height = std::clamp<Index>(x.rows, 1, std::clamp(fitting, 4 * query_tile, 16 * query_tile));
    tasks = {0, divide_up(x.rows, height) * chunks};
    const double cycles = double(x.rows + 8) * double(columns) * double(x.columns) / 16;
    workers = plan_workers(cycles, std::clamp<Index>(tasks.size(), 1, team.workers()));
    memory = WorkerMemory(arena, workers, scratch_size<LinearBlock>(team, height, x.columns));
  }

  Index chunks;
  Index height;
  Range tasks;
  Index workers;
  WorkerMemory memory;
};

}  // namespace

void float_linear(const View& x, const View& weights, const std::optional<View>& bias,
                  const MutableView& out, const Context& context) {
  const Range rows = {0, x.shape.rows};
  const Range columns = {0, weights.shape.rows};
  const Index depth = x.shape.columns;
  check_float_output(float_linear_op, out, {rows.end, columns.end});
  check_float_input({float_linear_op, "x"}, x, {rows.end, depth}, out);
  check_float_input({float_linear_op, "weights"}, weights, {columns.end, depth}, out);
  if (bias) check_float_input({float_linear_op, "bias"}, *bias, {columns.end}, out);
  Team team(float_linear_op, context);
  const LinearPlan plan = team.in_workspace(
      [&](Arena& arena) { return LinearPlan(arena, team, x.shape, columns.end); });
  team.run(plan.workers, [&](Index worker) {
    Arena arena = plan.memory.of(worker);
    LinearBlock block(arena, team, plan.height, depth);
    const Range share = plan.tasks.share(worker, plan.workers);
    for (Index task = share.begin; task < share.end; ++task) {
      const Range its = rows.chunk(task / plan.chunks, plan.height);
      if (task == share.begin || task % plan.chunks == 0) block.load(x.rows(its.begin, its.size()));
      block.multiply(weights, bias, columns.chunk(task % plan.chunks, chunk_keys),
                     out.rows(its.begin, its.size()));
    }
  });
}

std::size_t float_linear_workspace_size(const View& x, const View& weights,
                                        const Context& context) {
  check_shape({float_linear_op, "x"}, x.shape);
  check_shape({float_linear_op, "weights"}, weights.shape);
  check_shape({float_linear_op, "out"}, {x.shape.rows, weights.shape.rows});
  const Team team(float_linear_op, context);
  return Team::workspace_size(
      [&](Arena& arena) { return LinearPlan(arena, team, x.shape, weights.shape.rows); });
}

}  // namespace tilefold
