#include "ops/float_layers.hpp"

#include "cpu/attention/operands.hpp"
#include "cpu/row_codec.hpp"
#include "formats/access.hpp"
#include "ops/check.hpp"
#include "plan/planner.hpp"

namespace tilefold::detail {
namespace {

void check_layer_output(const char* op, const MutableView& out, const Shape& shape) {
  check_output({op, "out"}, out);
  check_floats({op, "out"}, out);
  check_same_shape({op, "out"}, out.shape, shape);
}

void check_layer_input(Argument argument, const View& view, const Shape& shape, const View& out) {
  check_input(argument, view);
  check_floats(argument, view);
  check_same_shape(argument, view.shape, shape);
  check_apart({argument.op, "out"}, out, argument.name, view);
}

/// One worker's share of `float_linear`: rows of x are its queries, and rows of the weights its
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

/// Passes each row through `change(values, row_of_gains)`, both padded with zeros.
template <typename Change>
void change_rows(const char* op, const View& x, const std::optional<View>& gains, float shift,
                 const MutableView& out, const Context& context, const Change& change) {
  const Shape shape = {x.shape.rows, x.shape.columns};
  check_layer_output(op, out, shape);
  check_layer_input({op, "x"}, x, shape, out);
  if (gains) check_layer_input({op, "gains"}, *gains, {shape.columns}, out);
  Team team(op, context);
  if (shape.columns == 0) return;
  const Index width = kernel_width(shape.columns);
  float* memory = team.in_workspace(
      [&](Arena& arena) { return arena.take<float>(team.workers() * 2 * width); });
  team.run_rows(op, shape.rows, double(width), [&](Index worker, Range rows) {
    float* values = memory + worker * 2 * width;
    float* factors = values + width;
    if (gains) {
      load_padded(team.kernels(), *gains, 0, factors);
      for (Index i = 0; shift != 0 && i < shape.columns; ++i) factors[i] += shift;
    }
    for (Index row = rows.begin; row < rows.end; ++row) {
      load_padded(team.kernels(), x, row, values);
      change(attention_kernels(team.isa()), values, factors, width);
      store_floats(team.kernels(), values, out, row);
    }
  });
}

}  // namespace

void float_linear(const View& x, const View& weights, const std::optional<View>& bias,
                  const MutableView& out, const Context& context) {
  constexpr const char* op = "float_linear";
  const Range rows = {0, x.shape.rows};
  const Range columns = {0, weights.shape.rows};
  const Index depth = x.shape.columns;
  check_layer_output(op, out, {rows.size(), columns.size()});
  check_layer_input({op, "x"}, x, {rows.size(), depth}, out);
  check_layer_input({op, "weights"}, weights, {columns.size(), depth}, out);
  if (bias) check_layer_input({op, "bias"}, *bias, {columns.size()}, out);
  if (depth == 0) fail(op, ": x has no columns");
  Team team(op, context);
  if (rows.empty() || columns.empty()) return;

  // A block of x stays in half of L2 while the weights go by.
  const Index fitting =
      round_down(host_caches().l2 / 2 / (depth * Index{sizeof(float)}), query_tile);
  const Index height = std::min(rows.size(), std::clamp(fitting, 4 * query_tile, 16 * query_tile));
  const Index chunks = divide_up(columns.size(), chunk_keys);
  const Range tasks = {0, divide_up(rows.size(), height) * chunks};
  const double cycles = double(rows.size() + 8) * double(columns.size()) * double(depth) / 16;
  const Index workers = plan_workers(cycles, std::min(team.workers(), tasks.size()));
  const WorkerMemory memory = team.in_workspace([&](Arena& arena) {
    return WorkerMemory(arena, workers, scratch_size<LinearBlock>(team, height, depth));
  });
  team.run(workers, [&](Index worker) {
    Arena arena = memory.of(worker);
    LinearBlock block(arena, team, height, depth);
    const Range share = tasks.share(worker, workers);
    for (Index task = share.begin; task < share.end; ++task) {
      const Range its = rows.chunk(task / chunks, height);
      if (task == share.begin || task % chunks == 0) block.load(x.rows(its.begin, its.size()));
      block.multiply(weights, bias, columns.chunk(task % chunks, chunk_keys),
                     out.rows(its.begin, its.size()));
    }
  });
}

void pointwise(Pointwise function, const View& x, const MutableView& out, const Context& context) {
  change_rows("pointwise", x, {}, 0, out, context,
              [&](const AttentionKernels& kernels, float* values, const float*, Index width) {
                kernels.apply_pointwise(function, values, width);
              });
}

void rms_norm(const View& x, const View& gains, float shift, float epsilon, const MutableView& out,
              const Context& context) {
  change_rows(
      "rms_norm", x, gains, shift, out, context,
      [&](const AttentionKernels& kernels, float* values, const float* factors, Index width) {
        kernels.divide_by_rms(values, factors, width, float(x.shape.columns), epsilon);
      });
}

}  // namespace tilefold::detail
