#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

TEST(Experts, EveryWeightFormatInEveryMode) {
  Random random(1);
  for (const Operand& weights : all_operands()) {
    for (const InputFormat input : input_formats) {
      Layer({.gate_up = weights,
             .input = input,
             .tokens = 5,
             .experts = 3,
             .biases = random.one_in(2),
             .rule = random.pick(scale_rules),
             .seed = random.bits() % 1000})
          .check();
    }
  }
}

TEST(Experts, EveryActivationInEveryGatedLayout) {
  for (const ActivationKind kind : activation_kinds) {
    for (const Gated gated : gated_layouts) {
      Layer({.intermediate = 46, .activation = kind, .gated = gated, .biases = true}).check();
    }
  }
}

TEST(Experts, SquaredReluAndCappedSwiglu) {
  const Activation capped(ActivationKind::swiglu_capped, 1, /*its_limit=*/1.5F);
  for (const Activation& activation : {Activation(ActivationKind::relu2), capped}) {
    for (const Gated gated : gated_layouts) {
      Layer({.intermediate = 46, .activation = activation, .gated = gated, .biases = true}).check();
    }
  }
}

TEST(Experts, WeightsOnTheInputs) {
  for (const Layout layout : all_layouts) {
    for (const std::int64_t top_k : {0, 1, 3}) {
      Layer layer({.top_k = top_k, .x = Format::bfloat16, .layout = layout, .weigh_inputs = true});
      if (top_k > 0) layer.ids[1] = -1;
      EXPECT_TRUE(same(reference::experts(layer.x, layer.gate_up, layer.down, layer.routing(),
                                          layer.options(), Gated::halves),
                       layer.run({.threads = 2})));
    }
  }
}

TEST(Experts, TheTwoMatricesMayDifferInFormat) {
  for (const Operand& other : all_operands()) {
    Layer({.down = other, .tokens = 4}).check();
    Layer({.gate_up = other, .down = Operand{Format::int8}, .tokens = 4}).check();
  }
}

TEST(Experts, EveryInputTypeAndLayout) {
  for (const Format x : float_formats) {
    for (const Layout layout : all_layouts) Layer({.x = x, .layout = layout}).check();
  }
}

TEST(Experts, FromNoTokensToSeveralRowBlocks) {
  for (const Format format : {Format::int8, Format::mxfp4}) {
    for (const std::int64_t tokens : {0, 1, 2, 32, 230}) {
      // With relu the reference fixes every bit.
      Layer({.gate_up = {format},
             .tokens = tokens,
             .activation = ActivationKind::relu,
             .gated = Gated::none})
          .check({.threads = 3});
    }
    Layer({.gate_up = {format}, .tokens = 7, .experts = 2, .hidden = 2100, .intermediate = 40})
        .check();
    Layer({.gate_up = {format}, .tokens = 7, .experts = 2, .hidden = 40, .intermediate = 2100})
        .check();
  }
  Layer({.hidden = 0}).check();
  Layer({.intermediate = 0, .biases = true}).check();
}

TEST(Experts, BadTokensSpoilOnlyThemselves) {
  for (const InputFormat input : input_formats) {
    Layer({.input = input, .tokens = 70, .texture = Texture::hostile}).check();
  }
}

TEST(Experts, SkipsSlotsWhoseIdIsMinusOneOrE) {
  Layer layer({.tokens = 4, .top_k = 3, .biases = true});
  layer.ids = {0, -1, 3, 4, 4, -1, 4, 2, 2, 1, 1, 1};
  layer.weights[1] = layer.weights[3] = NAN;  // a skipped slot's weight must not count
  layer.check();
  EXPECT_TRUE(same(Tensor(Format::float32, {1, 70}), layer.run().view().rows(1, 1)));
  layer.ids.assign(12, -1);
  layer.check();
}

