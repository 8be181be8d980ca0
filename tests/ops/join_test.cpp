// A gate and an up that were packed apart.
#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

TEST(Join, EqualsOnePackOfBothHalves) {
  Random random(1);
  std::vector<Operand> operands = all_operands();
  operands.push_back({Format::q4_k});
  for (const Operand& w : operands) {
    for (const std::int64_t half : {1, 16, 45, 64}) {
      Trial trial({.pairing = {{}, w, random.pick({InputFormat::precise, InputFormat::mxfp4})},
                   .m = 40,
                   .n = 2 * half,
                   .k = 256,
                   .split = Split::along_m,
                   .list = {1, 30, 9},
                   .gated = Gated::halves,
                   .bias = Format::float32,
                   .activation = random.pick(activation_kinds),
                   .residual = Format::bfloat16,
                   .out = random.pick(all_operands())});
      const Array want = trial.run();
      trial.packed =
          join(pack(trial.w.view().rows(0, half)), pack(trial.w.view().rows(half, half)));
      EXPECT_EQ(trial.packed.shape(), trial.w.view().shape);
      EXPECT_EQ(trial.packed.gated(), Gated::halves);
      for (const bool early : {true, false}) {
        EXPECT_TRUE(same(want, trial.run({.threads = 3, .tuning = {.early_write_out = early}})))
            << trial.describe();
      }
    }
  }
}

TEST(Join, EachHalfMayHaveItsOwnFormat) {
  Random random(2);
  std::vector<Operand> operands = all_operands();
  for (const Operand& operand : weights_only_operands()) operands.push_back(operand);
  for (const Operand& first : operands) {
    const Operand second = random.pick(operands);
    const InputFormat input = random.pick({InputFormat::precise, random.pick(input_formats)});
    const Shape shape = {45, 512};
    const PackedWeights gate =
        pack(random_tensor(random, first.format, shape, Texture::mixed, first.group));
    const PackedWeights up =
        pack(random_tensor(random, second.format, shape, Texture::mixed, second.group));
    for (const std::int64_t m : {1, 300}) {
      const Tensor x = random_tensor(random, Format::float32, {m, 512}, Texture::mixed);
      Tensor want(Format::float32, {m, 45});
      Tensor ups(Format::float32, {m, 45});
      matmul(x, gate, want, {.input_format = input, .activation = ActivationKind::silu});
      matmul(x, up, ups, {.input_format = input});
      for (std::int64_t i = 0; i < m * 45; ++i) {
        static_cast<float*>(want.view().data)[i] *= static_cast<const float*>(ups.view().data)[i];
      }
      const Array out(Format::float32, {m, 45});
      matmul(x, join(gate, up), out, {.input_format = input, .activation = ActivationKind::swiglu},
             {.threads = 2});
      EXPECT_TRUE(same(want, out)) << to_string(first.format) << " and " << to_string(second.format)
                                   << " with " << to_string(input);
    }
  }
}

TEST(Join, ServesAnExpertLayer) {
  Layer layer({.gate_up = {Format::q4_k},
               .down = Operand{Format::q6_k},
               .tokens = 23,
               .hidden = 256,
               .intermediate = 256,
               .biases = true});
  const Array want = layer.run();
  const View both = layer.gate_up;
  layer.experts = Experts(join(pack(both.rows(0, 256)), pack(both.rows(256, 256))),
                          pack(layer.down), layer.options());
  EXPECT_TRUE(same(want, layer.run()));
  layer.check();
}

TEST(Join, RefusesHalvesThatDoNotMatch) {
  const auto packed = [](Format format, std::int64_t n, Gated gated = Gated::none) {
    return pack(Tensor(format, {n, 32}), {gated});
  };
  const PackedWeights gate = packed(Format::q4_0, 4);
  EXPECT_THROW(join(gate, packed(Format::q4_0, 6)), Error);
  EXPECT_THROW(join(gate, packed(Format::q4_0, 4, Gated::halves)), Error);
  const PackedWeights joined = join(gate, packed(Format::q8_0, 4));
  EXPECT_THROW(join(joined, joined), Error);
  ASSERT_EQ(joined.parts().size(), 2U);
  EXPECT_EQ(joined.parts()[1].format(), Format::int8);
  EXPECT_EQ(joined.size_bytes(), gate.size_bytes() + joined.parts()[1].size_bytes());
}

}  // namespace
}  // namespace tilefold::test
