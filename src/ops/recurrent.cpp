#include "tilefold/recurrent.hpp"

#include <cmath>

#include "cpu/attention/operands.hpp"
#include "cpu/recurrent/convolution.hpp"
#include "cpu/recurrent/recurrence.hpp"
#include "ops/batch_memory.hpp"
#include "ops/float_layers.hpp"

namespace tilefold {
namespace {

using namespace detail;

/// Keeps the size of a state far from overflow.
constexpr Index max_state_width = Index{1} << 16;

void check_state_width(const char* op, const char* name, Index width) {
  if (width < 1 || width > max_state_width)
    fail(op, ": ", name, " has ", width, " columns, not 1 to ", max_state_width);
}

template <typename Sequence>
struct OutputsOfBatch {
  std::span<const Sequence> batch;

  void operator()(const auto& visit) const {
    for (const Sequence& sequence : batch) {
      visit("out", sequence.out);
      if (sequence.state.after) visit("state.after", *sequence.state.after);
      for (const MutableView& snapshot : sequence.state.snapshots) visit("a snapshot", snapshot);
    }
  }
};

template <typename Sequence>
class RecurrentChecks {
 public:
  RecurrentChecks(const char* op, std::span<const Sequence> batch, const Shape& state)
      : op_(op), state_(state), outputs_(op, {batch}) {}

  void input(const char* name, const std::optional<View>& view, const Shape& shape,
             const MutableView* same = nullptr) const {
    if (!view) return;
    check_input({op_, name}, *view);
    check_form(name, *view, shape);
    outputs_.check_unwritten(name, *view, same);
  }

  void out_and_state(const Sequence& sequence, const Shape& shape, Index tokens) const {
    const RecurrentState& state = sequence.state;
    check_form("out", sequence.out, shape);
    if (state.after) check_state_form("state.after", *state.after);
    for (const MutableView& snapshot : state.snapshots) check_state_form("a snapshot", snapshot);
    if (!state.snapshots.empty() && std::ssize(state.snapshots) >= tokens) {
      fail(op_, ": there are ", state.snapshots.size(),
           " snapshots, but they must be fewer than the ", tokens, " tokens");
    }
    if (!state.before) return;
    const MutableView* same =
        state.after && same_view(*state.before, *state.after) ? &*state.after : nullptr;
    for (const MutableView& snapshot : state.snapshots) {
      if (same_view(*state.before, snapshot)) same = &snapshot;
    }
    input("state.before", state.before, state_, same);
    check_state_form("state.before", *state.before);
  }

 private:
  void check_form(const char* name, const View& view, const Shape& shape) const {
    check_floats({op_, name}, view);
    // The rank tells a number for each head from a row.
    if (shape.rank > 1 && view.shape != shape)
      fail(op_, ": ", name, " has the shape ", view.shape, ", but must be ", shape);
    check_same_shape({op_, name}, view.shape, shape);
  }

  /// A rounded state would make the results depend on where one call ends and the next begins. The
  /// convolution's state, of rank 2, only holds inputs.
  void check_state_form(const char* name, const View& view) const {
    check_form(name, view, state_);
    if (state_.rank == 3 && view.format != Format::float32)
      fail(op_, ": ", name, " must be float32, not ", view.format);
  }

