// A grouped matmul between a sort of the slots and a pass that puts its rows back in their order.
#include "cpu/experts.hpp"
#include "formats/access.hpp"
#include "ops/check_experts.hpp"

namespace tilefold {
namespace {

using namespace detail;

/// Checks what a workspace query reads, and returns the number of slots for each row of `a`.
Index check_indexed_shapes(const char* op, const View& a, const PackedWeights& w, const View& out,
                           const MatmulOptions& options) {
  check_layout({op, "a"}, a);
  check_layout({op, "out"}, out);
  check_floats({op, "out"}, out);
  if (options.residual || !options.steps.empty()) fail(op, ": it takes no residual or steps");
  const Index tokens = a.shape.rows;
  const Index slots = out.shape.rows;
  if (tokens == 0 ? slots != 0 : slots % tokens != 0)
    fail(op, ": out has ", slots, " rows, which is no multiple of the ", tokens, " of a");
  const Index top_k = tokens == 0 ? 0 : slots / tokens;
  check_slots(op, tokens, top_k);
  View gathered = a;
  gathered.shape.rows = slots;
  check_matmul_shapes(op, gathered, w, out, options, Grouping::along_m);
  return top_k;
}

struct IndexedCall {
  IndexedCall(Arena& arena, const Team& team, const View& a, const PackedWeights& w,
              const Shape& out, const MatmulOptions& options)
      : slots(arena, w.shape().matrices, out.rows),
        results(take_floats(arena, out.rows, out.columns, team.tuning())),
        zeros(arena.take<float>(padded(out.columns))),
        job(arena, team,
            Operation(team, {a, options.scale_rule, slots.token_of_row()}, out.rows, w, results,
                      options),
            w.shape().matrices) {}

  SortedSlots slots;
  MutableView results;
  float* zeros;
  Job job;
};

}  // namespace

void indexed_matmul(const View& a, const PackedWeights& w, std::span<const std::int32_t> ids,
                    const MutableView& out, const MatmulOptions& options, const Context& context) {
  constexpr const char* op = "indexed_matmul";
  const Routing routing = {ids, {}, check_indexed_shapes(op, a, w, out, options)};
  if (std::ssize(ids) != out.shape.rows)
    fail(op, ": there are ", ids.size(), " ids, but out has ", out.shape.rows, " rows");
  check_matmul_memory(op, a, w, out, options);
  check_apart({op, "out"}, out, "ids", View(ids.data(), {std::ssize(ids)}));
  check_expert_ids(op, routing, w.shape().matrices);

  Team team(op, context);
  IndexedCall call = team.in_workspace(
      [&](Arena& arena) { return IndexedCall(arena, team, a, w, out.shape, options); });
  call.slots.sort(routing);
  Index begin = 0;
  for (Index expert = 0; const Index end : call.slots.ends()) {
    call.job.add({0, expert, expert, 0, {begin, end}, {0, a.shape.columns}});
    begin = end;
    ++expert;
  }
  call.job.run();

  const Index columns = out.shape.columns;
  std::fill_n(call.zeros, padded(columns), 0.0F);
  team.run_rows("scatter", out.shape.rows, conversion_cycles(columns / 2), [&](Index, Range slots) {
    for (Index slot = slots.begin; slot < slots.end; ++slot) {
      const Index row = call.slots.row_of_slot()[slot];
      const float* values = row == SortedSlots::skipped
                                ? call.zeros
                                : reinterpret_cast<float*>(element_address(call.results, row));
      store_floats(team.kernels(), values, out, slot);
    }
  });
}

std::size_t indexed_workspace_size(const View& a, const PackedWeights& w, const View& out,
                                   const MatmulOptions& options, const Context& context) {
  constexpr const char* op = "indexed_workspace_size";
  check_indexed_shapes(op, a, w, out, options);
  const Team team(op, context);
  return Team::workspace_size(
      [&](Arena& arena) { return IndexedCall(arena, team, a, w, out.shape, options); });
}

}  // namespace tilefold
