#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

void check_quantize(const View& x, const Operand& to, const QuantizeOptions& options = {},
                    Layout layout = Layout::contiguous, int threads = 0) {
  SCOPED_TRACE(::testing::Message()
               << to_string(x.format) << ' ' << to_string(x.shape) << " -> " << to_string(to.format)
               << '/' << to.group << ", " << to_string(options.scale_rule) << ", layout "
               << static_cast<int>(layout));
  const Tensor want = reference::quantize(x, to.format, to.group, options);
  on_every_isa([&](const Context& context) {
    const Array out(to.format, x.shape, to.group, layout);
    quantize(x, out, options, {.threads = threads, .isa = context.isa});
    EXPECT_TRUE(same(want, out));
    EXPECT_TRUE(out.gaps_untouched());
  });
}

void check_dequantize(const View& q, Format to = Format::float32,
                      Layout layout = Layout::contiguous) {
  SCOPED_TRACE(::testing::Message() << to_string(q.format) << '/' << q.group << ' '
                                    << to_string(q.shape) << " -> " << to_string(to));
  const Tensor want = reference::quantize(reference::dequantize(q), to);
  on_every_isa([&](const Context& context) {
    const Array out(to, q.shape, 0, layout);
    dequantize(q, out, context);
    EXPECT_TRUE(same(want, out));
    EXPECT_TRUE(out.gaps_untouched());
  });
}

// Each midpoint between two codes and the floats on both sides of it, with both signs.
std::vector<float> near_ties(Format format, double largest) {
  std::vector<float> values;
  for (std::uint32_t code = 0; reference::decode(format, code) < largest; ++code) {
    const double low = reference::decode(format, code);
    const auto tie = static_cast<float>((low + reference::decode(format, code + 1)) / 2);
    values.insert(values.end(), {tie, -tie, std::nextafter(tie, 0.0F),
                                 -std::nextafter(tie, HUGE_VALF), static_cast<float>(-low)});
  }
  return values;
}

TEST(Quantize, EveryInputToEveryOutput) {
  Random random(1);
  for (const Format from : float_formats) {
    for (const std::int64_t k : {1, 15, 33, 64, 301}) {
      const Array x(random_tensor(random, from, {40, k}, Texture::hostile));
      for (const Operand& to : all_operands()) check_quantize(x, to, {random.pick(scale_rules)});
    }
  }
}

TEST(Quantize, OddGroupSizes) {
  Random random(2);
  const Array x(random_tensor(random, Format::float32, {9, 211}, Texture::hostile));
  for (const std::int64_t group : {1, 2, 3, 7, 31, 32, 33, 100, 210, 211, 212, 100000}) {
    check_quantize(x, {Format::int8, group});
    check_dequantize(reference::quantize(x, Format::int8, group));
  }
}

TEST(Quantize, GroupsOfWholeBlocks) {
  Random random(7);
  for (const Format from : float_formats) {
    const Array x(random_tensor(random, from, {9, 19 * mx_block}, Texture::hostile));
    for (const std::int64_t group : {0, 32, 64, 96}) check_quantize(x, {Format::int8, group});
  }
}

TEST(Quantize, EveryLayoutAndRank) {
  Random random(3);
  for (const Shape& shape : {Shape{67}, Shape{5, 67}, Shape{3, 4, 67}}) {
    for (const Layout layout : all_layouts) {
      for (const Operand& to : all_operands()) {
        const Array x(random_tensor(random, random.pick(float_formats), shape), layout);
        check_quantize(x, to, {}, random.pick(all_layouts));
        if (!is_quantized(to.format)) continue;
        const Array q(reference::quantize(x, to.format, to.group), layout);
        check_dequantize(q, random.pick(float_formats), random.pick(all_layouts));
      }
    }
  }
}

TEST(Quantize, EmptyShapes) {
  for (const Shape& shape : {Shape{0, 40}, Shape{3, 0}, Shape{0, 0}, Shape{0, 3, 40}}) {
    for (const Operand& to : all_operands()) check_quantize(Array(Format::float32, shape), to);
  }
}

TEST(Quantize, LongRowsAndManyThreads) {
  Random random(4);
  for (const Shape& shape : {Shape{1, 70001}, Shape{131, 1100}}) {
    const Array x(random_tensor(random, Format::bfloat16, shape));
    for (const Operand& to : {Operand{Format::int8}, {Format::int8, 100}, {Format::mxfp4}}) {
      check_quantize(x, to, {}, Layout::contiguous, random.pick({3, 64}));
    }
  }
}

