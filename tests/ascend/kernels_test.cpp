// Every kernel passes the checker and gives the library's result.
#include "ascend/recording.hpp"
#include "tests/ascend/cases.hpp"

namespace tilefold::ascend {
namespace {

void expect_correct(KernelCase kernel) {
  EXPECT_EQ(reports(kernel.program()), "");
  EXPECT_EQ(kernel.wrong_values(), 0);
}

/// Small tiles, and any mixture of the switches.
Tiling random_tiling(test::Random& random) {
  const auto stages = [&] { return static_cast<int>(random.between(1, 4)); };
  const std::int64_t l1_depth = 64 * random.between(1, 3);
  return {.rows = 16 * random.between(1, 3),
          .columns = 64 * random.between(1, 2),
          .l1_depth = l1_depth,
          .l0_depth = 64 * random.between(1, 2),
          .scale_depth = l1_depth * random.between(1, 3),
          .l1_stages = stages(),
          .l0_stages = stages(),
          .l0c_stages = stages(),
          .workspace_stages = stages(),
          .sliding_window = random.one_in(2),
          .tail_balance = random.one_in(2),
          .unit_flag = random.one_in(2),
          .separate_banks = random.one_in(2),
          .resident_a = random.one_in(2),
          .a_bypasses_l2 = random.one_in(2),
          .b_bypasses_l2 = random.one_in(2)};
}

Chip random_chip(test::Random& random, const char* name) {
  return small_chip(name, static_cast<int>(random.between(1, 5)));
}

TEST(AscendKernels, Mxfp4AtEveryStep) {
  const Chip chip = small_chip("ascend950", 3);
  const MatmulShape shape{Format::mxfp4, 70, 101, 333};
  for (int step = 0; step <= last_step; ++step) {
    SCOPED_TRACE(step);
    const Tiling tiling = plan_tiling(chip, shape, {step, {}, 16, 64, 128});
    EXPECT_EQ(tiling.resident_a, step == 7);
    expect_correct(KernelCase::matmul(chip, shape, tiling));
  }
}

TEST(AscendKernels, WholeChipsWithThePlannersTiles) {
  for (const Chip& chip : chips()) {
    for (const Format format : {Format::int8, Format::mxfp4, Format::mxfp8_e5m2}) {
      if (chip.multiply_adds(format) == 0) continue;
      SCOPED_TRACE(chip.name + " " + std::string(to_string(format)));
      const MatmulShape shape{format, 33, 130, 577};
      expect_correct(KernelCase::matmul(chip, shape, plan_tiling(chip, shape)));
    }
  }
}

TEST(AscendKernels, MatmulUnderAnyTiling) {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    test::Random random(seed);
    const Format format = random.pick({Format::int8, Format::mxfp4, Format::mxfp8_e4m3});
    const Chip chip = random_chip(random, is_mx(format) ? "ascend950" : "ascend910b1");
    const MatmulShape shape{format, random.between(1, 90), random.between(1, 200),
                            random.between(1, 300)};
    expect_correct(KernelCase::matmul(chip, shape, random_tiling(random)));
  }
}

TEST(AscendKernels, SwigluUnderBothSchedules) {
  for (std::uint64_t seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    test::Random random(seed);
    const std::vector<std::int64_t> counts = {0, random.between(1, 60), 0, random.between(0, 20),
                                              1};
    const MatmulShape shape{Format::int8, counts[1] + counts[3] + 1,
                            2 * random.between(1, seed < 2 ? 700 : 150), random.between(1, 150)};
    const RowSchedule schedule =
        seed % 2 == 0 ? RowSchedule::row_blocks : RowSchedule::split_columns;
    const Chip chip = random_chip(random, "ascend910b3");
    expect_correct(KernelCase::swiglu(chip, shape, random_tiling(random), counts, schedule));
  }
}

TEST(AscendKernels, GroupsAlongMAndAlongK) {
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(seed);
    test::Random random(seed);
    const std::vector<std::int64_t> counts = {random.between(1, 70), 0, random.between(0, 20), 1};
    const std::int64_t total = counts[0] + counts[2] + 1;
    const std::int64_t n = random.between(1, 150);
    const Chip chip = random_chip(random, "ascend910b3");
    Tiling tiling = random_tiling(random);
    expect_correct(
        KernelCase::grouped(chip, {Format::int8, total, n, random.between(1, 150)}, tiling, counts,
                            seed % 2 == 0 ? RowSchedule::row_blocks : RowSchedule::split_columns));
    tiling.resident_a = false;
    expect_correct(KernelCase::grouped_k(chip, {Format::int8, random.between(1, 60), n, total},
                                         tiling, counts));
  }
}

