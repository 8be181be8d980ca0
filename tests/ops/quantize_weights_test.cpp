// The quantizers that only weights use: nvfp4, int4, uint4, fp8_e4m3, and the search for scales.
#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

constexpr QuantizeOptions searching = {ScaleRule::search};
constexpr std::array<Operand, 11> weight_operands = {{{Format::mxfp4},
                                                      {Format::mxfp8_e4m3},
                                                      {Format::mxfp8_e5m2},
                                                      {Format::nvfp4},
                                                      {Format::int4},
                                                      {Format::int4, 32},
                                                      {Format::uint4},
                                                      {Format::uint4, 64},
                                                      {Format::fp8_e4m3},
                                                      {Format::fp8_e4m3, 7},
                                                      {Format::int8, 32}}};

void check_weights(const View& x, const Operand& to, const QuantizeOptions& options,
                   Layout layout = Layout::contiguous, int threads = 0) {
  SCOPED_TRACE(::testing::Message()
               << to_string(x.format) << ' ' << to_string(x.shape) << " -> " << to_string(to.format)
               << '/' << to.group << ", " << to_string(options.scale_rule));
  const Tensor want = reference::quantize(x, to.format, to.group, options);
  on_every_isa([&](const Context& context) {
    const Array out(to.format, x.shape, to.group, layout);
    quantize(x, out, options, {.threads = threads, .isa = context.isa});
    EXPECT_TRUE(same(want, out));
    EXPECT_TRUE(out.gaps_untouched());
    for (std::int64_t row = 0; row < reference::row_count(x.shape); ++row) {
      for (std::int64_t i = 0; i < reference::extra_count(want); ++i) {
        ASSERT_EQ(reference::extra_code_at(want, row, i), reference::extra_code_at(out, row, i));
      }
    }
  });
}

/// The squared error of `count` values of a row, from `first` on.
double squared_error(const View& x, const View& q, std::int64_t row, std::int64_t first,
                     std::int64_t count) {
  double sum = 0;
  for (std::int64_t k = first; k < first + count; ++k) {
    sum += std::pow(reference::value_at(q, row, k) - reference::value_at(x, row, k), 2);
  }
  return sum;
}

/// The same for the elements nearest to `x / scale + zero`, whatever a quantizer would choose.
double error_with(const View& x, Format element, double scale, double zero = 0) {
  double sum = 0;
  for (std::int64_t k = 0; k < x.shape.columns; ++k) {
    const double exact = reference::value_at(x, 0, k) / scale + zero;
    sum += std::pow((reference::round_to(element, exact) - exact) * scale, 2);
  }
  return sum;
}

TEST(QuantizeWeights, EveryInputToEveryOutput) {
  Random random(1);
  for (const Format from : float_formats) {
    for (const std::int64_t k : {1, 15, 97}) {
      const Array x(random_tensor(random, from, {40, k}, Texture::hostile));
      for (const Operand& to : weight_operands) {
        check_weights(x, to, {random.pick(scale_rules)});
        check_weights(x, to, searching);
      }
    }
  }
}

TEST(QuantizeWeights, EveryLayoutAndShape) {
  Random random(2);
  for (const Shape& shape : {Shape{67}, Shape{3, 2, 35}, Shape{0, 40}, Shape{3, 0}}) {
    for (const Layout layout : all_layouts) {
      const Array x(random_tensor(random, random.pick(float_formats), shape), layout);
      for (const Operand& to : weight_operands) {
        check_weights(x, to, searching, random.pick(all_layouts));
      }
    }
  }
}

TEST(QuantizeWeights, SmoothingScalesAndManyThreads) {
  Random random(3);
  const Array x(random_tensor(random, Format::float16, {61, 1100}));
  const Array smooth(random_tensor(random, Format::float32, {1100}));
  for (const Operand& to : {Operand{Format::nvfp4}, {Format::uint4, 128}}) {
    check_weights(x, to, {.smooth_scales = smooth.view()}, Layout::padded, 3);
  }
}

