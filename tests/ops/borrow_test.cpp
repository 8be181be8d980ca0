// Weights that stay where they are. A Trial keeps them against a guard page.
#include <sys/mman.h>

#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

std::vector<Format> borrowable_formats() {
  std::vector<Format> all = block_formats();
  all.insert(all.end(), float_formats.begin(), float_formats.end());
  return all;
}

/// The least K from `k` on that is whole blocks.
std::int64_t whole_blocks(Format format, std::int64_t k) {
  const std::int64_t block = traits(format).block_values;
  return (k + block - 1) / block * block;
}

TEST(Borrow, FloatsOfEverySizeAndLayout) {
  Random random(1);
  for (const Format format : float_formats) {
    for (const std::int64_t k : {1, 31, 64, 601}) {
      for (const std::int64_t m : {1, 35}) {
        check({.pairing = {{random.pick(float_formats)}, {format}},
               .m = m,
               .n = random.pick({1, 32, 67}),
               .k = k,
               .texture = Texture::hostile,
               .layout = random.pick({Layout::padded, Layout::upside_down, Layout::unaligned}),
               .borrowed = true});
      }
    }
    for (const Operand& a : all_operands()) {
      check({.pairing = {a, {format}}, .texture = Texture::normal, .borrowed = true});
    }
    check({.pairing = {{}, {format}},
           .k = 300,
           .texture = Texture::hostile,
           .split = Split::along_k,
           .list = {5, 0, 130, 121},
           .borrowed = true});
  }
}

// Several tiles take K in chunks, and one takes it whole.
TEST(Borrow, ARowOfFloatsHasTheSameBitsInATileOfAnyHeight) {
  for (const Format format :
       {Format::float32, Format::float16, Format::bfloat16, Format::f8_e4m3}) {
    const Trial trial({.pairing = {{}, {format}},
                       .m = 14,
                       .n = 35,
                       .k = 1601,
                       .texture = Texture::normal,
                       .borrowed = true});
    trial.check();
    on_every_isa([&](const Context& context) {
      const Array all = trial.run(context);
      for (const std::int64_t m : {1, 2, 3, 4, 5, 6, 12}) {
        const Array some(Format::float32, {m, 35});
        matmul(trial.a.view().rows(2, m), trial.packed, some, {}, context);
        EXPECT_TRUE(same(all.view().rows(2, m), some)) << m << " rows of " << trial.describe();
      }
    });
  }
}

// With whole panels every lane reads in place, and the last rows end at the guard page.
TEST(Borrow, NothingIsReadBeyondEitherEnd) {
  for (const Format format : borrowable_formats()) {
    Random random(2);
    const Shape shape = {64, whole_blocks(format, 289)};
    const Tensor values = random_tensor(random, format, shape, Texture::normal);
    for (const auto edge : {Guarded::Edge::front, Guarded::Edge::back}) {
      const Guarded memory(values.size_bytes() - 64 * extra_size(format), edge);
      std::memcpy(memory.bytes().data(), values.view().data, memory.bytes().size());
      View placed = values;
      placed.data = memory.bytes().data();
      for (const std::int64_t m : {1, 3, 14}) {
        Trial trial(random_tensor(random, Format::float32, {m, shape.columns}), values,
                    {.borrowed = true});
        const Array want = trial.run();
        trial.packed = borrow(placed);
        on_every_isa([&](const Context& context) {
          const Array got = trial.run(context);
          EXPECT_TRUE(!trial.spec.pairing.integer() || same(want, got)) << trial.describe();
        });
        EXPECT_TRUE(same(want, trial.run())) << trial.describe();
      }
    }
  }
}

TEST(Borrow, NothingIsReadBeforeACall) {
  constexpr std::size_t size = 1 << 20;
  void* const forbidden = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(forbidden, MAP_FAILED);
  for (const Format format : borrowable_formats()) {
    const PackedWeights w = borrow(View(format, {2, 256, 256}, forbidden));
    const Experts layer(join(w, w), w);
    EXPECT_GT(layer.workspace_size(4, 2), 0);
  }
  munmap(forbidden, size);
}

TEST(Borrow, TheStrideOfASingleRowIsIgnored) {
  const std::vector<float> w(64, 0.5F);
  const std::vector<float> x(64, 3.0F);
  View row(w.data(), {1, 64});
  row.strides.matrix = row.strides.row = std::numeric_limits<std::int64_t>::max();
  float y = -1;
  matmul(View(x.data(), {1, 64}), borrow(row), MutableView(&y, {1, 1}));
  EXPECT_EQ(y, 96.0F);
}

TEST(Borrow, PackingOwnsItsCopyAndGivesTheSameBits) {
  for (const Format format : block_formats()) {
    Trial trial({.pairing = {{}, {format}},
                 .m = 9,
                 .n = 70,
                 .k = whole_blocks(format, 300),
                 .split = Split::along_m,
                 .list = {1, 8},
                 .layout = Layout::padded});
    const Array want = trial.run();
    trial.packed = pack(Array(trial.w.view()), {}, {.threads = 3});
    EXPECT_TRUE(same(want, trial.run())) << trial.describe();
    EXPECT_EQ(trial.packed.size_bytes(), Tensor(format, trial.w.view().shape).size_bytes());
  }
}