TEST(AscendKernels, AllToAll) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    test::Random random(seed);
    const bool mx = seed / 4 % 2 == 0;
    const Exchange exchange{static_cast<int>(1 + seed % 4), random.between(0, 4)};
    const MatmulShape shape{
        mx ? Format::mxfp8_e4m3 : Format::int8, random.between(1, 90), random.between(1, 130),
        exchange.ranks * (mx ? 64 * random.between(1, 2) : random.between(1, 100))};
    Tiling tiling = random_tiling(random);
    tiling.resident_a = false;
    const Chip chip = random_chip(random, mx ? "ascend950" : "ascend910b1");
    expect_correct(KernelCase::all_to_all(chip, shape, tiling, exchange));
  }
}

TEST(AscendKernels, AllToAllSendsItsScalesFirstAndReusesItsRing) {
  for (const Format format : {Format::mxfp8_e4m3, Format::int8}) {
    const Chip chip = small_chip("ascend950", 3);
    const MatmulShape shape{format, 7 * 16 - 3, 70, 3 * 64};
    KernelCase kernel = KernelCase::all_to_all(
        chip, shape, plan_tiling(chip, shape, {6, {}, 16, 64}), {.ranks = 3, .chunks = 7});
    const auto& allocations = kernel.program().internals().allocations;
    std::vector<bool> sent_rows(3 * (1 + vectors_per_cube));
    for (const Span& span : simulate(kernel.program(), {.timeline = true}).spans) {
      if (std::string_view(span.name) != "send") continue;
      const auto& target = allocations[span.target.allocation];
      if (target.name == "received") {
        EXPECT_EQ(target.height, 4 * 16);
        sent_rows[span.core] = true;
      } else {
        EXPECT_FALSE(sent_rows[span.core]);
      }
    }
    EXPECT_EQ(std::ranges::count(sent_rows, true), 3 * vectors_per_cube);
    expect_correct(std::move(kernel));
  }
}

TEST(AscendKernels, ChunksHideTheLinkBehindTheCube) {
  Chip chip = find_chip("ascend950");
  chip.link_bandwidth = 2e11;
  const MatmulShape shape{Format::mxfp8_e4m3, 4096, 2048, 2048};
  const Tiling tiling = plan_tiling(chip, shape, {.resident_a = false});
  const auto run = [&](int ranks, std::int64_t chunks) {
    return simulate(all_to_all_kernel(chip, {shape.format, {shape.m, shape.k}, nullptr},
                                      {shape.format, {shape.n, shape.k}, nullptr},
                                      {Format::bfloat16, {shape.m, shape.n}, nullptr}, tiling,
                                      {ranks, chunks}));
  };
  const Simulation overlapped = run(4, 0);
  EXPECT_EQ(overlapped.link_bytes, 4096 * (1536 + 1536 / 32));
  const double link_us = double(overlapped.link_bytes) / 2e5;
  EXPECT_LT(overlapped.time_us, run(4, 1).time_us);
  EXPECT_LT(overlapped.time_us, run(1, 0).time_us + link_us / 2);
  chip.link_bandwidth /= 10;
  EXPECT_GT(run(4, 0).time_us, 10 * link_us);
}

TEST(AscendKernels, BadArgumentsAreNamed) {
  const Chip& chip = find_chip("ascend910b1");
  const auto plan = [&](const MatmulShape& shape, const TilingOptions& options = {}) {
    return error_of([&] { plan_tiling(chip, shape, options); });
  };
  const MatmulShape deep{Format::int8, 512, 512, 4096};
  EXPECT_EQ(plan({Format::mxfp4, 1, 1, 1}), "ascend910b1 cannot multiply mxfp4");
  EXPECT_TRUE(plan({Format::int8, 0, 1, 1}).starts_with("M, N and K are 0, 1 and 1"));
  EXPECT_TRUE(plan(deep, {.resident_a = true}).ends_with("524288 bytes, over half of L1"));
  EXPECT_FALSE(plan_tiling(chip, deep, {7}).resident_a);
  EXPECT_TRUE(plan(deep, {.rows = 256, .columns = 256}).ends_with("ascend910b1 has 131072"));
  EXPECT_TRUE(plan(deep, {.rows = 100}).starts_with("the tiling's rows is 100"));
  EXPECT_TRUE(plan(deep, {.l1_depth = 1024}).ends_with("bytes of L1"));
  EXPECT_EQ(error_of([&] {
              const std::vector<std::int64_t> counts = {3, 4};
              grouped_swiglu_kernel(chip, {Format::int8, {8, 64}, nullptr},
                                    {Format::int8, {2, 64, 64}, nullptr}, counts,
                                    {Format::int8, {8, 32}, nullptr}, plan_tiling(chip, deep));
            }),
            "the counts sum to 7, and M is 8");
}

}  // namespace
}  // namespace tilefold::ascend
