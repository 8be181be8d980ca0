// Expert layers against the reference and the CPU. operators_test.cpp says what Small means.
#include <limits>

#include "tests/cuda/harness.hpp"

namespace tilefold::test {
namespace {

TEST_F(Gpu, ExpertsSmall) {
  for (const std::int64_t tokens : {0, 1, 90}) check(LayerCase{.tokens = tokens, .biases = true});
  check(LayerCase{.top_k = 0});
}

TEST_F(Gpu, FewSlotsInEveryArrangementSmall) {
  Random random(7);
  for (std::uint64_t seed = 0; seed < 24; ++seed) {
    const auto weights = [&] { return Operand{random.pick({Format::int8, Format::mxfp4})}; };
    Layer layer(
        {.gate_up = weights(),
         .down = weights(),
         .input = random.pick({InputFormat::precise, InputFormat::per_token, InputFormat::mxfp4}),
         .tokens = random.pick({1, 2, 33, 51}),
         .top_k = random.pick({1, 5}),
         .experts = 32,
         .hidden = random.pick({32, 37}),
         .intermediate = 33,
         .biases = true,
         .x = random.pick(float_formats),
         .layout = random.pick(all_layouts),
         .seed = seed});
    if (seed % 2 == 0) make_foldable(layer);
    // The first two are empty slots. With few experts in use, each has several tiles.
    const std::int64_t last = random.pick({-1, 2, 31});
    for (std::int32_t& id : layer.ids) {
      id = std::int32_t(random.between(-2, last));
      if (id == -2) id = 32;
    }
    EXPECT_TRUE(same(View(layer.run()), run(layer))) << layer.describe();
    EXPECT_EQ(status(), cuda::Status::ok);
    forget();
  }
}

TEST_F(Gpu, ATokenAloneGetsTheSameBitsAsInABatch) {
  for (LayerCase spec : one_token_layers()) {
    spec.tokens = 5;
    spec.texture = Texture::hostile;
    Layer layer(spec);
    // Empty slots, an expert that is chosen twice, and a token without any.
    layer.ids = {3, 0, 2, -1, 1, 4, 2, 2, 1, -1, 4, -1, 1, 3, 0};
    const Array batch = run(layer);
    const cuda::Experts on_device = experts(layer);
    const MutableView x = upload(layer.x);
    const std::span ids = upload(layer.ids);
    const std::span weights = upload(layer.weights);
    const Array alone(spec.x, x.shape);
    const MutableView out = upload(alone);
    for (std::int64_t token = 0; token < spec.tokens; ++token) {
      on_device(x.rows(token, 1), {ids.subspan(3 * token, 3), weights.subspan(3 * token, 3), 3},
                out.rows(token, 1), context(on_device.workspace_size(1, 3)));
    }
    EXPECT_TRUE(same(View(batch), download(out, alone))) << layer.describe();
    forget();
  }
}

TEST_F(Gpu, ExpertsMayWriteOverTheirInput) {
  const Layer layer({.gate_up = {Format::int8}, .tokens = 3});
  const MutableView x = upload(layer.x);
  experts(layer)(x, {upload(layer.ids), upload(layer.weights), layer.spec.top_k}, x, context());
  EXPECT_TRUE(same(View(layer.run()), download(x, Array(Format::float32, x.shape))));
}

TEST_F(Gpu, AWorkspaceForManyTokensSufficesForFewer) {
  for (const Format format : {Format::int8, Format::mxfp8_e4m3, Format::float16}) {
    const cuda::Experts layer = experts(Layer({.gate_up = {format}, .experts = 32, .hidden = 300}));
    for (std::int64_t tokens = 0; tokens < 140; ++tokens) {
      EXPECT_LE(layer.workspace_size(tokens, 2), layer.workspace_size(tokens + 1, 2)) << tokens;
    }
  }
}

TEST_F(Gpu, ExpertsInEveryFormat) {
  Random random(6);
  const std::vector<Operand> operands = on_gpu(all_operands());
  for (std::uint64_t seed = 0; seed < 36; ++seed) {
    const auto weights = [&] {
      return seed % 2 == 0 ? Operand{Format::mxfp4} : random.pick(operands);
    };
    LayerCase spec{.gate_up = weights(),
                   .down = weights(),
                   .input = random.pick(input_formats),
                   .tokens = random.pick({4, 40}),
                   .experts = 2,
                   .hidden = 40,
                   .intermediate = 34,
                   .activation = activation_kinds[seed % activation_kinds.size()],
                   .biases = random.one_in(2),
                   .x = random.pick(float_formats),
                   .layout = random.pick(all_layouts),
                   .seed = seed};
    spec.gated = random.pick(gated_layouts);
    if (spec.input == InputFormat::mxfp4) spec.gate_up.group = spec.down->group = 0;
    check(spec);
  }
}

TEST_F(Gpu, ABadExpertIdGivesNanAndSetsTheStatus) {
  for (const std::int32_t id : {-2, 5, std::numeric_limits<std::int32_t>::max()}) {
    for (const std::int64_t tokens : {1, 9, 90}) {
      const Format format = tokens == 1 ? Format::mxfp8_e4m3 : Format::int8;
      Layer layer({.gate_up = {format}, .tokens = tokens, .biases = true});
      layer.ids[1] = id;
      EXPECT_TRUE(is_all_nan(run(layer)));
      EXPECT_EQ(status(), cuda::Status::bad_expert_id);
    }
  }
}

TEST_F(Gpu, WithoutAStatusWordTheNextCallReportsABadExpertIdOnce) {
  for (const std::int64_t tokens : {1, 90}) {
    Layer layer({.gate_up = {Format::int8}, .tokens = tokens});
    const cuda::Experts on_device = experts(layer);
    const MutableView x = upload(layer.x);
    const Array result(Format::float32, x.shape);
    const MutableView out = upload(result);
    const Routing good{upload(layer.ids), upload(layer.weights), layer.spec.top_k};
    const Array expected = layer.run();
    layer.ids[1] = 99;
    const Routing bad{upload(layer.ids), good.weights, good.top_k};
    const cuda::Context call{test_stream()};

    on_device(x, bad, out, call);
    EXPECT_TRUE(is_all_nan(download(out, result)));
    EXPECT_THROW(on_device(x, good, out, call), Error);
    on_device(x, good, out, call);
    EXPECT_TRUE(same(View(expected), download(out, result)));
    cuda::check_status(test_stream());

    capture([&] { on_device(x, bad, out, call); })();
    EXPECT_THROW(cuda::check_status(test_stream()), Error);
    cuda::check_status(test_stream());
  }
}

TEST_F(Gpu, AGraphReadsItsListsWhenItRuns) {
  for (const std::int64_t tokens : {5, 90}) {
    Layer layer({.gate_up = {tokens == 5 ? Format::int8 : Format::mxfp4}, .tokens = tokens});
    const cuda::Experts on_device = experts(layer);
    const MutableView x = upload(layer.x);
    const Array result(Format::float32, x.shape);
    const MutableView out = upload(result);
    const std::span ids = upload(layer.ids);
    const Routing routing{ids, upload(layer.weights), layer.spec.top_k};
    // One graph has the caller's workspace, and the other allocates its own.
    const cuda::Context call = context(tokens == 5 ? on_device.workspace_size(tokens, 2) : 0);
    const auto replay = capture([&] { on_device(x, routing, out, call); });
    for (std::int32_t round = 0; round < 2; ++round) {
      for (std::int32_t& id : layer.ids) id = (id + 2) % (4 - 3 * round);
      detail::gpu::copy(ids.data(), layer.ids.data(), ids.size_bytes(), test_stream());
      replay();
      EXPECT_TRUE(same(View(layer.run()), download(out, result)));
    }
  }
}

}  // namespace
}  // namespace tilefold::test
