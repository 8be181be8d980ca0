// Dense matmul over formats, sizes and layouts.
#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

void check_all_pairings(Case spec) {
  for (const Pairing& pairing : all_pairings()) {
    spec.pairing = pairing;
    spec.rule = scale_rules[++spec.seed % scale_rules.size()];
    check(spec);
  }
}

TEST(Matmul, EveryPairingWithOneRow) { check_all_pairings({.m = 1, .n = 70, .k = 333}); }

TEST(Matmul, EveryPairingWithSeveralTiles) { check_all_pairings({.m = 29, .n = 67, .k = 161}); }

TEST(Matmul, EveryPairingWithSeveralChunksOfK) { check_all_pairings({.m = 3, .n = 33, .k = 2113}); }

TEST(Matmul, EveryPairingWithHugeTinyAndNanValues) {
  check_all_pairings({.m = 35, .n = 66, .k = 97, .texture = Texture::hostile});
}

TEST(Matmul, EveryTileHeight) {
  for (const Pairing& pairing : main_pairings()) {
    for (std::int64_t m = 1; m <= 26; ++m) check({.pairing = pairing, .m = m, .n = 35, .k = 70});
  }
}

TEST(Matmul, SeveralRowBlocks) {
  for (const Pairing& pairing : main_pairings()) {
    check({.pairing = pairing, .m = 431, .n = 37, .k = 70});
  }
}

TEST(Matmul, SeveralBlocksInEveryDimension) {
  for (const Pairing& pairing : main_pairings()) {
    check({.pairing = pairing, .m = 27, .n = 130, .k = 4200});
  }
  check({.pairing = precise_mxfp4, .m = 215, .n = 290, .k = 2100});
}

TEST(Matmul, SizesOffTheTile) {
  for (const Pairing& pairing : main_pairings()) {
    for (const std::int64_t n : {1, 2, 15, 16, 17, 31, 32, 33, 64, 65, 97, 2880}) {
      check({.pairing = pairing, .m = 2, .n = n, .k = 33});
    }
    for (const std::int64_t k : {1, 2, 3, 4, 5, 31, 32, 63, 64, 65, 511, 512, 513, 2048, 2880}) {
      check({.pairing = pairing, .m = 7, .n = 3, .k = k});
    }
  }
}

TEST(Matmul, AGptOssMatrix) {
  check({.pairing = w4a4, .m = 1, .n = 2880, .k = 2880, .texture = Texture::close_scales});
}

TEST(Matmul, ZeroSizes) {
  for (const Pairing& pairing : main_pairings()) {
    for (const Operand& out : {Operand{Format::float32}, {Format::int8}, {Format::mxfp4}}) {
      for (int zeros = 1; zeros < 8; ++zeros) {
        check({.pairing = pairing,
               .m = (zeros & 1) != 0 ? 0 : 3,
               .n = (zeros & 2) != 0 ? 0 : 35,
               .k = (zeros & 4) != 0 ? 0 : 40,
               .bias = Format::float32,
               .out = out});
      }
    }
  }
}

TEST(Matmul, EmptyOperandsMayBeNull) {
  const PackedWeights w = pack(View(Format::mxfp4, {4, 0}, nullptr));
  const Array out(Format::float32, {3, 4});
  matmul(View(Format::float32, {3, 0}, nullptr), w, out);
  EXPECT_TRUE(same(Tensor(Format::float32, {3, 4}), out));
}

TEST(Matmul, OddGroupSizes) {
  const std::vector<std::array<std::int64_t, 2>> groups = {
      {0, 1},  {1, 0},   {0, 3},    {7, 0},   {7, 7},    {5, 15},  {21, 7},
      {0, 33}, {100, 0}, {50, 250}, {0, 700}, {1000, 0}, {2, 5000}};
  for (const auto& [a, w] : groups) {
    check({.pairing = {{Format::int8, a}, {Format::int8, w}}, .m = 14, .n = 35, .k = 777});
    if (a != 0) {
      check({.pairing = {{Format::int8, a}, {Format::bfloat16}}, .k = 777});
      continue;
    }
    for (const InputFormat input : {InputFormat::precise, InputFormat::bfloat16}) {
      check({.pairing = {{}, {Format::int8, w}, input}, .n = 35, .k = 777});
    }
  }
}

