// Allocation, workspace and packed sizes, and offsets beyond 32 bits.
#include "tests/ops/allocations.hpp"
#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

// The serial executor keeps every worker's allocations on this thread, where they are counted.
void expect_steady(const std::function<void(const Context&)>& call) {
  TestExecutor executor(3, Order::forward);
  for (const Context& context : {Context{.threads = 1}, Context{.executor = &executor}}) {
    call(context);
    const auto before = allocation_count();
    call(context);
    EXPECT_EQ(allocation_count(), before);
  }
}

TEST(Memory, NoAllocationInSteadyState) {
  const auto start = allocation_count();
  if (!start) GTEST_SKIP() << "this build cannot count allocations";
  for (const Pairing& pairing : main_pairings()) {
    for (const Split split : {Split::none, Split::along_m, Split::along_k}) {
      const Trial trial({.pairing = pairing,
                         .m = 60,
                         .n = 200,
                         .split = split,
                         .list = {40, 0, 17},
                         .bias = Format::bfloat16,
                         .activation = ActivationKind::swiglu,
                         .out = {Format::int8}});
      const Array out = trial.new_output();
      SCOPED_TRACE(trial.describe());
      expect_steady([&](const Context& context) { trial.call(out, context); });
      if (split != Split::none) continue;
      const Problem problem{trial.a, trial.packed, out, trial.options};
      expect_steady([&](const Context& context) { matmul({&problem, 1}, context); });
    }
  }
  Layer layer({.tokens = 50, .biases = true});
  const Array out(Format::float32, layer.x.view().shape);
  const Array q(Format::mxfp4, layer.x.view().shape);
  expect_steady([&](const Context& context) {
    route(layer.x.view().columns(0, 4), layer.ids, layer.weights, {2});
    layer.experts(layer.x, layer.routing(), out, context);
    quantize(out, q, {}, context);
    dequantize(q, out, context);
  });
  EXPECT_GT(allocation_count(), start) << "the counter must see the test's own allocations";
}

TEST(Memory, AWorkspaceMayHaveAnyAlignment) {
  const Trial trial({.pairing = precise_mxfp4, .m = 20, .out = {Format::int8}});
  const reference::Expected want = trial.expected();
  for (const std::size_t skew : {0, 1, 33, 63}) {
    const Guarded memory(trial.workspace_size({}) + skew);
    const Array out = trial.new_output();
    trial.call(out, {.workspace = memory.bytes().first(trial.workspace_size({}))});
    EXPECT_TRUE(same(want, out));
    EXPECT_EQ(std::ranges::count(memory.bytes().last(skew), poison), skew);
  }
}

void expect_at_most_linear(const std::function<std::size_t(std::int64_t)>& size) {
  for (const std::int64_t tokens : {1, 32, 512, 5000, 100000}) {
    EXPECT_LE(size(10 * tokens), 10 * size(tokens) + size(tokens) / 10) << tokens << " tokens";
  }
}

TEST(Memory, WorkspaceGrowsNoFasterThanTheTokens) {
  for (const Pairing& pairing : main_pairings()) {
    const Trial trial({.pairing = pairing, .n = 128, .k = 512});
    SCOPED_TRACE(trial.describe());
    expect_at_most_linear([&](std::int64_t m) {
      return workspace_size(View(pairing.a.format, {m, 512}, nullptr, nullptr, pairing.a.group),
                            trial.packed, View(Format::int8, {m, 128}, nullptr), trial.options,
                            {.threads = 8});
    });
  }
  const Layer layer({.hidden = 256, .intermediate = 128});
  expect_at_most_linear(
      [&](std::int64_t tokens) { return layer.experts.workspace_size(tokens, 4, {.threads = 8}); });
}

double packed_ratio(Format format, const Shape& shape, Texture texture) {
  Random random(1);
  const Tensor w = random_tensor(random, format, shape, texture);
  return static_cast<double>(pack(w, {Gated::halves}).size_bytes()) / w.size_bytes();
}