  const char* op_;
  Shape state_;
  Outputs<OutputsOfBatch<Sequence>> outputs_;
};

/// What the operator calls the parts of a DeltaSequence.
struct RecurrenceNames {
  const char* op;
  const char* query;
  const char* key;
  const char* value;
  const char* gate;
  const char* gate_bias;
};

DeltaSequence as_delta(const DeltaSequence& sequence) { return sequence; }
DeltaSequence as_delta(const ScanSequence& its) {
  return {its.c, its.b, its.x, its.step, {}, its.out, its.state};
}

template <typename Sequence>
void check_and_recur(const RecurrenceNames& names, std::span<const Sequence> batch,
                     const RecurrenceRule& rule, const Context& context) {
  const char* op = names.op;
  Team team(op, context);
  if (batch.empty()) return;
  const DeltaSequence first = as_delta(batch[0]);
  for (const auto& [name, view] :
       {std::pair(names.key, first.key), std::pair(names.value, first.value)}) {
    check_layout({op, name}, view);
    if (view.shape.rank != 3)
      fail(op, ": ", name, " has the shape ", view.shape, ", not [tokens, heads, columns]");
    check_state_width(op, name, view.shape.columns);
  }
  const Index key_heads = first.key.shape.rows;
  const Index heads = first.value.shape.rows;
  const Index width = first.key.shape.columns;
  const Index value_width = first.value.shape.columns;
  if (key_heads == 0 || heads == 0 || heads % key_heads != 0) {
    fail(op, ": ", names.value, " has ", heads, " heads, which is no multiple of the ", key_heads,
         " of ", names.key);
  }
  const RecurrentChecks checks(op, batch, {heads, value_width, width});
  for (const Sequence& each : batch) {
    const DeltaSequence sequence = as_delta(each);
    const Index tokens = sequence.value.shape.matrices;
    checks.input(names.query, sequence.query, {tokens, key_heads, width});
    checks.input(names.key, sequence.key, {tokens, key_heads, width});
    checks.input(names.value, sequence.value, {tokens, heads, value_width});
    const bool has_columns = sequence.gate.shape.rank == 3 && !rule.delta.rates;
    checks.input(names.gate, sequence.gate,
                 has_columns ? Shape{tokens, heads, width} : Shape{tokens, heads});
    if (rule.is_delta) checks.input("beta", sequence.beta, {tokens, heads});
    checks.out_and_state(each, {tokens, heads, value_width}, tokens);
  }
  checks.input("rates", rule.delta.rates, {heads});
  checks.input(names.gate_bias, rule.delta.gate_bias, {heads});
  checks.input("skip", rule.skip, {heads});
  run_recurrence(
      team, std::ssize(batch), [&](Index index) { return as_delta(batch[index]); }, rule);
}

}  // namespace

void gated_delta_rule(std::span<const DeltaSequence> batch, const DeltaOptions& options,
                      const Context& context) {
  constexpr const char* op = "gated_delta_rule";
  if (options.scale && !std::isfinite(*options.scale))
    fail(op, ": scale must be finite, not ", *options.scale);
  if (options.norm_epsilon && !(*options.norm_epsilon >= 0)) {
    fail(op, ": norm_epsilon must be at least 0, not ", *options.norm_epsilon);
  }
  if (options.gate_bias && !options.rates) fail(op, ": gate_bias needs rates");
  check_and_recur({op, "query", "key", "value", "gate", "gate_bias"}, batch,
                  {.is_delta = true, .delta = options}, context);
}

void mamba2_scan(std::span<const ScanSequence> batch, const ScanOptions& options,
                 const Context& context) {
  constexpr const char* op = "mamba2_scan";
  if (!(options.least_step <= options.most_step)) {
    fail(op, ": no step lies from ", options.least_step, " to ", options.most_step);
  }
  check_and_recur({op, "c", "b", "x", "step", "step_bias"}, batch,
                  {.is_delta = false,
                   .delta = {.scale = 1, .rates = options.rates, .gate_bias = options.step_bias},
                   .skip = options.skip,
                   .softplus = options.softplus,
                   .least_step = options.least_step,
                   .most_step = options.most_step},
                  context);
}

void causal_convolution(std::span<const ConvolutionSequence> batch,
                        const ConvolutionOptions& options, const Context& context) {
  constexpr const char* op = "causal_convolution";
  Team team(op, context);
  check_layout({op, "weights"}, options.weights);
  const Index channels = options.weights.shape.rows;
  const Index taps = options.weights.shape.columns;
  check_state_width(op, "weights", taps);
  const RecurrentChecks checks(op, batch, {channels, taps - 1});
  for (const ConvolutionSequence& sequence : batch) {
    const Index tokens = sequence.x.shape.rows;
    checks.input("x", sequence.x, {tokens, channels});
    checks.out_and_state(sequence, {tokens, channels}, tokens);
  }
  checks.input("weights", options.weights, {channels, taps});
  checks.input("bias", options.bias, {channels});
  run_convolution(team, batch, options);
}

std::size_t recurrent_workspace_size(const Shape& state, const Context& context) {
  constexpr const char* op = "recurrent_workspace_size";
  const Team team(op, context);
  check_shape({op, "state"}, state);
  if (state.rank == 1)
    return Team::workspace_size(
        [&](Arena& arena) { return take_row_memory(arena, team, state.columns); });
  check_state_width(op, "state", state.rank == 3 ? state.columns : state.columns + 1);
  const Index size = state.rank == 3 ? scratch_size<HeadPass>(team, state.rows, state.columns)
                                     : scratch_size<StripPass>(team, state.columns + 1);
  return Team::workspace_size(
      [&](Arena& arena) { return WorkerMemory(arena, team.workers(), size); });
}

}  // namespace tilefold
