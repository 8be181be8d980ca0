// Values at the edges of each format, and data that steers the kernels down each of their routes.
#include <numeric>

#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

double first_result(const View& a, const View& w, const Case& spec = {}) {
  return reference::value_at(Trial(a, w, spec).check(), 0, 0);
}

Tensor with_scale_bytes(Tensor q, const std::vector<int>& bytes) {
  for (std::int64_t row = 0; row < q.shape().rows; ++row) {
    for (std::size_t i = 0; i < bytes.size(); ++i) reference::set_scale_code(q, row, i, bytes[i]);
  }
  return q;
}

// One row for each code, which stands in column `code % columns` among zeros.
Tensor every_code(Format format, std::int64_t columns) {
  const int codes = format == Format::mxfp4 ? 16 : 256;
  Tensor q = constant_tensor(format, {codes, columns}, 0);
  for (int code = 0; code < codes; ++code) reference::set_code(q, code, code % columns, code);
  return q;
}

TEST(Extremes, Int8SumsNeverSaturate) {
  for (const std::int64_t m : {1, 32}) {
    for (const std::int64_t k : {2, 4, 64, 515}) {
      for (const int a : {-128, 127}) {
        for (const int w : {-128, 127}) {
          EXPECT_EQ(
              first_result(constant_tensor(Format::int8, {m, k}, a),
                           constant_tensor(Format::int8, {33, k}, w), {.out = {Format::int32}}),
              a * w * k);
        }
      }
    }
  }
}

TEST(Extremes, Int8AtTheLargestK) {
  for (const int a : {-128, 127}) {
    for (const int w : {-128, 127}) {
      const Tensor x = constant_tensor(Format::int8, {2, max_k}, a);
      const Tensor weights = constant_tensor(Format::int8, {2, max_k}, w);
      EXPECT_EQ(first_result(x, weights, {.out = {Format::int32}}), a * w * max_k);
    }
  }
}

TEST(Extremes, FoldedMxfp4AtTheLargestK) {
  // All blocks but the first are `span` steps up, where folded elements are at their largest.
  for (const int span : {0, 3, 12}) {
    std::vector<int> bytes(scales_per_row(Format::mxfp4, max_k), 127 + span);
    bytes[0] = 127;
    const Tensor fp4 = with_scale_bytes(constant_tensor(Format::mxfp4, {1, max_k}, -6), bytes);
    const Tensor int8 = constant_tensor(Format::int8, {1, max_k}, -128);
    Trial(fp4, fp4).check();
    Trial(int8, fp4).check();
    Trial(fp4, int8).check();
  }
}

TEST(Extremes, PreciseSumsDoNotOverflowAtTheLargestK) {
  const Tensor int8 = constant_tensor(Format::int8, {1, max_k}, -128);
  const Tensor fp4 = with_scale_bytes(constant_tensor(Format::mxfp4, {1, max_k}, 6), {124});
  // Row r has ones in every 4^r-th block, so its integers are as wide as their mass allows.
  Tensor x(Format::float32, {6, max_k});
  for (std::int64_t row = 0; row < 6; ++row) {
    for (std::int64_t k = 0; k < max_k; ++k) {
      if (k / mx_block % (1 << 2 * row) == 0) reference::set_element(x, row, k, 1);
    }
  }
  Trial(x, int8).check();
  Trial(x, fp4).check();
}

// The weights of the massive channels are zero, so the result is what the other channels carry.
TEST(Extremes, PreciseKeepsTheOtherChannelsBesideMassiveOnes) {
  constexpr std::int64_t k = 4096;
  constexpr std::int64_t n = 64;
  Random random(5);
  Tensor floats = random_tensor(random, Format::float32, {n, k}, Texture::normal);
  for (std::int64_t i = 0; i < 4 * n; ++i)
    reference::set_element(floats, i / 4, 7 + i % 4 * 1000, 0);
  const Operand operands[] = {
      {Format::int8}, {Format::int8, 32}, {Format::int8, 48}, {Format::mxfp4}, {Format::int4, 128}};
  for (const Operand& operand : operands) {
    const Tensor w = quantize(floats, operand.format, operand.group);
    const PackedWeights exact = pack(dequantize(w));
    for (const std::int64_t count : {1, 4}) {
      for (const double size : {1e2, 1e3, 3e3, 1e4, 1e5, 1e9}) {
        const Tensor x = rows_with_massive_values(random, {1, k}, count, size);
        const auto product = [](const View& a, const PackedWeights& weights) {
          Tensor y(Format::float32, {1, n});
          matmul(a, weights, y);
          return reference::elements_of_row(y, 0);
        };
        const auto error = [want = product(x, exact)](const std::vector<double>& got) {
          return std::inner_product(got.begin(), got.end(), want.begin(), 0.0, std::plus(),
                                    [](double a, double b) { return (a - b) * (a - b); });
        };
        const double in_blocks = error(product(quantize(x, Format::int8, 32), exact));
        EXPECT_LT(std::sqrt(error(product(x, pack(w))) / in_blocks), 2)
            << to_string(operand.format) << '/' << operand.group << ": " << count << " of " << size;
      }
    }
  }
}