TEST(Borrow, TheOwnerLivesAsLongAsAnyCopy) {
  auto tensor = std::make_shared<Tensor>(Format::q4_k, Shape{32, 256});
  const std::weak_ptr<Tensor> watch = tensor;
  std::optional<PackedWeights> joined;
  {
    const PackedWeights w = borrow(*tensor, {}, tensor);
    tensor.reset();
    joined = join(w, w);
  }
  EXPECT_FALSE(watch.expired());
  joined.reset();
  EXPECT_TRUE(watch.expired());
}

// Enough panels for long runs in each lane, and enough rows of A that K is cut to fit the cache.
TEST(Borrow, BatchesOfPanelsAndPiecesOfK) {
  for (const Gated gated : gated_layouts) {
    for (const std::int64_t m : {1, 3}) {
      check({.pairing = {{}, {Format::q4_1}},
             .m = m,
             .n = 2 * 1099,
             .k = 96,
             .gated = gated,
             .activation = ActivationKind::swiglu});
    }
  }
  for (const Format format : {Format::q5_k, Format::int4, Format::bfloat16}) {
    const Trial trial({.pairing = {{}, {format}},
                       .m = 200,
                       .n = 40,
                       .k = 8448,
                       .texture = Texture::normal,
                       .borrowed = is_float(format)});
    const Array all = trial.run({.threads = 1});
    for (const std::int64_t row : {0, 199}) {
      Trial one(trial.a.view().rows(row, 1), trial.w, {.borrowed = is_float(format)});
      EXPECT_TRUE(same(all.view().rows(row, 1), one.check())) << trial.describe();
    }
  }
}

TEST(Borrow, AnOutputThatOverlapsTheWeightsIsRefused) {
  std::vector<float> memory(std::size_t{64} * 32, 1.0F);
  const std::vector<float> others(memory);
  const View x(others.data(), {1, 32});
  const MutableView out(&memory[500], {1, 32});
  const PackedWeights w = borrow(View(memory.data(), {1, 32, 32}));
  const PackedWeights apart = borrow(View(others.data(), {1, 32, 32}));
  const std::vector<std::int32_t> ids = {0};
  const std::vector<float> weights = {1};
  const std::vector<std::int64_t> counts = {1};
  const auto expect_refusal = [&](const std::string& name, const auto& call) {
    std::string message;
    try {
      call();
    } catch (const Error& error) {
      message = error.what();
    }
    EXPECT_NE(message.find("overlaps " + name + " in memory"), std::string::npos) << message;
    EXPECT_EQ(memory, others);
  };
  const PackedWeights flat = borrow(View(memory.data(), {32, 32}));
  expect_refusal("w", [&] { matmul(x, flat, out); });
  expect_refusal("w", [&] { grouped_matmul(x, w, Groups::counts(counts), out); });
  expect_refusal("w", [&] { indexed_matmul(x, w, ids, out); });
  expect_refusal("w", [&] {
    std::vector<float> y(32);
    const std::vector<Problem> problems = {{x, borrow(View(others.data(), {32, 32})), out},
                                           {x, flat, MutableView(y.data(), {1, 32})}};
    matmul(problems);
  });
  expect_refusal("gate_up", [&] { Experts(join(apart, w), apart)(x, {ids, weights, 1}, out); });
  expect_refusal("down", [&] { Experts(join(apart, apart), w)(x, {ids, weights, 1}, out); });
}

TEST(Borrow, EmptyWeightsMayHaveAnyStrides) {
  for (const Format format : {Format::float32, Format::q8_0}) {
    View none(format, {0, 32}, nullptr);
    none.strides = {0, 0, 0};
    EXPECT_EQ(borrow(none).shape().rows, 0);

    View narrow(format, {35, 0}, nullptr);
    narrow.strides.row = 64;
    std::vector<float> out(35, 1);
    matmul(View(Format::float32, {1, 0}, nullptr), borrow(narrow),
           MutableView(out.data(), {1, 35}));
    EXPECT_EQ(out, std::vector<float>(35, 0));
  }
}

TEST(Borrow, WhatMustBePackedIsRefused) {
  const auto refusal = [](const View& view) -> std::string {
    try {
      borrow(view);
    } catch (const Error& error) {
      return error.what();
    }
    return "no error";
  };
  EXPECT_EQ(refusal(Tensor(Format::int8, {4, 32})),
            "borrow: weights of int8 must be packed; only ggml's types and floats are multiplied "
            "where they lie");
  EXPECT_EQ(refusal(Array(Format::float16, {4, 32}, 0, Layout::transposed)),
            "borrow: weights need a column stride of 1, not 4");
}

}  // namespace
}  // namespace tilefold::test