TEST(Memory, PackedWeightsStayCloseToTheCheckpointsSize) {
  // The rows of granite-3.1-1b-a400m's down projection and of gpt-oss-20b.
  for (const Shape& shape : {Shape{2, 256, 512}, Shape{192, 2880}}) {
    EXPECT_LE(packed_ratio(Format::int8, shape, Texture::normal), 1.05);
    EXPECT_LE(packed_ratio(Format::mxfp4, shape, Texture::normal), 1.1);
    EXPECT_LE(packed_ratio(Format::mxfp4, shape, Texture::student), 1.1);
    EXPECT_LE(packed_ratio(Format::mxfp8_e4m3, shape, Texture::normal), 1.1);
  }
}

// A copy of a small matrix whose rows lie over 2^32 elements apart, in sparse address space.
class FarApart {
 public:
  explicit FarApart(const View& values)
      : pages_(map_pages(values.shape.rows * stride * 4)),
        view_(values.format, values.shape, pages_.get(), pages_.get() + stride / 2, values.group) {
    view_.strides.row = view_.scale_strides.row = stride;
    reference::copy(values, view_);
  }

  const MutableView& view() const { return view_; }

 private:
  static constexpr std::int64_t stride = (std::int64_t{1} << 32) + 4096;
  std::shared_ptr<std::byte> pages_;
  MutableView view_;
};

TEST(Offsets, MatmulReachesRowsBeyond32Bits) {
  for (const Pairing& pairing : main_pairings()) {
    for (const Format format : {Format::float32, Format::int8}) {
      const Trial trial(
          {.pairing = pairing, .m = 3, .n = 3, .residual = Format::bfloat16, .out = {format}});
      const FarApart a(trial.a);
      const FarApart residual(*trial.options.residual);
      MatmulOptions options = trial.options;
      options.residual = residual.view();
      on_every_isa([&](const Context& context) {
        const FarApart out(trial.new_output());
        matmul(a.view(), pack(FarApart(trial.w).view(), {}, context), out.view(), options, context);
        EXPECT_TRUE(same(trial.run(context), out.view())) << trial.describe();
      });
    }
  }
}

TEST(Offsets, ExpertsAndQuantizersReachRowsBeyond32Bits) {
  const Layer layer({.tokens = 3});
  const FarApart x(layer.x);
  const FarApart q(Array(Format::mxfp4, layer.x.view().shape));
  layer.experts(x.view(), layer.routing(), x.view());
  EXPECT_TRUE(same(layer.run(), x.view()));
  quantize(x.view(), q.view());
  EXPECT_TRUE(same(reference::quantize(x.view(), Format::mxfp4), q.view()));
  dequantize(q.view(), x.view());
  EXPECT_TRUE(same(reference::dequantize(q.view()), x.view()));
}

// It needs 2 GB, so ctest runs it apart.
TEST(Offsets, DISABLED_56000TokensWithTop8AndHidden7168) {
  constexpr std::int64_t tokens = 56000;
  constexpr std::int64_t period = 7;
  const Layer layer({.gate_up = {Format::int8},
                     .tokens = period,
                     .top_k = 8,
                     .experts = 8,
                     .hidden = 7168,
                     .intermediate = 32,
                     .x = Format::bfloat16});
  Tensor x(Format::bfloat16, {tokens, 7168});
  constexpr std::size_t period_bytes = period * 7168 * 2;
  std::vector<std::int32_t> ids;
  std::vector<float> weights;
  for (std::int64_t first = 0; first < tokens; first += period) {
    std::memcpy(x.view().rows(first, period).data, layer.x.view().data, period_bytes);
    ids.insert(ids.end(), layer.ids.begin(), layer.ids.end());
    weights.insert(weights.end(), layer.weights.begin(), layer.weights.end());
  }
  layer.experts(x, {ids, weights, 8}, x);
  release_workspace();
  ASSERT_TRUE(same(layer.run(), x.view().rows(0, period)));
  for (std::int64_t first = period; first < tokens; first += period) {
    ASSERT_EQ(std::memcmp(x.view().data, x.view().rows(first, period).data, period_bytes), 0)
        << "from token " << first;
  }
}

}  // namespace
}  // namespace tilefold::test