TEST(Extremes, MassiveAndOrdinaryRowsShareATile) {
  Random random(6);
  for (const Format format : {Format::int8, Format::mxfp4}) {
    const Tensor w = random_tensor(random, format, {33, 1101}, Texture::mixed);
    for (const std::int64_t m : {1, 15}) {
      const Tensor x = rows_with_massive_values(random, {m, 1101}, 2, 1e5);
      Trial(x, w, {.bias = Format::float32}).check();
      Trial(x, w, {.split = Split::along_k, .list = {5, 70, 1020}}).check();
    }
  }
}

TEST(Extremes, EveryCodeTimesEveryCode) {
  const std::array formats = {Format::int8, Format::mxfp4, Format::mxfp8_e4m3, Format::mxfp8_e5m2};
  for (const Format a : formats) {
    for (const Format w : formats) Trial(every_code(a, 1), every_code(w, 1)).check();
    const Tensor ones = constant_tensor(Format::mxfp4, {2, 67}, 1);
    Trial(every_code(a, 67), ones).check();
    Trial(ones, every_code(a, 67)).check();
  }
}

TEST(Extremes, Every16BitWeight) {
  for (const Format format : {Format::bfloat16, Format::float16}) {
    Tensor w(format, {1 << 16, 1});
    for (int code = 0; code < 1 << 16; ++code) reference::set_code(w, code, 0, code);
    Trial(constant_tensor(Format::float32, {1, 1}, 1), w).check();
  }
}

TEST(Extremes, ScaleBytesAtTheEdges) {
  for (const Format format : mx_formats) {
    const auto one = [&](int byte) {
      return with_scale_bytes(constant_tensor(format, {1, 1}, 1), {byte});
    };
    SCOPED_TRACE(to_string(format));
    EXPECT_EQ(first_result(one(137), one(0)), 0x1p-117);
    EXPECT_EQ(first_result(one(0), one(137)), 0x1p-117);
    EXPECT_EQ(first_result(one(127), one(134)), 128);
    EXPECT_EQ(first_result(one(127), one(254)), 0x1p127);
    EXPECT_EQ(first_result(one(0), one(254)), 1);
    EXPECT_EQ(first_result(one(254), one(0)), 1);
    EXPECT_EQ(first_result(one(254), one(254)), HUGE_VAL);
    EXPECT_TRUE(std::isnan(first_result(one(127), one(255))));
    EXPECT_TRUE(std::isnan(first_result(one(255), constant_tensor(format, {1, 1}, 0))));
    const Tensor nan_zeros = with_scale_bytes(constant_tensor(format, {1, 1}, 0), {255});
    EXPECT_TRUE(std::isnan(first_result(one(127), nan_zeros)));
    EXPECT_TRUE(std::isnan(first_result(nan_zeros, one(127))));
  }
}

TEST(Extremes, AnInfiniteScaleInAShortLastBlock) {
  const std::vector<std::int8_t> codes(48, 1);
  const std::vector<float> scales = {1, 1, HUGE_VALF};
  const PackedWeights w = pack(View(Format::int8, {1, 48}, codes.data(), scales.data(), 16));
  for (const Isa isa : supported_isas()) {
    for (const std::int64_t m : {1, 2, 4, 5, 16}) {
      const std::vector<float> x(m * 48, 1.0F);
      std::vector<float> y(m);
      matmul(View(x.data(), {m, 48}), w, MutableView(y.data(), {m, 1}), {}, {.isa = isa});
      EXPECT_EQ(y, std::vector<float>(m, HUGE_VALF)) << to_string(isa) << ", " << m << " rows";
    }
  }
}

TEST(Extremes, EveryPairOfScaleBytes) {
  for (const Format format : mx_formats) {
    Random random(1);
    Tensor q = random_tensor(random, format, {256, 8}, Texture::close_scales);
    for (int byte = 0; byte < 256; ++byte) reference::set_scale_code(q, byte, 0, byte);
    Trial(q, q).check();
    for (const InputFormat input : {InputFormat::precise, InputFormat::bfloat16}) {
      Trial(random_tensor(random, Format::float32, {3, 8}), q, {.pairing = {.input = input}})
          .check();
    }
  }
}

