// The model against the published figures, and against first principles on other shapes.
#include "ascend/published.hpp"

#include "ascend/kernels/tiles.hpp"
#include "tests/ascend/cases.hpp"

namespace tilefold::ascend {
namespace {

Simulation at_step(const Chip& chip, const MatmulShape& shape, std::optional<int> step) {
  return simulate(detail::shape_only_matmul(chip, shape, plan_tiling(chip, shape, {step})));
}

TEST(AscendPublished, EveryFigureIsWithin15PercentAndEveryChangeGains) {
  std::vector<double> before;
  for (const detail::PublishedRun& run : detail::published_runs()) {
    SCOPED_TRACE(testing::Message() << run.shape.m << " " << run.shape.n << " " << run.shape.k
                                    << " step " << run.step);
    const std::vector<double> values = measure(run, program_of(run, find_chip(run.chip)));
    for (std::size_t i = 0; i < values.size(); ++i) {
      EXPECT_NEAR(values[i] / run.figures[i].value, 1, 0.15);
      if (before.empty()) continue;
      EXPECT_NE(values[i], before[i]);
      EXPECT_EQ(values[i] < before[i], run.figures[i].value < (&run - 1)->figures[i].value);
    }
    before = before.empty() ? values : std::vector<double>();
  }
}

TEST(AscendPublished, ThePlannerChoosesThePublishedTiles) {
  const auto tile = [](const char* chip, const MatmulShape& shape, int step) {
    const Tiling it = plan_tiling(find_chip(chip), shape, {step});
    return std::array{it.rows, it.columns, it.l1_depth, it.scale_depth};
  };
  using Sizes = std::array<std::int64_t, 4>;
  EXPECT_EQ(tile("ascend950", {Format::mxfp4, 8448, 12288, 4096}, 1), (Sizes{256, 256, 512, 1024}));
  EXPECT_EQ(tile("ascend950", {Format::mxfp4, 128, 4096, 8192}, 5), (Sizes{128, 128, 512, 1024}));
  EXPECT_EQ(tile("ascend950", {Format::mxfp4, 128, 4096, 8192}, 6), (Sizes{128, 128, 512, 8192}));
  EXPECT_EQ(tile("ascend950", {Format::mxfp4, 128, 81920, 4096}, 6), (Sizes{128, 512, 512, 4096}));
  EXPECT_EQ(tile("ascend910b1", {Format::int8, 512, 4096, 1024}, 6), (Sizes{128, 256, 512, 1024}));
}

TEST(AscendPublished, ByteCountsAreExact) {
  for (const auto& [step, bytes] : {std::pair(6, 6'963'200), {7, 5'849'088}}) {
    const Simulation run = at_step(find_chip("ascend950"), {Format::mxfp4, 128, 81920, 4096}, step);
    for (int core = 0; core < 32; ++core) EXPECT_EQ(run.cores[core][Pipe::mte2].bytes, bytes);
  }
}

TEST(AscendPublished, TheTailSplitFillsTheLastRound) {
  const Chip& chip = find_chip("ascend950");
  const MatmulShape shape{Format::mxfp4, 8448, 4096, 4096};
  for (const auto& [step, cores, columns] : {std::tuple(2, 16, 256), {3, 32, 128}}) {
    int in_last_round = 0;
    for (const auto& tiles : detail::deal_tiles(32, shape, plan_tiling(chip, shape, {step}))) {
      if (tiles.size() != 17) continue;
      ++in_last_round;
      EXPECT_EQ(tiles.back().rows.size(), 256);
      EXPECT_EQ(tiles.back().columns.size(), columns);
    }
    EXPECT_EQ(in_last_round, cores);
  }
  EXPECT_LT(at_step(chip, shape, 3).time_us, at_step(chip, shape, 2).time_us);
}

/// N, K and the groups were not published, so the direction has to hold for several.
TEST(AscendPublished, RowBlocksOf32FillTheCoresAndAreSlower) {
  const Chip& chip = find_chip("ascend910b3");
  for (const auto& [groups, n, k] : {std::tuple(1, 2048, 2048), {4, 1024, 4096}, {8, 4096, 1024}}) {
    const std::vector<std::int64_t> counts(groups, 1024 / groups);
    const MatmulShape shape{Format::int8, 1024, n, k};
    const Shape weights{groups, n, k};
    const auto run = [&](std::int64_t rows, RowSchedule schedule) {
      const Tiling tiling = plan_tiling(chip, shape, {6, {}, rows, 256});
      return simulate(grouped_swiglu_kernel(
          chip, {Format::int8, {1024, shape.k}, nullptr}, {Format::int8, weights, nullptr}, counts,
          {Format::int8, {1024, shape.n / 2}, nullptr}, tiling, schedule));
    };
    const auto cube_share = [](const Simulation& it) {
      return it.summary(CoreKind::cube, Pipe::mmad).max_busy_us / it.time_us;
    };
    const Simulation tall = run(128, RowSchedule::row_blocks);
    const Simulation low = run(32, RowSchedule::row_blocks);
    EXPECT_EQ(tall.idle_cores(CoreKind::cube), 12);
    EXPECT_EQ(low.idle_cores(CoreKind::cube), 0);
    EXPECT_GT(low.time_us, tall.time_us);
    EXPECT_LT(cube_share(low), cube_share(tall));
    EXPECT_LT(run(128, RowSchedule::automatic).time_us, tall.time_us);
  }
}

TEST(AscendPublished, OnlyWhatIsReadOnceBypassesL2) {
  const Chip chip = small_chip("ascend950", 4);
  int bypassing = 0;
  for (std::int64_t strips = 1; strips <= 9; ++strips) {
    for (const int step : {6, 7}) {
      const MatmulShape shape{Format::mxfp4, 256 * strips, 256, 1024};
      Tiling tiling = plan_tiling(chip, shape, {step});
      const Simulation planned = simulate(detail::shape_only_matmul(chip, shape, tiling));
      bypassing += tiling.a_bypasses_l2 ? 1 : 0;
      tiling.a_bypasses_l2 = tiling.b_bypasses_l2 = false;
      const Simulation cached = simulate(detail::shape_only_matmul(chip, shape, tiling));
      EXPECT_EQ(planned.memory_bytes, cached.memory_bytes) << strips << " at step " << step;
    }
  }
  EXPECT_EQ(bypassing, 6);
}

TEST(AscendPublished, OtherShapesKeepToFirstPrinciples) {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    test::Random random(seed);
    const Chip& chip = chips()[seed % 3];
    const Format format = chip.l0_scales == 0
                              ? Format::int8
                              : random.pick({Format::int8, Format::mxfp4, Format::mxfp8_e4m3});
    const auto size = [&](int bits) { return random.between(1, 1 << random.between(4, bits)); };
    const MatmulShape shape{format, size(11), size(13), size(13)};
    SCOPED_TRACE(testing::Message() << chip.name << " " << to_string(format) << " " << shape.m
                                    << " " << shape.n << " " << shape.k);
    const Program planned = detail::shape_only_matmul(chip, shape, plan_tiling(chip, shape));
    EXPECT_EQ(reports(planned), "");
    const Simulation run = simulate(planned);
    const auto operands = double(detail::bytes_of(format, shape.m + shape.n, shape.k));
    const double compute_us = double(shape.m * shape.n * shape.k) /
                              (chip.multiply_adds(format) * chip.cube_cores * chip.megahertz);
    const double floor_us = std::max(compute_us, operands / chip.memory_bandwidth * 1e6);
    EXPECT_GE(run.time_us, chip.launch_us + floor_us);
    EXPECT_GE(double(run.memory_bytes), 0.99 * operands);
    EXPECT_GE(run.time_us, run.bound().max_busy_us);
    EXPECT_LE(run.time_us, 1.02 * at_step(chip, shape, 0).time_us);
  }
}

}  // namespace
}  // namespace tilefold::ascend