TEST(Experts, OneWorkspaceSizeServesAnyRouting) {
  Layer layer({.tokens = 40, .top_k = 3, .experts = 30, .hidden = 40, .intermediate = 33});
  for (const int spread : {1, 2, 30}) {
    for (std::size_t slot = 0; slot < layer.ids.size(); ++slot)
      layer.ids[slot] = 29 - slot % spread;
    layer.check({.threads = 5});
  }
}

TEST(Experts, ATokenDoesNotDependOnItsBatch) {
  for (const InputFormat input : input_formats) {
    const Layer layer({.input = input, .tokens = 500});
    const Array batch = layer.run();
    for (const std::int64_t token : {0, 251, 499}) {
      const Array alone(Format::float32, {1, 70});
      const Routing routing{{&layer.ids[2 * token], 2}, {&layer.weights[2 * token], 2}, 2};
      layer.experts(layer.x.view().rows(token, 1), routing, alone);
      EXPECT_TRUE(same(batch.view().rows(token, 1), alone)) << layer.describe();
    }
  }
}

TEST(Experts, MayWriteOverItsInput) {
  for (const Format x : float_formats) {
    const Layer layer({.gate_up = {x}, .tokens = 60, .x = x});
    const Array want = layer.run();
    layer.experts(layer.x, layer.routing(), layer.x);
    EXPECT_TRUE(same(want, layer.x)) << layer.describe();
  }
}

TEST(Experts, Rank2WeightsAreOneExpert) {
  Layer layer({.top_k = 1, .experts = 1});
  const Array want = layer.run();
  layer.experts = Experts(pack(layer.gate_up.view().matrix(0)), pack(layer.down.view().matrix(0)));
  EXPECT_EQ(layer.experts.expert_count(), 1);
  EXPECT_TRUE(same(want, layer.run()));
}

TEST(Experts, ACopyOwnsItsBiases) {
  Layer layer({.biases = true});
  const Array want = layer.run();
  std::optional<Experts> original(std::in_place, layer.experts.gate_up(), layer.experts.down(),
                                  layer.options());
  layer.experts = *original;
  original.reset();
  const Tensor bias = std::exchange(layer.down_bias, {});
  reference::copy(Tensor(Format::bfloat16, layer.gate_up_bias.shape()), layer.gate_up_bias);
  EXPECT_TRUE(same(want, layer.run()));
  EXPECT_TRUE(same(bias, layer.experts.options().down_bias.value()));
}

void check_route(const View& logits, const RouteOptions& options) {
  const reference::Routes want = reference::route(logits, options);
  std::vector<std::int32_t> ids(want.ids.size(), -7);
  std::vector<float> weights(ids.size(), NAN);
  const Routing routing = route(logits, ids, weights, options);
  EXPECT_EQ(routing.top_k, options.top_k);
  EXPECT_EQ(routing.ids.data(), ids.data());
  EXPECT_EQ(ids, want.ids);
  for (std::size_t i = 0; i < ids.size(); ++i) ASSERT_NEAR(weights[i], want.weights[i], 0x1p-20);
}

TEST(Route, EqualsATopKSoftmax) {
  Random random(2);
  for (const Layout layout : all_layouts) {
    for (const std::int64_t experts : {1, 5, 32, 257}) {
      const Array logits(random_tensor(random, random.pick(float_formats), {40, experts}), layout);
      check_route(logits, {random.between(1, experts), true});
      check_route(logits, {random.between(1, experts), false});
    }
  }
  check_route(Array(Format::float32, {0, 4}), {2});
}

TEST(Route, EveryScoreWithBiasesGroupsAndScales) {
  Random random(3);
  for (int trial = 0; trial < 200; ++trial) {
    RouteOptions options;
    options.groups = random.between(1, 5);
    options.top_groups = random.between(1, options.groups);
    options.group_top_k = random.between(1, 3);
    const std::int64_t size = random.between(1, 6);
    options.top_k = random.between(1, size * options.top_groups);
    options.normalize = random.one_in(2);
    options.scores = static_cast<Scores>(trial % 3);
    options.select_by_logits = random.one_in(4);
    options.scale = random.one_in(2) ? 1 : 2.5F;
    const std::int64_t experts = options.groups * size;
    std::vector<float> values(10 * experts);
    for (float& value : values) value = random.normal() / 2;
    if (random.one_in(2)) options.selection_bias = std::span(values).first(experts);
    if (random.one_in(2)) options.expert_scales = std::span(values).last(experts);
    check_route(View(&values[experts], {8, experts}), options);
  }
}