TEST(Extremes, Mxfp4BlocksAddInFloat64InKOrder) {
  const auto sum_of_big_small_and_minus_big = [](int span) {
    Tensor w =
        with_scale_bytes(constant_tensor(Format::mxfp4, {1, 96}, 1), {127 + span, 127, 127 + span});
    for (std::int64_t k = 64; k < 96; ++k) reference::set_element(w, 0, k, -1);
    return first_result(constant_tensor(Format::mxfp4, {1, 96}, 1), w);
  };
  EXPECT_EQ(sum_of_big_small_and_minus_big(40), 32);  // float32 would lose the small block
  EXPECT_EQ(sum_of_big_small_and_minus_big(60), 0);   // and here float64 does
}

TEST(Extremes, EachTextureAgainstEachOther) {
  Random random(2);
  for (const Pairing& pairing :
       {w4a4, precise_mxfp4, precise_int8, Pairing{{Format::int8}, {Format::mxfp4}},
        Pairing{{Format::mxfp4}, {Format::int8}}}) {
    for (int w_texture = 0; w_texture < static_cast<int>(Texture::mixed); ++w_texture) {
      const Tensor w =
          random_tensor(random, pairing.w.format, {40, 1100}, static_cast<Texture>(w_texture));
      for (int a_texture = 0; a_texture < static_cast<int>(Texture::mixed); ++a_texture) {
        SCOPED_TRACE(::testing::Message() << "textures " << a_texture << " x " << w_texture);
        const Shape shape{random.pick({1, 2, 5, 14}), 1100};
        Trial(random_tensor(random, pairing.a.format, shape, static_cast<Texture>(a_texture)), w)
            .check();
      }
    }
  }
}

TEST(Extremes, OneBlockAtEachDistanceFromTheRest) {
  Random random(3);
  for (int distance = -15; distance <= 15; ++distance) {
    SCOPED_TRACE(distance);
    const auto operand = [&](std::int64_t rows) {
      Tensor q = with_scale_bytes(
          random_tensor(random, Format::mxfp4, {rows, 1280}, Texture::close_scales),
          std::vector<int>(40, 120));
      // The odd blocks of both operands meet in block 7, where two corrections interact.
      for (const std::int64_t row : {std::int64_t{0}, rows - 1}) {
        reference::set_scale_code(q, row, 7, 120 + distance);
        reference::set_scale_code(q, row, random.between(0, 39), 120 + distance);
      }
      return q;
    };
    const Tensor w = operand(33);
    Trial(operand(13), w).check();
    Trial(random_tensor(random, Format::float32, {3, 1280}, Texture::outlier_columns), w).check();
  }
}

TEST(Extremes, AZeroRowGivesTheBias) {
  for (const Pairing& pairing : all_pairings()) {
    const Trial trial({.pairing = pairing, .m = 3, .n = 9, .k = 40, .bias = Format::float32});
    const Tensor zeros(Format::float32, {1, 40});
    reference::quantize(zeros, trial.a.view().rows(1, 1));
    EXPECT_TRUE(same(*trial.options.bias, trial.check().view().rows(1, 1))) << trial.describe();
  }
}

TEST(Extremes, ANanSpoilsItsOwnRowAlone) {
  for (const Operand& w : all_operands()) {
    for (const InputFormat input : input_formats) {
      const Trial trial({.pairing = {{}, w, input}, .m = 4, .n = 9, .k = 70});
      const Array clean = trial.run();
      reference::set_element(trial.a, 0, 69, NAN);
      const Array spoiled = trial.check();
      EXPECT_TRUE(same(constant_tensor(Format::float32, {1, 9}, NAN), spoiled.view().rows(0, 1)));
      EXPECT_TRUE(same(clean.view().rows(1, 3), spoiled.view().rows(1, 3))) << trial.describe();
    }
  }
}

TEST(Extremes, FloatOverflowGivesInf) {
  for (const Format format : {Format::bfloat16, Format::float32}) {
    const Trial trial(constant_tensor(format, {2, 40}, 1e19),
                      constant_tensor(format, {3, 40}, -1e19));
    on_every_isa([&](const Context& context) {
      EXPECT_TRUE(same(constant_tensor(Format::float32, {2, 3}, -HUGE_VAL), trial.run(context)));
    });
  }
}

}  // namespace
}  // namespace tilefold::test
