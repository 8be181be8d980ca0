#include "cli/plan/cpu.hpp"

#include <vector>

#include "cpu/job.hpp"
#include "ops/check_matmul.hpp"

namespace tilefold::cli {
namespace {

using namespace detail;

constexpr const char* op = "plan";

/// Weights with a shape and no memory. MXFP4 is taken to have corrections, as real weights do.
PackedWeights weights_without_data(const PlanRequest& request) {
  const Shape shape = {request.experts, request.n, request.k};
  const Gated gated = is_gated(request.options.activation.kind) ? Gated::halves : Gated::none;
  if (gated != Gated::none && request.n % 2 != 0) {
    fail(op, ": a gated activation needs an even N, not ", request.n);
  }
  check_layout({op, "weights", true}, View(request.weights, shape, nullptr));
  const Shape none = {0, request.n, request.k};
  auto weights = std::make_shared<Weights>(request.weights, none, 0, gated, Tuning{});
  weights->shape = shape;
  weights->has_corrections = weights->format == Format::mxfp4;
  return PackedWeights(std::move(weights));
}

/// Walks the schedule as the workers would.
void add_up_shares(CpuPlan& plan, const MatmulSize& size, std::vector<Grid> grids) {
  const Schedule schedule(grids, plan.workers, {});
  double total = 0;
  double largest = 0;
  for (Index worker = 0; worker < plan.workers; ++worker) {
    const Schedule::Share share = schedule.share(worker);
    double cycles = 0;
    for (Index step = 0; step < share.steps; ++step) {
      const Work work = schedule.work(share, step);
      const PanelCost cost(size, work.rows.size(), plan.hardware);
      const auto panels = double(work.panels.size());
      plan.compute_cycles += panels * cost.compute / double(plan.workers);
      plan.memory_cycles += panels * cost.memory / double(plan.workers);
      cycles += panels * cost.cycles();
    }
    plan.tiles += share.steps;
    total += cycles;
    largest = std::max(largest, cycles);
  }
  plan.balance = total / double(plan.workers) / largest;
}

}  // namespace

CpuPlan plan_for_cpu(const PlanRequest& request) {
  const PackedWeights w = weights_without_data(request);
  const Index columns = w.gated() == Gated::none ? request.n : request.n / 2;
  const View a(Format::bfloat16, {request.m, request.k}, nullptr);
  const MutableView out(request.output, {request.m, columns}, nullptr);
  check_matmul_shapes(op, a, w, out, request.options, Grouping::along_m);

  const Context context;
  Team team(op, context);
  const Operation operation(team, {a}, request.m, w, out, request.options);
  Job job = team.in_workspace([&](Arena& arena) {
    Arena no_memory;
    const auto describe = [&](Index) { return operation; };
    return Job(arena, team, 1, describe, request.experts, &no_memory);
  });
  for (Index expert = 0; expert < request.experts; ++expert) {
    job.add(
        {0, expert, expert, 0, Range{0, request.m}.share(expert, request.experts), {0, request.k}});
  }
  const Job::Outline outline = job.plan();

  CpuPlan plan;
  plan.path = operation.path;
  plan.hardware = team.hardware(operation.kernel.shape);
  plan.blocking = operation.blocking;
  plan.grid = *std::ranges::max_element(outline.grids, {}, &Grid::rows);
  plan.expands =
      !plan.hardware.tile.reads_packed(plan.path.w, divide_up(plan.grid.rows, plan.grid.strips()));
  plan.has_row_pass = operation.has_row_pass();
  plan.workers = outline.workers;
  plan.workspace = workspace_size(a, w, out, request.options);
  add_up_shares(plan, operation.size, {outline.grids.begin(), outline.grids.end()});
  return plan;
}

}  // namespace tilefold::cli
