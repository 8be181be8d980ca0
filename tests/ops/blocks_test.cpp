// The formats that only weights have, and int8 in groups, which shares a kernel with most of them.
#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

/// The least K from `k` on that is whole blocks.
std::int64_t whole(Format format, std::int64_t k) {
  const std::int64_t block = is_blocks(format) ? traits(format).block_values : 1;
  return (k + block - 1) / block * block;
}

std::vector<Operand> scaled_operands() {
  std::vector<Operand> operands = {{Format::int8, 16}, {Format::int8, 32}, {Format::int8, 128}};
  for (const Operand& operand : weights_only_operands()) operands.push_back(operand);
  return operands;
}

void check_each(Case spec, const Operand& a = {}, InputFormat input = InputFormat::precise) {
  const std::int64_t k = spec.k;
  for (const Operand& w : scaled_operands()) {
    spec.pairing = {a, w, input};
    spec.k = whole(w.format, k);
    check(spec);
  }
}

TEST(Blocks, TheTableAgreesWithTheReference) {
  for (const Format format : formats()) {
    EXPECT_EQ(parse_format(to_string(format)), format);
    EXPECT_EQ(is_mx(format), reference::has_mx_scales(format));
    EXPECT_EQ(is_quantized(format), reference::has_scales(format));
    EXPECT_EQ(element_size(format), reference::element_bytes(format));
    ASSERT_EQ(is_blocks(format), reference::family_of(format) == reference::Family::ggml);
    if (!is_blocks(format)) continue;
    EXPECT_EQ(traits(format).block_values, reference::ggml_type(format).block_values);
    EXPECT_EQ(traits(format).block_elements, reference::ggml_type(format).block_bytes);
  }
}

TEST(Blocks, DequantizeGivesEveryValue) {
  Random random(1);
  for (const Operand& w : weights_only_operands()) {
    const Format format = w.format;
    const Array q(
        random_tensor(random, format, {2, 70, whole(format, 499)}, Texture::hostile, w.group),
        is_blocks(format) ? Layout::unaligned : Layout::spread);
    on_every_isa([&](const Context& context) {
      EXPECT_TRUE(same(reference::dequantize(q), dequantize(q, context))) << to_string(format);
    });
  }
}

TEST(Blocks, EveryTileHeight) {
  for (std::int64_t m = 1; m <= 13; ++m) check_each({.m = m, .n = 33, .k = 257});
}

TEST(Blocks, SeveralBlocksInEveryDimension) { check_each({.m = 290, .n = 35, .k = 300}); }

TEST(Blocks, ALongRow) { check_each({.m = 2, .n = 67, .k = 4200}); }

TEST(Blocks, ZeroSubnormalNegativeHugeInfAndNanFactors) {
  for (const std::int64_t m : {3, 19}) {
    check_each({.m = m, .n = 130, .k = 400, .texture = Texture::hostile});
  }
}

TEST(Blocks, EveryKindOfActivations) {
  const Case spec = {.m = 7, .n = 35, .k = 290, .texture = Texture::hostile};
  for (const Operand& a : all_operands()) check_each(spec, a);
  for (const InputFormat input : input_formats) check_each(spec, {}, input);
}

// The sums of narrow codes have 16 bits on AVX2, and these reach both ends of them.
TEST(Blocks, TheLargestSums) {
  for (const Format format : block_formats()) {
    for (const int fill : {0x00, 0xff, 0x80, 0x7f}) {
      const Tensor w = constant_blocks(format, {32, 256}, fill);
      for (const std::int64_t m : {1, 13}) {
        for (const double code : {-128, 127}) {
          Trial(constant_tensor(Format::int8, {m, 256}, code), w, {.seed = std::uint64_t(fill)})
              .check();
        }
      }
    }
  }
}

TEST(Blocks, OneBlockOfActivationsDwarfsTheOthers) {
  Random random(2);
  Tensor a(Format::float32, {9, 256});
  for (std::int64_t row = 0; row < 9; ++row) {
    for (std::int64_t k = row; k < 256; k += 32) {
      reference::set_element(a, row, k, k == row ? 1 : random.normal() / 4096);
    }
  }
  for (const Operand& operand : scaled_operands()) {
    const Tensor w =
        random_tensor(random, operand.format, {33, 256}, Texture::mixed, operand.group);
    for (const std::int64_t m : {2, 9}) Trial(a.view().rows(0, m), w).check();
  }
}

TEST(Blocks, SlicesOfKStartAndEndAnywhere) {
  for (const Operand& a : {Operand{}, {Format::int8, 64}, {Format::mxfp4}}) {
    for (const std::int64_t m : {2, 8}) {
      check_each({.m = m,
                  .n = 33,
                  .k = 700,
                  .texture = Texture::hostile,
                  .split = Split::along_k,
                  .list = {5, 0, 11, 17, 223, 1, 300, 129}},
                 a);
    }
  }
}

