#include "reference/recurrent.hpp"

#include <gtest/gtest.h>

#include <set>

#include "tests/attention/cases.hpp"
#include "tests/attention/recurrent_cases.hpp"
#include "tests/support/executors.hpp"
#include "tilefold/tilefold.hpp"

namespace tilefold::test {
namespace {

using std::int64_t;

RecurrentSizes any_sizes(Random& random) {
  const auto tokens = random.pick<int64_t>({0, 1, 2, 5, 66});
  const int64_t groups = random.between(1, 2);
  return {tokens, groups, groups * random.between(1, 2), random.pick<int64_t>({1, 16, 23, 48}),
          random.pick<int64_t>({3, 16, 32, 40})};
}

TEST(DeltaRule, IsWithinItsBoundAndHasTheSameBitsEveryWay) {
  for (int seed = 0; seed < 24; ++seed) {
    Operands make(seed);
    ASSERT_EQ(delta_case(make, any_sizes(make.random), seed).check(make), "") << "seed " << seed;
  }
}

TEST(Mamba2Scan, IsWithinItsBoundAndHasTheSameBitsEveryWay) {
  for (int seed = 0; seed < 12; ++seed) {
    Operands make(seed);
    ASSERT_EQ(scan_case(make, any_sizes(make.random), seed).check(make), "") << "seed " << seed;
  }
}

TEST(CausalConvolution, IsWithinItsBoundAndHasTheSameBitsEveryWay) {
  for (int seed = 0; seed < 42; ++seed) {
    Operands make(seed);
    const auto tokens = make.random.pick<int64_t>({0, 1, 2, 9});
    const auto channels = make.random.pick<int64_t>({1, 32, 37, 1072});
    ASSERT_EQ(convolution_case(make, tokens, channels, 1 + seed % 6).check(make), "")
        << "seed " << seed;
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