TEST(Route, RefusesOptionsThatDoNotFit) {
  const std::array<float, 6> logits{};
  const std::array<float, 6> bad = {0, NAN};
  std::array<std::int32_t, 3> ids{};
  std::array<float, 3> weights{};
  for (RouteOptions options :
       std::initializer_list<RouteOptions>{{.scores = Scores{3}},
                                           {.selection_bias = bad},
                                           {.groups = 0},
                                           {.groups = 4},
                                           {.groups = 3},
                                           {.groups = 2, .top_groups = 3},
                                           {.group_top_k = 0},
                                           {.scale = HUGE_VALF},
                                           {.expert_scales = std::span(logits).first(5)}}) {
    options.top_k = 3;
    EXPECT_THROW(route(View(logits.data(), {1, 6}), ids, weights, options), Error);
  }
}

TEST(Route, TiesMasksAndHugeLogits) {
  const std::array<float, 16> logits = {
      1, 2, 2, 2, 0, -0.0F, 0, 0, 3e38F, -3e38F, 3e38F, 0, -HUGE_VALF, -900, -HUGE_VALF, -901};
  for (const bool normalize : {true, false})
    check_route(View(logits.data(), {4, 4}), {3, normalize});
}

TEST(Route, NanLogitsStillGiveDistinctExperts) {
  const std::array<float, 8> logits = {NAN, 1, NAN, 2, NAN, NAN, NAN, NAN};
  std::array<std::int32_t, 8> ids{};
  std::array<float, 8> weights{};
  route(View(logits.data(), {2, 4}), ids, weights, {4});
  std::sort(ids.begin(), ids.end());
  EXPECT_EQ(ids, (std::array{0, 0, 1, 1, 2, 2, 3, 3}));
}

TEST(Experts, ALargeBatchRunsInPiecesOfBoundedScratch) {
  constexpr std::int64_t tokens = 4801;
  constexpr std::int64_t top_k = 8;
  const Layer layer({.tokens = 7, .top_k = top_k, .hidden = 1024, .intermediate = 2});
  const Context context = {.threads = 2};
  EXPECT_LT(layer.experts.workspace_size(1 << 24, top_k, context), std::size_t{80} << 20);
  for (std::int64_t fewer = 1; fewer < tokens; fewer += 97) {
    EXPECT_LE(layer.experts.workspace_size(fewer, top_k, context),
              layer.experts.workspace_size(fewer + 97, top_k, context));
  }

  std::vector<float> x(tokens * 1024);
  std::vector<std::int32_t> ids(tokens * top_k);
  std::vector<float> weights(ids.size());
  for (std::int64_t token = 0; token < tokens; ++token) {
    std::copy_n(static_cast<const float*>(layer.x.view().rows(token % 7, 1).data), 1024,
                &x[token * 1024]);
    std::copy_n(&layer.ids[token % 7 * top_k], top_k, &ids[token * top_k]);
    std::copy_n(&layer.weights[token % 7 * top_k], top_k, &weights[token * top_k]);
  }
  const MutableView all(x.data(), {tokens, 1024});
  const Guarded workspace(layer.experts.workspace_size(tokens, top_k, context));
  layer.experts(all, {ids, weights, top_k}, all, {.threads = 2, .workspace = workspace.bytes()});
  const Array want = layer.run();
  for (std::int64_t token = 0; token < tokens; token += 100) {
    EXPECT_TRUE(same(want.view().rows(token % 7, 1), all.rows(token, 1))) << token;
  }
}

}  // namespace
}  // namespace tilefold::test
