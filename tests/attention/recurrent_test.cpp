#include "reference/recurrent.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <deque>
#include <set>

#include "reference/elements.hpp"
#include "tests/attention/cases.hpp"
#include "tests/support/executors.hpp"
#include "tilefold/tilefold.hpp"

namespace tilefold::test {
namespace {

using std::int64_t;

/// Random operands, which live as long as this does.
class Operands {
 public:
  explicit Operands(int seed) : random(seed) {}

  Format any_format() {
    return random.pick({Format::float32, Format::float32, Format::bfloat16, Format::float16});
  }

  MutableView poisoned(Format format, const Shape& shape) {
    const Layout layout = random.one_in(2) ? Layout::contiguous : random.pick(all_layouts);
    return arrays_.emplace_back(format, shape, 0, layout);
  }

  /// Normal values times `size`, or their magnitudes times a negative one.
  MutableView filled(const Shape& shape, double size = 1, std::optional<Format> format = {}) {
    const MutableView view = poisoned(format ? *format : any_format(), shape);
    for (int64_t row = 0; row < reference::row_count(shape); ++row) {
      for (int64_t i = 0; i < shape.columns; ++i) {
        const double value = random.normal();
        reference::set_element(view, row, i, size * (size < 0 ? std::abs(value) : value));
      }
    }
    return view;
  }

  std::optional<View> maybe(const Shape& shape) {
    return random.one_in(2) ? std::optional<View>(filled(shape)) : std::nullopt;
  }

  bool gaps_untouched() const { return std::ranges::all_of(arrays_, &Array::gaps_untouched); }

  Random random;

 private:
  std::deque<Array> arrays_;
};

template <typename Void>
BasicView<Void> token_of(BasicView<Void> view, int64_t token) {
  if (view.shape.rank < 3) return view.rows(token, 1);
  view = view.matrix(token);
  view.shape.rank = 3;
  return view;
}

DeltaSequence token_of(const DeltaSequence& all, int64_t t) {
  return {token_of(all.query, t), token_of(all.key, t),  token_of(all.value, t),
          token_of(all.gate, t),  token_of(all.beta, t), token_of(all.out, t)};
}
ScanSequence token_of(const ScanSequence& all, int64_t t) {
  return {token_of(all.x, t), token_of(all.step, t), token_of(all.b, t), token_of(all.c, t),
          token_of(all.out, t)};
}
ConvolutionSequence token_of(const ConvolutionSequence& all, int64_t t) {
  return {token_of(all.x, t), token_of(all.out, t)};
}

/// Holds each token, in a call of its own, to the reference. Then holds a batch of the whole
/// sequence and of its first token to those bits, on every instruction set.
template <typename Sequence, typename Options>
void try_sequence(Operands& make,
                  void (*call)(std::span<const Sequence>, const Options&, const Context&),
                  Sequence sequence, const Options& options, int64_t tokens, const Shape& state) {
  Random& random = make.random;
  const bool starts_empty = random.one_in(4);
  std::vector<MutableView> states = {make.filled(state, starts_empty ? 0 : 1, Format::float32)};
  for (int64_t i = 0; starts_empty && i < reference::row_count(state) * state.columns; ++i) {
    reference::set_code(states[0], i / state.columns, i % state.columns, 0);
  }
  for (int64_t t = 0; t < tokens; ++t) {
    Sequence one = token_of(sequence, t);
    one.state = {states.back(), make.poisoned(Format::float32, state)};
    states.push_back(*one.state.after);
    call({&one, 1}, options, {.threads = 1});
    ASSERT_EQ(reference::check_token(one, options), "") << "token " << t;
  }
  const View results = sequence.out;
  for (const Isa each : supported_isas()) {
    SCOPED_TRACE(to_string(each));
    std::vector<MutableView> targets(tokens == 0 ? 1
                                                 : random.between(1, std::min<int64_t>(tokens, 4)));
    for (MutableView& target : targets) target = make.poisoned(Format::float32, state);
    sequence.out = make.poisoned(results.format, results.shape);
    sequence.state = {states[0], targets[0], std::span(targets).subspan(1)};
    if (starts_empty) {
      sequence.state.before.reset();
    } else if (random.one_in(2)) {
      const MutableView& shared = targets[random.between(0, std::ssize(targets) - 1)];
      reference::copy(states[0], shared);
      sequence.state.before = shared;
    }
    std::vector<Sequence> batch = {sequence};
    if (tokens > 0) {
      Sequence& first = batch.emplace_back(token_of(sequence, 0));
      first.out = make.poisoned(results.format, first.out.shape);
      first.state = {states[0]};
    }
    TestExecutor executor(int(random.between(1, 9)), Order::reversed);
    Context context = {.executor = &executor, .isa = each};
    const Guarded workspace(recurrent_workspace_size(state, context), Guarded::Edge::back,
                            std::byte{0xFF});
    context.workspace = workspace.bytes();
    call(batch, options, context);
    ASSERT_EQ(codes_of(sequence.out), codes_of(results));
    if (tokens > 0) {
      ASSERT_EQ(codes_of(batch[1].out), codes_of(token_of(results, 0)));
    }
    for (int64_t back = 0; back < std::ssize(targets); ++back) {
      ASSERT_EQ(codes_of(targets[back]), codes_of(states[tokens - back])) << back << " tokens back";
    }
  }
  ASSERT_TRUE(make.gaps_untouched());
}

struct RecurrentSizes {
  explicit RecurrentSizes(Random& random)
      : tokens(random.pick<int64_t>({0, 1, 2, 5, 66})),
        groups(random.between(1, 2)),
        heads(groups * random.between(1, 2)),
        rows(random.pick<int64_t>({1, 16, 23, 48})),
        width(random.pick<int64_t>({3, 16, 32, 40})) {}