TEST(QuantizeWeights, TheEndsOfEachFloatType) {
  for (const Format from : float_formats) {
    const auto huge = static_cast<float>(reference::largest(from));
    const auto tiny = static_cast<float>(reference::decode(from, 1));
    const std::vector<float> values = {huge,  -huge,    1,        tiny,      -tiny, 0,     -0.0F, 0,
                                       -0.0F, 9 * tiny, 5 * tiny, -3 * tiny, -huge, -huge, -huge};
    const Tensor x = quantize(View(values.data(), {5, 3}), from);
    for (const Operand& to : weight_operands) {
      check_weights(x, to, {});
      check_weights(x, to, searching);
    }
  }
}

TEST(QuantizeWeights, Nvfp4WithoutAGlobalScale) {
  Random random(4);
  const Tensor x = random_tensor(random, Format::float32, {9, 40});
  Tensor want(Format::nvfp4, x.shape());
  Tensor got(Format::nvfp4, x.shape());
  std::array views = {want.view(), got.view()};
  for (MutableView& view : views) view.extras = nullptr;
  reference::quantize(x, views[0], searching);
  quantize(x, views[1], searching);
  EXPECT_TRUE(same(want, got));
}

TEST(ScaleSearch, NoScaleByteIsBetter) {
  Random random(5);
  const Tensor x = random_tensor(random, Format::float32, {40, 64}, Texture::student);
  for (const Format format : {Format::mxfp4, Format::mxfp8_e4m3, Format::nvfp4}) {
    const Tensor q = quantize(x, format, 0, searching);
    const std::int64_t span = scale_span(format);
    for (std::int64_t row = 0; row < x.shape().rows; ++row) {
      const double chosen = squared_error(x, q, row, span, span);
      for (int byte = 1; byte < 127; ++byte) {
        const double scale = format == Format::nvfp4 ? reference::decode(Format::fp8_e4m3, byte) *
                                                           reference::global_scale(q, row)
                                                     : reference::decode_scale(byte + 63);
        const double other = error_with(x.view().rows(row, 1).columns(span, span), format, scale);
        ASSERT_LE(chosen, other * 1.0001) << to_string(format) << ", row " << row;
      }
    }
  }
}

TEST(ScaleSearch, IntegersNeverLoseAndComeCloseToAFineSweep) {
  Random random(6);
  for (const Operand& to : {Operand{Format::int4, 32}, {Format::int4, 128}, {Format::uint4, 32}}) {
    const Tensor x = random_tensor(random, Format::float32, {24, to.group}, Texture::normal);
    const Tensor plain = quantize(x, to.format, to.group);
    const Tensor searched = quantize(x, to.format, to.group, searching);
    double found = 0;
    double swept = 0;
    for (std::int64_t row = 0; row < x.shape().rows; ++row) {
      const double error = squared_error(x, searched, row, 0, to.group);
      EXPECT_LE(error, squared_error(x, plain, row, 0, to.group) * 1.0001);
      double least = HUGE_VAL;
      for (int step = 100; step < 300; ++step) {
        const double scale = reference::scale_at(plain, row, 0) * step / 200;
        const View values = x.view().rows(row, 1);
        if (to.format == Format::int4)
          least = std::min(least, error_with(values, to.format, -scale));
        for (int zero = -8; zero < 8; ++zero) {
          if (zero != 0 && to.format == Format::int4) continue;
          least = std::min(least, error_with(values, Format::int4, scale, zero));
        }
      }
      found += error;
      swept += least;
    }
    EXPECT_LT(found, swept * 1.02) << to_string(to.format) << '/' << to.group;
  }
}

TEST(ScaleSearch, IsRefusedForActivations) {
  const Tensor x(Format::float32, {1, 32});
  const PackedWeights w = pack(Tensor(Format::mxfp4, {32, 32}));
  const Array y(Format::mxfp4, {1, 32});
  const auto refuses = [](const std::function<void()>& call) {
    try {
      call();
    } catch (const Error& error) {
      return std::string(error.what()).find("scale_rule cannot be search") != std::string::npos;
    }
    return false;
  };
  EXPECT_TRUE(refuses([&] { matmul(x, w, y, {.scale_rule = ScaleRule::search}); }));
  EXPECT_TRUE(refuses([&] {
    Experts(w, w, {.activation = ActivationKind::relu, .scale_rule = ScaleRule::search});
  }));
  EXPECT_TRUE(y.untouched());
}

}  // namespace
}  // namespace tilefold::test