TEST(Blocks, GroupsAndAFusedEpilogue) {
  for (const Gated gated : gated_layouts) {
    check_each({.m = 20,
                .n = 70,
                .split = Split::along_m,
                .list = {1, 0, 13, 5},
                .gated = gated,
                .bias = Format::bfloat16,
                .activation = ActivationKind::swiglu,
                .out = {Format::int8}});
  }
}

TEST(Blocks, RowsMayLieAnywhere) {
  for (const Layout layout : {Layout::padded, Layout::upside_down, Layout::unaligned}) {
    check_each({.n = 37, .layout = layout});
  }
}

TEST(Blocks, ZeroSizes) {
  check_each({.m = 0});
  check_each({.n = 0});
  for (const std::int64_t m : {1, 9}) check_each({.m = m, .k = 0, .bias = Format::float32});
}

TEST(Blocks, ARowHasTheSameBitsInAnyBatchAndOnAnyThreads) {
  for (const Operand& w : scaled_operands()) {
    const Trial trial({.pairing = {{}, w}, .m = 40, .n = 200, .k = 512});
    const Array all = trial.run({.threads = 1});
    EXPECT_TRUE(same(all, trial.run({.threads = 3}))) << trial.describe();
    for (const std::int64_t m : {1, 4, 5, 13}) {
      const Array some(Format::float32, {m, 200});
      matmul(trial.a.view().rows(7, m), trial.packed, some);
      EXPECT_TRUE(same(all.view().rows(7, m), some)) << trial.describe();
    }
  }
}

// A checkpoint has 16 bits for a scale of int4, and 4 for a zero point.
TEST(Blocks, PackedInt4KeepsItsScalesNarrowUnlessThatChangesOne) {
  for (const Format format : {Format::int4, Format::uint4}) {
    for (const float scale : {0x1.02p-90F, 0x1.004p-9F, 0x1.0001p-9F}) {
      Tensor w = constant_tensor(format, {64, 1024}, 3, 32);
      reference::set_scale_code(w, 63, 31, reference::encode(Format::float32, scale));
      Random random(3);
      const Trial trial(random_tensor(random, Format::float32, {2, 1024}), w);
      trial.check();
      const double checkpoint = 64 * 32 * (format == Format::int4 ? 18 : 18.5);
      EXPECT_EQ(double(trial.packed.size_bytes()) < 1.05 * checkpoint, scale != 0x1.0001p-9F);
    }
  }
}

TEST(Blocks, Nvfp4WithoutGlobalScalesHasOnes) {
  Random random(4);
  Tensor w = random_tensor(random, Format::nvfp4, {40, 77});
  View bare = w;
  bare.extras = nullptr;
  const Array ones(bare);
  EXPECT_TRUE(same(reference::dequantize(ones), dequantize(bare)));
  Trial trial(random_tensor(random, Format::float32, {3, 77}), ones);
  trial.packed = pack(bare);
  trial.check();
}

TEST(Blocks, WhatIsNotWeightsIsRefused) {
  const auto message = [](const std::function<void()>& call) -> std::string {
    try {
      call();
    } catch (const Error& error) {
      return error.what();
    }
    return "no error";
  };
  const Tensor q(Format::q4_k, {4, 256});
  View strided = q;
  strided.strides.column = 2;
  Tensor out(Format::float32, {4, 4});
  EXPECT_EQ(message([&] { pack(q.view().columns(0, 96)); }),
            "pack: weights: a row of 96 values is not whole blocks of q4_k, which hold 256");
  EXPECT_EQ(message([&] { pack(strided); }),
            "pack: weights: blocks of q4_k need a column stride of 1, not 2");
  EXPECT_EQ(message([&] { matmul(q, pack(q), out); }),
            "matmul: a cannot be q4_k, which only pack, borrow and dequantize read");
  EXPECT_EQ(message([&] {
              quantize(Tensor(Format::float32, {4, 256}), Format::q8_0);
            }),
            "quantize: out cannot be q8_0, which only pack, borrow and dequantize read");
  const Tensor zeros(Format::uint4, {4, 256}, 128);
  View pointless = zeros;
  pointless.extras = nullptr;
  EXPECT_EQ(message([&] { pack(pointless); }),
            "pack: weights is uint4, but its zero points are null");
  EXPECT_EQ(message([&] { matmul(zeros, pack(q), out); }),
            "matmul: a cannot be uint4, which is only for weights");
  EXPECT_EQ(message([&] {
              Tensor(Format::int4, {4, 256}, 16);
            }),
            "Tensor: the tensor has the group size 16, but int4 needs a multiple of 32");
}

}  // namespace
}  // namespace tilefold::test