TEST(Matmul, GroupsAgainstMxBlocks) {
  for (const std::int64_t group : {1, 2, 4, 8, 32, 96, 4096}) {
    check({.pairing = {{Format::int8, group}, {Format::mxfp4}}, .k = 333});
    check({.pairing = {{Format::mxfp4}, {Format::int8, group}}, .k = 333});
  }
}

TEST(Matmul, EveryLayout) {
  Random random(1);
  for (const Pairing& pairing : main_pairings()) {
    for (const Layout layout : all_layouts) {
      check({.pairing = pairing,
             .m = 14,
             .n = 37,
             .k = 99,
             .bias = random.pick(float_formats),
             .residual = random.pick(float_formats),
             .out = random.pick(all_operands()),
             .layout = layout,
             .out_layout = random.pick(all_layouts)});
    }
  }
}

TEST(Matmul, ZeroStridesRepeatAnInput) {
  for (const Pairing& pairing : main_pairings()) {
    const Trial trial({.pairing = pairing, .bias = Format::float32, .residual = Format::float32});
    View a = trial.a;
    View w = trial.w;
    MatmulOptions options = trial.options;
    a.strides.row = w.scale_strides.row = w.strides.column = 0;
    options.bias->strides.column = options.residual->strides.row = 0;
    const Array out = trial.new_output();
    matmul(a, pack(w), out, options);
    EXPECT_TRUE(same(reference::matmul(a, w, options), out)) << trial.describe();
  }
}

TEST(Matmul, NeverReadsPastTheLastColumn) {
  // A narrower view leaves live values in the unused nibble and in the rest of the last block.
  for (const Pairing& pairing : main_pairings()) {
    const Trial trial({.pairing = pairing, .k = 64, .texture = Texture::close_scales});
    const View a = trial.a.view().columns(0, 37);
    const View w = trial.w.view().columns(0, 37);
    on_every_isa([&](const Context& context) {
      const Array out = trial.new_output();
      matmul(a, pack(w, {}, context), out, trial.options, context);
      EXPECT_TRUE(same(reference::matmul(a, w, trial.options), out)) << trial.describe();
    });
  }
}

TEST(Matmul, UnrelatedProblemsRunAsOneJob) {
  Random random(2);
  std::vector<Trial> trials;
  for (const Pairing& pairing : main_pairings()) {
    trials.emplace_back(Case{.pairing = pairing,
                             .m = random.pick({0, 1, 7, 230}),
                             .n = 2 * random.between(1, 50),
                             .k = random.between(1, 200),
                             .gated = random.pick(gated_layouts),
                             .bias = Format::float32,
                             .activation = random.pick(activation_kinds),
                             .out = random.pick(all_operands())});
  }
  for (const int threads : {1, 3, 64}) {
    std::vector<Array> outputs;
    std::vector<Problem> problems;
    for (const Trial& trial : trials) {
      outputs.push_back(trial.new_output());
      problems.push_back({trial.a, trial.packed, outputs.back(), trial.options});
    }
    const Guarded workspace(workspace_size(problems, {.threads = threads}));
    matmul(problems, {.threads = threads, .workspace = workspace.bytes()});
    for (std::size_t i = 0; i < trials.size(); ++i) {
      EXPECT_TRUE(same(trials[i].run(), outputs[i])) << trials[i].describe();
    }
  }
  EXPECT_NO_THROW(matmul(std::span<const Problem>()));
}

TEST(Pack, AMatrixAtATimeEqualsAllAtOnce) {
  for (const Operand& w : all_operands()) {
    Trial trial(
        {.pairing = {{}, w}, .split = Split::along_m, .list = {2, 1, 2}, .gated = Gated::halves});
    const Array want = trial.run();
    const Array buffer(trial.w.view().matrix(0));
    std::int64_t calls = 0;
    const auto next = [&](std::int64_t index) -> View {
      EXPECT_EQ(index, calls++);
      reference::copy(trial.w.view().matrix(index), buffer);
      return buffer;
    };
    trial.packed = pack(3, next, {Gated::halves});
    EXPECT_EQ(calls, 3);
    EXPECT_EQ(trial.packed.shape(), trial.w.view().shape);
    EXPECT_EQ(trial.packed.format(), w.format);
    EXPECT_EQ(trial.packed.group(), w.group);
    EXPECT_EQ(trial.packed.gated(), Gated::halves);
    trial.w = buffer;  // unmaps the weights: the packed ones must not point into them
    EXPECT_TRUE(same(want, trial.run())) << trial.describe();
  }
}

}  // namespace
}  // namespace tilefold::test
