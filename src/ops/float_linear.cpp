#include "tilefold/float_linear.hpp"

#include "cpu/attention/operands.hpp"
#include "cpu/calls.hpp"
#include "cpu/row_codec.hpp"
#include "ops/check_floats.hpp"
#include "plan/planner.hpp"
#include "tilefold/program.hpp"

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
    // Rows of weights are long, so a few rows of x take them in small pieces, and one such piece is
    // far enough ahead to fetch.
    const CacheHead head = {weights};
    const Index step = out.shape.rows < many_queries ? dot_chains : chunk_keys;
    for (Index i = 0; i < divide_up(columns.size(), step); ++i) {
      const Range piece = columns.chunk(i, step);
      MemoryRows next = head.memory(piece);
      next.first += dot_chains * next.stride;
      Upcoming upcoming(next);
      rows_.score({0, out.shape.rows}, reader_.read(head, piece), reader_.scratch(),
                  sums_ + i * step, upcoming);
    }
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

/// A work item is one block of rows times one chunk of the weights.
struct LinearPlan {
  LinearPlan(Arena& arena, const Team& team, const Shape& x, Index columns) {
    if (x.columns < 1 || x.columns > max_float_width) {
      fail(float_linear_op, ": x has ", x.columns, " columns, not 1 to ", max_float_width);
    }
    // A block of x stays in half of L2 while the weights go by.
    const Index fitting =
        round_down(host_caches().l2 / 2 / (x.columns * Index{sizeof(float)}), query_tile);
    height = std::clamp<Index>(x.rows, 1, std::clamp(fitting, 4 * query_tile, 16 * query_tile));
    const double cycles = double(x.rows + 8) * double(columns) * double(x.columns) / 16;
    workers = plan_workers(cycles, team.workers());
    // A router has few rows of weights, and with few tokens reading them is all the work.
    const Index share = round_up(std::max<Index>(divide_up(columns, workers), 1), dot_chains);
    width = x.rows < many_queries ? std::min(share, chunk_keys) : chunk_keys;
    chunks = divide_up(columns, width);
    items = {0, divide_up(x.rows, height) * chunks};
    workers = std::clamp<Index>(items.size(), 1, workers);
    memory = WorkerMemory(arena, workers, scratch_size<LinearBlock>(team, height, x.columns));
  }

  Index height;
  Index width;
  Index chunks;
  Range items;
  Index workers;
  WorkerMemory memory;
};

class Linear final : public Prepared {
 public:
  Linear(const View& x, const View& weights, const std::optional<View>& bias,
         const MutableView& out)
      : x_(x), weights_(weights), bias_(bias), out_(out) {
    const Index columns = weights.shape.rows;
    check_float_output(float_linear_op, out, {x.shape.rows, columns});
    check_float_input({float_linear_op, "x"}, x, {x.shape.rows, x.shape.columns}, out);
    check_float_input({float_linear_op, "weights"}, weights, {columns, x.shape.columns}, out);
    if (bias) check_float_input({float_linear_op, "bias"}, *bias, {columns}, out);
  }

  void lay_out(Arena& /*plans*/, Arena& scratch, const Team& team) override {
    team_ = &team;
    plan_.emplace(scratch, team, x_.shape, weights_.shape.rows);
  }

  void run() override {
    const LinearPlan& plan = *plan_;
    team_->run(plan.workers, [&](Index worker) {
      Arena arena = plan.memory.of(worker);
      LinearBlock block(arena, *team_, plan.height, x_.shape.columns);
      const Range share = plan.items.share(worker, plan.workers);
      for (Index item = share.begin; item < share.end; ++item) {
        const Range rows = Range{0, x_.shape.rows}.chunk(item / plan.chunks, plan.height);
        if (item == share.begin || item % plan.chunks == 0)
          block.load(x_.rows(rows.begin, rows.size()));
        block.multiply(weights_, bias_, columns_of(item), out_.rows(rows.begin, rows.size()));
      }
    });
  }

  void fetch_plan() const override { fetch_lines(addresses_of(this)); }
  Index foreseen_tasks() const override { return plan_->items.empty() ? 0 : plan_->workers; }

  FirstReads first_reads(Index task) const override {
    const Range columns = columns_of(plan_->items.share(task, plan_->workers).begin);
    return {bytes_spanned(weights_.rows(columns.begin, columns.size()))};
  }

 private:
  Range columns_of(Index item) const {
    return Range{0, weights_.shape.rows}.chunk(item % plan_->chunks, plan_->width);
  }

  View x_;
  View weights_;
  std::optional<View> bias_;
  MutableView out_;
  const Team* team_ = nullptr;
  std::optional<LinearPlan> plan_;
};

}  // namespace

void float_linear(const View& x, const View& weights, const std::optional<View>& bias,
                  const MutableView& out, const Context& context) {
  Linear linear(x, weights, bias, out);
  Team team(float_linear_op, context);
  team.in_workspace([&](Arena& arena) { linear.lay_out(arena, arena, team); });
  linear.run();
}

void Program::float_linear(const View& x, const View& weights, const std::optional<View>& bias,
                           const MutableView& out) {
  auto linear = std::make_unique<Linear>(x, weights, bias, out);
  Uses uses = Uses::for_rows(x.shape.rows);
  uses.read(x);
  uses.read(weights);
  if (bias) uses.read(*bias);
  uses.write(out);
  calls_->add(std::move(linear), std::move(uses));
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
