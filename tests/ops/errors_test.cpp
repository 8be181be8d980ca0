// Bad input gets an Error that names the operator, the argument and its values, and nothing is
// written.
#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

using Words = std::initializer_list<std::string_view>;
using Counts = std::vector<std::int64_t>;

::testing::AssertionResult refuses(const std::function<void()>& call, Words words) {
  try {
    call();
  } catch (const Error& error) {
    for (const std::string_view word : words) {
      if (std::string_view(error.what()).find(word) == std::string_view::npos) {
        return ::testing::AssertionFailure() << '"' << error.what() << "\" lacks \"" << word << '"';
      }
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "no Error was thrown";
}

#define EXPECT_REFUSED(call, ...) EXPECT_TRUE(refuses([&] { call; }, {__VA_ARGS__}))

// A valid call with M = 10, N = 70 and K = 100, for each test to break.
class Errors : public ::testing::Test {
 protected:
  void TearDown() override { EXPECT_TRUE(out.untouched()); }

  static Tensor floats(const Shape& shape) { return {Format::float32, shape}; }

  Tensor a = floats({10, 100});
  Tensor a8{Format::int8, {10, 100}};
  PackedWeights w = pack(Tensor(Format::int8, {70, 100}));
  PackedWeights w4 = pack(Tensor(Format::mxfp4, {70, 100}));
  PackedWeights two = pack(Tensor(Format::int8, {2, 70, 100}));
  Array out{Format::float32, {10, 70}};
  MutableView sums{Format::int32, {10, 70}, out.view().data};
};

TEST_F(Errors, MismatchedShapes) {
  EXPECT_REFUSED(matmul(floats({10, 99}), w, out), "matmul", "99", "100");
  EXPECT_REFUSED(matmul(floats({11, 100}), w, out), "matmul", "out", "[10, 70]", "[11, 70]");
  EXPECT_REFUSED(matmul(a, w, out.view().columns(0, 69)), "out", "[10, 69]", "[10, 70]");
  EXPECT_REFUSED(matmul(floats({2, 5, 100}), w, out), "[2, 5, 100]");
  EXPECT_REFUSED(matmul(a, two, out), "matmul", "[2, 70, 100]");
  EXPECT_REFUSED(matmul(a, w, out, {.activation = ActivationKind::swiglu}), "out", "[10, 35]");
  EXPECT_REFUSED(matmul(a, w, out, {.bias = floats({69})}), "bias", "[69]", "70");
  EXPECT_REFUSED(matmul(a, w, out, {.bias = floats({3, 70})}), "bias", "[3, 70]");
  EXPECT_REFUSED(matmul(a, w, out, {.residual = floats({9, 70})}), "residual", "[9, 70]");
}

TEST_F(Errors, MalformedViews) {
  EXPECT_REFUSED(matmul(View(Format::float32, {10, 100}, nullptr), w, out), "matmul", "null");
  EXPECT_REFUSED(matmul(View(Format::int8, {10, 100}, a8.view().data), w, out), "scales");
  EXPECT_REFUSED(matmul(a, w, MutableView(Format::float32, {10, 70}, nullptr)), "out", "null");
  EXPECT_REFUSED(matmul(a.view().rows(0, -1), w, out.view().rows(0, -1)), "-1");
  View bad = a8;
  bad.group = -4;
  EXPECT_REFUSED(matmul(bad, w, out), "group", "-4");
  bad = a;
  bad.format = static_cast<Format>(99);
  EXPECT_REFUSED(matmul(bad, w, out), "format");
  bad = a;
  bad.strides.row = INT64_MAX / 2;
  EXPECT_REFUSED(matmul(bad, w, out), "matmul");
  EXPECT_REFUSED(Shape({1, 2, 3, 4}), "4");
  EXPECT_REFUSED(floats({-2, 3}), "-2");
  EXPECT_REFUSED(floats({1LL << 40, 1LL << 40}), "1099511627776");
}

TEST_F(Errors, FormatsThatDoNotFit) {
  const Tensor ints(Format::int32, {70});
  EXPECT_REFUSED(matmul(Tensor(Format::int32, {10, 100}), w, out), "matmul", "int32");
  EXPECT_REFUSED(matmul(a, w, out, {.bias = Tensor(Format::int8, {70})}), "bias", "int8");
  EXPECT_REFUSED(matmul(a, w, out, {.residual = Tensor(Format::mxfp4, {10, 70})}), "residual",
                 "mxfp4");
  EXPECT_REFUSED(matmul(a, w, out, {.bias = ints}), "int32");
  EXPECT_REFUSED(matmul(a8, w4, out, {.bias = ints}), "int32");
  EXPECT_REFUSED(matmul(a, w, sums), "int32");
  EXPECT_REFUSED(matmul(a8, w4, sums), "int32");
  EXPECT_REFUSED(matmul(Tensor(Format::int8, {10, 100}, 32), w, sums), "int32");
  EXPECT_REFUSED(matmul(a8, w, sums, {.bias = floats({70})}), "int32");
  EXPECT_REFUSED(matmul(a8, w, sums, {.activation = ActivationKind::relu}), "int32");
  EXPECT_REFUSED(matmul(a8, w, sums, {.residual = floats({10, 70})}), "int32");
}

TEST_F(Errors, GroupSizesThatDoNotNest) {
  const Tensor by_24(Format::int8, {10, 100}, 24);
  const PackedWeights by_20 = pack(Tensor(Format::int8, {70, 100}, 20));
  EXPECT_REFUSED(matmul(by_24, by_20, out), "24", "20");
  EXPECT_REFUSED(matmul(by_24, w4, out), "24", "32");
  EXPECT_REFUSED(matmul(a, by_20, out, {.input_format = InputFormat::mxfp4}), "20", "32");
}

TEST_F(Errors, BadOptions) {
  EXPECT_REFUSED(matmul(a, w, out, {.input_format = static_cast<InputFormat>(9)}), "input");
  EXPECT_REFUSED(matmul(a, w, out, {.scale_rule = static_cast<ScaleRule>(9)}), "rule");
  EXPECT_REFUSED(matmul(a, w, out, {.activation = static_cast<ActivationKind>(99)}), "activation");
  const MutableView half = out.view().columns(0, 35);
  EXPECT_REFUSED(matmul(a, pack(floats({71, 100})), half, {.activation = ActivationKind::geglu}),
                 "71");
  EXPECT_REFUSED(matmul(a, w, half, {.activation = {ActivationKind::swiglu_clamped, 1, -2}}),
                 "limit");
  const Step empty{Stage::bias, {}};
  EXPECT_REFUSED(matmul(a, w, out, {.steps = {&empty, 1}}), "step");
}

TEST_F(Errors, ATapThatIsTooSmallOrNotFloat32) {
  EXPECT_REFUSED(tap(Stage::sum, Array(Format::bfloat16, {10, 70})), "tap", "bfloat16");
  const Array small(Format::float32, {10, 69});
  const Step step = tap(Stage::sum, small);
  Tensor result = floats({10, 70});
  EXPECT_REFUSED(matmul(a, w, result, {.steps = {&step, 1}}), "tap", "[10, 69]");
}

TEST_F(Errors, AnOutputThatOverlaps) {
  const View inside(Format::bfloat16, {10, 100}, out.view().data);
  EXPECT_REFUSED(matmul(inside, w, out), "out", "overlap");
  View scales_inside = a8;
  scales_inside.scales = out.view().rows(9, 1).data;
  EXPECT_REFUSED(matmul(scales_inside, w, out), "overlap");
  EXPECT_REFUSED(matmul(a, w, out, {.bias = View(Format::float32, {70}, out.view().data)}), "bias",
                 "overlap");
  const View shifted = out.view().rows(1, 9);
  EXPECT_REFUSED(matmul(a.view().rows(0, 9), w, out.view().rows(0, 9), {.residual = shifted}),
                 "residual", "overlap");
  MutableView folded = out;
  folded.strides.row = 0;
  EXPECT_REFUSED(matmul(a, w, folded), "out");
  folded.strides.row = 69;
  EXPECT_REFUSED(matmul(a, w, folded), "out");
  EXPECT_REFUSED(quantize(out, MutableView(Format::float16, {10, 70}, out.view().data)), "overlap");
}

TEST_F(Errors, BadContexts) {
  std::array<std::byte, 3> tiny{};
  const std::string needed = std::to_string(workspace_size(a, w, out));
  EXPECT_REFUSED(matmul(a, w, out, {}, {.workspace = tiny}), "workspace", "3", needed);
  EXPECT_REFUSED(matmul(a, w, out, {}, {.threads = -2}), "threads", "-2");
  EXPECT_REFUSED(matmul(a, w, out, {}, {.isa = static_cast<Isa>(99)}), "");
  EXPECT_REFUSED(set_threads(-1), "-1");
}

TEST_F(Errors, BadGroupLists) {
  const auto run = [&](Groups::Kind kind, const Counts& list) {
    grouped_matmul(a, two, {kind, list}, out);
  };
  using enum Groups::Kind;
  EXPECT_REFUSED(run(counts, {4, 10}), "grouped_matmul", "14", "10", "ends");
  EXPECT_REFUSED(run(counts, {4, -1}), "-1");
  EXPECT_REFUSED(run(counts, {INT64_MAX, INT64_MAX}), "counts");
  EXPECT_REFUSED(run(counts, {1, 1, 1}), "3", "2");
  EXPECT_REFUSED(run(ends, {6, 4}), "ends", "6", "4");
  EXPECT_REFUSED(run(ends, {-1, 4}), "ends", "-1");
  EXPECT_REFUSED(run(ends, {4, 11}), "11", "10");
  EXPECT_REFUSED(run(pairs, {0, 4, 1}), "pairs");
  EXPECT_REFUSED(run(pairs, {0, 4, 2, 1}), "expert", "2");
  EXPECT_REFUSED(run(pairs, {-1, 4}), "expert", "-1");
  EXPECT_REFUSED(run(pairs, {0, 6, 0, 6}), "12", "10");
  EXPECT_REFUSED(run(pairs, Counts(2 * (max_groups + 1))), "65536");
}

TEST_F(Errors, BadGroupListsAlongK) {
  const Array slices(Format::float32, {2, 10, 70});
  EXPECT_REFUSED(grouped_matmul_k(a, w, Groups::counts(Counts{60, 41}), slices), "grouped_matmul_k",
                 "101", "100");
  EXPECT_REFUSED(grouped_matmul_k(a, w, Groups::counts(Counts{1, 2, 3}), slices), "3", "2");
  EXPECT_REFUSED(grouped_matmul_k(a, w, Groups::pairs(Counts{0, 50, 1, 50}), slices), "pairs");
  EXPECT_REFUSED(grouped_matmul_k(a, two, Groups::counts(Counts{50, 50}), slices), "[2, 70, 100]");
  EXPECT_TRUE(slices.untouched());
}

TEST_F(Errors, OneBadProblemStopsThemAll) {
  Tensor other = floats({10, 71});
  EXPECT_REFUSED(matmul(std::vector<Problem>{{a, w, out}, {a, w, other}}), "[10, 71]");
  EXPECT_REFUSED(matmul(std::vector<Problem>{{a, w, out}, {a, w4, out}}), "overlap");
}

TEST_F(Errors, Packing) {
  EXPECT_REFUSED(pack(Tensor(Format::int32, {2, 2})), "pack", "int32");
  EXPECT_REFUSED(pack(floats({8})), "pack", "[8]");
  EXPECT_REFUSED(pack(floats({1, max_k + 1})), "131072", "131071");
  EXPECT_REFUSED(pack(floats({max_groups + 1, 1, 1})), "65537", "65536");
  EXPECT_REFUSED(pack(floats({7, 4}), {Gated::halves}), "pack", "7");
  EXPECT_REFUSED(pack(-1, [&](std::int64_t) -> View { return a; }), "pack", "-1");
  EXPECT_REFUSED(pack(2, [&](std::int64_t i) -> View { return a.view().rows(0, 4 + i); }),
                 "[4, 100]", "[5, 100]");
  EXPECT_REFUSED(pack(2, [&](std::int64_t i) -> View { return i == 0 ? a : a8; }), "float32",
                 "int8");
}

TEST_F(Errors, Quantizers) {
  EXPECT_REFUSED(quantize(a, out), "quantize", "[10, 100]", "[10, 70]");
  EXPECT_REFUSED(quantize(a8, Format::mxfp4), "quantize", "int8");
  EXPECT_REFUSED(quantize(a, Format::int32), "quantize", "int32");
  EXPECT_REFUSED(quantize(a, Format::int8, -1), "group", "-1");
  EXPECT_REFUSED(quantize(a, Format::int8, 0, {.smooth_scales = floats({99})}), "smooth_scales",
                 "99", "100");
  EXPECT_REFUSED(dequantize(a8, out), "dequantize", "[10, 100]", "[10, 70]");
  EXPECT_REFUSED(dequantize(Tensor(Format::int8, {10, 70}), sums), "dequantize", "int32");
}

TEST_F(Errors, ExpertLayersThatDoNotFit) {
  const auto weights = [](const Shape& shape) { return pack(floats(shape)); };
  const PackedWeights gate_up = weights({2, 8, 6});
  const PackedWeights down = weights({2, 6, 4});
  EXPECT_REFUSED(Experts(gate_up, weights({3, 6, 4})), "Experts", "[2, 8, 6]", "[3, 6, 4]");
  EXPECT_REFUSED(Experts(gate_up, weights({2, 5, 4})), "[2, 8, 6]", "[2, 5, 4]");
  EXPECT_REFUSED(Experts(gate_up, down, {.activation = ActivationKind::relu}), "[2, 8, 6]");
  EXPECT_REFUSED(Experts(gate_up, down, {.gate_up_bias = floats({2, 4})}), "gate_up_bias",
                 "[2, 4]");
  EXPECT_REFUSED(Experts(gate_up, down, {.down_bias = floats({3, 6})}), "down_bias", "[3, 6]");
}

TEST_F(Errors, BadCallsOfAnExpertLayer) {
  Layer layer({.tokens = 10});
  const Experts& experts = layer.experts;
  const Routing routing = layer.routing();
  EXPECT_REFUSED(experts(a, routing, out), "Experts", "[10, 100]", "70");
  EXPECT_REFUSED(experts(layer.x, routing, out.view().rows(0, 9)), "out", "[9, 70]");
  EXPECT_REFUSED(experts(layer.x, routing, sums), "out", "int32");
  EXPECT_REFUSED(experts(layer.x, {routing.ids.first(19), routing.weights, 2}, out), "ids", "19");
  EXPECT_REFUSED(experts(layer.x, {routing.ids, routing.weights.first(19), 2}, out), "weights",
                 "19");
  EXPECT_REFUSED(experts(layer.x, {routing.ids, routing.weights, -2}, out), "top_k", "-2");
  EXPECT_REFUSED(experts.workspace_size(-3, 2), "-3");
  const Routing nine{routing.ids.first(18), routing.weights.first(18), 2};
  EXPECT_REFUSED(experts(out.view().rows(1, 9), nine, out.view().rows(0, 9)), "overlap");
  for (const std::int32_t id : {-2, 5, INT32_MAX, INT32_MIN}) {
    layer.ids.back() = id;
    EXPECT_REFUSED(experts(layer.x, routing, out), "Experts", "id", std::to_string(id));
  }
}

TEST_F(Errors, Routing) {
  std::array<std::int32_t, 6> ids{};
  std::array<float, 6> weights{};
  EXPECT_REFUSED(route(floats({2, 2}), ids, weights, {3}), "route", "top_k", "3", "2");
  EXPECT_REFUSED(route(floats({2, 4}), ids, weights, {-1}), "top_k", "-1");
  EXPECT_REFUSED(route(floats({4, 4}), ids, weights, {2}), "ids", "6");
  EXPECT_REFUSED(route(Tensor(Format::int8, {3, 4}), ids, weights, {2}), "logits", "int8");
}

TEST_F(Errors, UnknownNamesListTheKnownOnes) {
  EXPECT_REFUSED(parse_format("fp4"), "fp4", "mxfp4", "bfloat16");
  EXPECT_REFUSED(parse_isa("sse"), "sse", "portable");
  EXPECT_REFUSED(parse_gated("odd"), "odd", "interleaved");
  EXPECT_REFUSED(parse_scale_rule(""), "rceil");
  EXPECT_REFUSED(parse_activation("tanh"), "tanh", "swiglu_clamped");
  EXPECT_REFUSED(parse_input_format("int4"), "int4", "per_token");
}

}  // namespace
}  // namespace tilefold::test