  int64_t tokens;
  int64_t groups;
  int64_t heads;
  int64_t rows;
  int64_t width;
};

TEST(DeltaRule, IsWithinItsBoundAndHasTheSameBitsEveryWay) {
  for (int seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    Operands make(seed);
    Random& random = make.random;
    const auto [tokens, groups, heads, rows, width] = RecurrentSizes(random);
    DeltaOptions options = {.sigmoid_beta = random.one_in(2), .cyclic_heads = random.one_in(2)};
    if (random.one_in(2)) options.scale = 0.3F;
    if (random.one_in(2)) options.norm_epsilon = random.pick({1e-6F, 0.5F});
    const double key_size = options.norm_epsilon ? 30 : 1 / std::sqrt(double(width));
    DeltaSequence sequence = {make.filled({tokens, groups, width}),
                              make.filled({tokens, groups, width}, key_size),
                              make.filled({tokens, heads, rows}),
                              make.filled({tokens, heads}, random.pick({-0.1, -50.0})),
                              make.filled({tokens, heads}, 0.5),
                              make.poisoned(make.any_format(), {tokens, heads, rows})};
    if (seed % 3 == 1)
      sequence.gate = make.filled({tokens, heads, width}, random.pick({-0.1, -50.0}));
    if (seed % 3 == 2) {
      sequence.gate = make.filled({tokens, heads}, random.pick({1, 40}));
      options.rates = make.filled({heads}, -1);
      options.gate_bias = make.maybe({heads});
    }
    ASSERT_NO_FATAL_FAILURE(
        try_sequence(make, gated_delta_rule, sequence, options, tokens, {heads, rows, width}));
  }
}

TEST(Mamba2Scan, IsWithinItsBoundAndHasTheSameBitsEveryWay) {
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    Operands make(seed);
    const auto [tokens, groups, heads, rows, width] = RecurrentSizes(make.random);
    ScanOptions options = {make.filled({heads}, -1), make.maybe({heads}), make.maybe({heads}),
                           seed % 4 != 0};
    if (seed % 2 == 0) std::tie(options.least_step, options.most_step) = std::pair(0.1F, 2.F);
    const ScanSequence sequence = {
        make.filled({tokens, heads, rows}), make.filled({tokens, heads}, make.random.pick({1, 40})),
        make.filled({tokens, groups, width}), make.filled({tokens, groups, width}),
        make.poisoned(make.any_format(), {tokens, heads, rows})};
    ASSERT_NO_FATAL_FAILURE(
        try_sequence(make, mamba2_scan, sequence, options, tokens, {heads, rows, width}));
  }
}

TEST(CausalConvolution, IsWithinItsBoundAndHasTheSameBitsEveryWay) {
  for (int seed = 0; seed < 42; ++seed) {
    SCOPED_TRACE(seed);
    Operands make(seed);
    const int64_t taps = 1 + seed % 6;
    const auto tokens = make.random.pick<int64_t>({0, 1, 2, 9});
    const auto channels = make.random.pick<int64_t>({1, 32, 37, 1072});
    const ConvolutionOptions options = {make.filled({channels, taps}), make.maybe({channels}),
                                        make.random.one_in(2)};
    const ConvolutionSequence sequence = {make.filled({tokens, channels}, 5),
                                          make.poisoned(make.any_format(), {tokens, channels})};
    ASSERT_NO_FATAL_FAILURE(
        try_sequence(make, causal_convolution, sequence, options, tokens, {channels, taps - 1}));
  }
}

TEST(GatedRmsNorm, IsWithinItsBoundAndHasTheSameBitsEveryWay) {
  Operands make(0);
  for (const int64_t width : {1, 16, 45, 128}) {
    const View x = make.filled({5, width}, 3);
    const View gains = make.filled({width});
    const View gate = make.filled({5, width}, 20);
    const MutableView alone = make.poisoned(Format::float32, x.shape);
    for (int64_t row = 0; row < 5; ++row)
      gated_rms_norm(x.rows(row, 1), gains, gate.rows(row, 1), 0.5F, alone.rows(row, 1));
    EXPECT_EQ(reference::check_gated_rms_norm(x, gains, gate, 0.5, alone), "");
    for (const Isa each : supported_isas()) {
      const MutableView out = make.poisoned(Format::float32, x.shape);
      Context context = {.threads = 3, .isa = each};
      const Guarded workspace(recurrent_workspace_size(gains.shape, context));
      context.workspace = workspace.bytes();
      gated_rms_norm(x, gains, gate, 0.5F, out, context);
      EXPECT_EQ(codes_of(out), codes_of(alone)) << to_string(each);
    }
  }
  EXPECT_TRUE(make.gaps_untouched());
}

TEST(DeltaRule, WorkersShareTheRowsOfOneHead) {
  const Tensor rows(Format::float32, {64, 1, 128});
  const Tensor numbers(Format::float32, {64, 1});
  Tensor out(Format::float32, {64, 1, 128});
  const DeltaSequence sequence = {rows, rows, rows, numbers, numbers, out};
  std::set<int> workers;
  TestExecutor executor(4, Order::forward);
  gated_delta_rule({&sequence, 1}, {},
                   {.executor = &executor,
                    .trace = [&](const TraceEvent& event) { workers.insert(event.worker); }});
  EXPECT_EQ(workers.size(), 4);
}

TEST(DeltaRule, BadCallsAreRefusedAndWriteNothing) {
  const Tensor keys(Format::float32, {3, 2, 8});
  const Tensor values(Format::float32, {3, 4, 5});
  const Tensor numbers(Format::float32, {3, 4});
  const Array out(Format::float32, {3, 4, 5});
  const Array state(Format::float32, {4, 5, 8});
  const auto refused = [&](const char* cause, const auto& spoil) {
    std::vector<DeltaSequence> batch = {
        {keys, keys, values, numbers, numbers, out, {state, state}}};
    DeltaOptions options;
    spoil(batch, options);
    try {
      gated_delta_rule(batch, options);
      ADD_FAILURE() << "accepted: " << cause;
    } catch (const Error& error) {
      EXPECT_NE(std::string(error.what()).find(cause), std::string::npos) << error.what();
    }
    EXPECT_TRUE(out.untouched() && state.untouched());
  };
  refused("no multiple", [](auto& b, auto&) { b[0].key.shape.rows = 3; });
  refused("not [tokens, heads, columns]", [&](auto& b, auto&) { b[0].key = numbers; });
  refused("query has the shape", [](auto& b, auto&) { b[0].query.shape.matrices = 2; });
  refused("gate has the shape", [&](auto& b, auto&) { b[0].gate = values; });
  refused("beta must be float32", [](auto& b, auto&) { b[0].beta.format = Format::int32; });
  refused("state.after must be float32",
          [](auto& b, auto&) { b[0].state.after->format = Format::float16; });
  refused("state.before has the shape", [](auto& b, auto&) { b[0].state.before->shape.rows = 4; });
  refused("overlaps state.before", [](auto& b, auto&) { b[0].state.before->strides.matrix = 0; });
  refused("overlaps value", [&](auto& b, auto&) { b[0].value = out; });
  refused("overlaps another output", [](auto& b, auto&) { b.push_back(b[0]); });
  std::vector<Tensor> tensors(3, Tensor(Format::float32, {4, 5, 8}));
  const std::vector<MutableView> snapshots = {tensors[0], tensors[1], tensors[2]};
  refused("fewer than the 3 tokens", [&](auto& b, auto&) { b[0].state.snapshots = snapshots; });
  refused("gate_bias needs rates", [&](auto&, auto& o) { o.gate_bias = numbers; });
  refused("rates has the shape", [&](auto&, auto& o) { o.rates = numbers; });
  refused("norm_epsilon must", [](auto&, auto& o) { o.norm_epsilon = -1; });
}

}  // namespace
}  // namespace tilefold::test