TEST(Quantize, SmoothingScalesMultiplyFirst) {
  Random random(5);
  const Array x(random_tensor(random, Format::bfloat16, {7, 131}));
  for (const Format format : float_formats) {
    const Array smooth(random_tensor(random, format, {131}), random.pick(all_layouts));
    for (const Operand& to : all_operands())
      check_quantize(x, to, {.smooth_scales = smooth.view()});
  }
}

TEST(Quantize, Int8DividesAndRoundsHalfToEven) {
  Random random(6);
  const std::vector<float> ties = near_ties(Format::int8, 127);
  const std::int64_t columns = std::ssize(ties) + 1;
  std::vector<float> x;
  for (int row = 0; row < 60; ++row) {
    // A product with the reciprocal would round some of these the other way.
    const float scale = row == 0 ? 1 : std::ldexp(random.normal(), random.between(-145, 118));
    for (const float tie : ties) x.push_back(tie * scale);
    x.push_back(127 * scale);
  }
  check_quantize(View(x.data(), {60, columns}), {Format::int8});
}

TEST(Quantize, MxElementsRoundHalfToEvenAtEveryScale) {
  for (const Format format : mx_formats) {
    const auto top = static_cast<float>(reference::largest(format));
    std::vector<float> x;
    std::vector<int> exponents = {0, 9, 127 - std::ilogb(top)};
    // Among these, the subnormals of float32 stop mattering, at another place for each format.
    for (int exponent = -135; exponent < -105; ++exponent) exponents.push_back(exponent);
    for (const int exponent : exponents) {
      for (const float tie : near_ties(format, top)) {
        if (x.size() % mx_block == 0) x.push_back(std::ldexp(top * 1.1F, exponent));
        x.push_back(std::ldexp(tie, exponent));
      }
      x.resize((x.size() / mx_block + 1) * mx_block);
    }
    const View row(x.data(), {1, std::ssize(x)});
    check_quantize(row, {format});
    check_quantize(reference::quantize(row, Format::bfloat16), {format});
  }
}

TEST(Quantize, ScaleRulesAtEveryExponentAndThreshold) {
  std::vector<float> tops = {0.0F, -0.0F, HUGE_VALF, -HUGE_VALF, NAN};
  for (int exponent = -149; exponent <= 127; ++exponent) {
    for (const float m : {1.0F, 1.5F, 1.75F, 1.875F, 1.9375F}) {
      const float top = std::ldexp(m, exponent);
      tops.insert(tops.end(), {std::nextafter(top, 0.0F), -top, std::nextafter(top, HUGE_VALF)});
    }
  }
  tops.push_back(std::numeric_limits<float>::max());
  for (const Format format : mx_formats) {
    for (const ScaleRule rule : scale_rules) {
      check_quantize(View(tops.data(), {std::ssize(tops), 1}), {format}, {rule});
    }
  }
  check_quantize(View(tops.data(), {std::ssize(tops), 1}), {Format::int8});
}

TEST(Quantize, CastsRoundToNearestEven) {
  for (const Format format : {Format::bfloat16, Format::float16}) {
    std::vector<float> x = near_ties(format, reference::largest(format));
    x.insert(x.end(), {65519.996F, 65520.0F, std::numeric_limits<float>::max(), -HUGE_VALF, NAN,
                       std::bit_cast<float>(0x7F800001), std::bit_cast<float>(0xFFFFFFFF)});
    check_quantize(View(x.data(), {1, std::ssize(x)}), {format});
  }
}

TEST(Quantize, ReadsEvery16BitCode) {
  for (const Format format : {Format::bfloat16, Format::float16}) {
    Tensor x(format, {256, 256});
    for (int code = 0; code < 1 << 16; ++code) reference::set_code(x, code / 256, code % 256, code);
    check_quantize(x, {Format::float32});
    check_quantize(x, {Format::mxfp8_e4m3});
  }
}

TEST(Dequantize, EveryCodeWithEveryScaleByte) {
  for (const Format format : mx_formats) {
    const int codes = format == Format::mxfp4 ? 16 : 256;
    Tensor q(format, {256, codes});
    for (int byte = 0; byte < 256; ++byte) {
      for (int code = 0; code < codes; ++code) {
        reference::set_code(q, byte, code, code);
        reference::set_scale_code(q, byte, code / mx_block, byte);
      }
    }
    check_dequantize(q);
  }
}

TEST(Quantize, ReturnsNewStorage) {
  Random random(7);
  const Tensor x = random_tensor(random, Format::float32, {2, 3, 50});
  const Tensor q = quantize(x, Format::int8, 20);
  EXPECT_EQ(q.shape(), x.shape());
  EXPECT_TRUE(same(reference::quantize(x, Format::int8, 20), q));
  EXPECT_TRUE(same(reference::dequantize(q), dequantize(q)));
}

}  // namespace
}  // namespace tilefold::test
