// The reference against values worked out from the documents, since every other test trusts it.
#include "reference/activations.hpp"
#include "reference/experts.hpp"
#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

using reference::decode;
using reference::encode;

TEST(Reference, DecodesKnownCodes) {
  const std::array e2m1 = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  for (std::uint32_t code = 0; code < 8; ++code) {
    EXPECT_EQ(decode(Format::mxfp4, code), e2m1[code]);
    EXPECT_EQ(decode(Format::mxfp4, code + 8), -e2m1[code]);
  }
  EXPECT_EQ(decode(Format::mxfp8_e4m3, 0x01), 0x1p-9);
  EXPECT_EQ(decode(Format::mxfp8_e4m3, 0x7E), 448);
  EXPECT_TRUE(std::isnan(decode(Format::mxfp8_e4m3, 0xFF)));
  EXPECT_EQ(decode(Format::mxfp8_e5m2, 0x01), 0x1p-16);
  EXPECT_EQ(decode(Format::mxfp8_e5m2, 0x7B), 57344);
  EXPECT_EQ(decode(Format::mxfp8_e5m2, 0xFC), -HUGE_VAL);
  EXPECT_EQ(decode(Format::float16, 0x7BFF), 65504);
  EXPECT_EQ(decode(Format::bfloat16, 0xBFC0), -1.5);
}

TEST(Reference, EncodesEachCodeAndBreaksTiesToEven) {
  for (const Format format :
       {Format::mxfp4, Format::mxfp8_e4m3, Format::mxfp8_e5m2, Format::bfloat16, Format::float16}) {
    for (std::uint32_t code = 0; decode(format, code) < reference::largest(format); ++code) {
      const double middle = (decode(format, code) + decode(format, code + 1)) / 2;
      ASSERT_EQ(encode(format, decode(format, code)), code);
      ASSERT_EQ(encode(format, middle), code + code % 2);
      ASSERT_EQ(encode(format, std::nextafter(middle, 0)), code);
    }
    EXPECT_EQ(reference::round_to(format, 1e39),
              is_mx(format) ? reference::largest(format) : HUGE_VAL);
  }
}

TEST(Reference, StepsUpAtEachRulesThreshold) {
  struct Threshold {
    Format format;
    ScaleRule rule;
    float first_higher;
    int byte_below;
  };
  const auto above = [](float x) { return std::nextafter(x, 2.0F); };
  for (const Threshold& t : {Threshold{Format::mxfp4, ScaleRule::floor, 2, 125},
                             {Format::mxfp4, ScaleRule::ceil, above(1), 125},
                             {Format::mxfp4, ScaleRule::rceil, above(1.5F), 125},
                             {Format::mxfp4, ScaleRule::even, 1.75F, 125},
                             {Format::mxfp8_e4m3, ScaleRule::rceil, above(1.75F), 119},
                             {Format::mxfp8_e4m3, ScaleRule::even, 1.9375F, 119},
                             {Format::mxfp8_e5m2, ScaleRule::rceil, above(1.75F), 112},
                             {Format::mxfp8_e5m2, ScaleRule::even, 1.875F, 112}}) {
    const float below = std::nextafter(t.first_higher, 0.0F);
    EXPECT_EQ(reference::scale_byte(t.format, t.rule, below), t.byte_below);
    EXPECT_EQ(reference::scale_byte(t.format, t.rule, t.first_higher), t.byte_below + 1);
  }
}

TEST(Reference, ComputesKnownActivations) {
  const auto value = [](ActivationKind kind, double x, double up = 0) {
    return reference::activate(kind, {x}, {up}).value;
  };
  EXPECT_NEAR(value(ActivationKind::silu, 1), 0.7310586, 1e-6);
  EXPECT_NEAR(value(ActivationKind::gelu, 1), 0.8413447, 1e-6);
  EXPECT_NEAR(value(ActivationKind::gelu_tanh, 1), 0.8411920, 1e-6);
  EXPECT_NEAR(value(ActivationKind::swiglu, 1, -2), -1.4621172, 1e-6);
  EXPECT_NEAR(value(ActivationKind::swiglu_clamped, 50, -50), -41.999719, 1e-4);
}

TEST(Reference, NoticesASmallErrorOnEveryPath) {
  for (const Pairing& pairing : main_pairings()) {
    const Trial trial({.pairing = pairing, .texture = Texture::normal});
    const reference::Expected expected = trial.expected();
    Tensor result = expected.values();
    EXPECT_TRUE(same(expected, result));
    float& last = static_cast<float*>(result.view().data)[expected.estimates.size() - 1];
    last = pairing.integer() ? std::nextafter(last, HUGE_VALF) : last + 0.002F;
    EXPECT_FALSE(same(expected, result)) << trial.describe();
  }
}

double squared_error(const std::vector<float>& x, const std::function<double(std::size_t)>& value) {
  double sum = 0;
  for (std::size_t k = 0; k < x.size(); ++k) sum += std::pow(value(k) - x[k], 2);
  return sum;
}

TEST(Reference, InfinityTimesNearlyZeroIsOpenButNanIsNot) {
  const float x = -8;  // gelu of this vanishes in some arithmetic, and not in other
  const float one = 1;
  const std::int32_t id = 0;
  const auto tolerance = [&](float down) {
    return reference::experts(View(&x, {1, 1}), View(&one, {1, 1, 1}), View(&down, {1, 1, 1}),
                              {{&id, 1}, {&one, 1}, 1}, {ActivationKind::gelu_tanh}, Gated::none)
        .at(0, 0)
        .tolerance;
  };
  EXPECT_EQ(tolerance(HUGE_VALF), HUGE_VAL);
  EXPECT_EQ(tolerance(NAN), 0);
  EXPECT_EQ((reference::Estimate{0, 1e-6} * reference::Estimate{HUGE_VAL}).tolerance, HUGE_VAL);
}

TEST(Reference, PreciseIsWithinAQuarterOfInt8WithAScalePer32) {
  Random random(1);
  for (const Texture texture : {Texture::normal, Texture::student, Texture::outlier_columns,
                                Texture::zero_blocks, Texture::rare_scales}) {
    const Tensor rows = random_tensor(random, Format::float32, {8, 2880}, texture);
    const Tensor grouped = reference::quantize(rows, Format::int8, 32);
    double precise_error = 0;
    double grouped_error = 0;
    for (std::int64_t row = 0; row < 8; ++row) {
      const std::vector<double> wide = reference::elements_of_row(rows, row);
      const std::vector<float> x(wide.begin(), wide.end());
      const reference::IntegerRow q = reference::quantize_precise(x).value();
      precise_error += squared_error(x, [&](auto k) { return q.integers[k] * double{q.scale}; });
      grouped_error +=
          squared_error(x, [&](auto k) { return reference::value_at(grouped, row, k); });
    }
    EXPECT_LT(std::sqrt(precise_error / grouped_error), 1.25) << static_cast<int>(texture);
  }
}

}  // namespace
}  // namespace tilefold::test
