// The planner's promises, which hold however its constants are tuned.
#include "plan/planner.hpp"

#include <gtest/gtest.h>

#include <functional>
#include <vector>

#include "formats/weights.hpp"
#include "tests/plan/machines.hpp"
#include "tests/support/data.hpp"

namespace tilefold::test {
namespace {

using namespace detail;

void for_random_problems(const std::function<void(const MatmulSize&, const Hardware&)>& body) {
  for (unsigned seed = 0; seed < 2000 && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const auto size = [&](int bits) {
      return random.between(0, Index{1} << random.between(0, bits));
    };
    body(
        {size(30), size(24), size(17), random.pick({Format::int8, Format::mxfp4, Format::float32})},
        {random.pick({narrow_tile, wide_tile, float_tile}),
         random.pick({small_caches, server_caches, Caches{1, 1, 1}}),
         random.pick({1, 2, 8, 192, 4096})});
  }
}

TEST(Planner, BlocksAreWholeTilesOrAllTheRows) {
  for_random_problems([](const MatmulSize& size, const Hardware& hardware) {
    const Blocking blocking = plan_blocks(size, hardware);
    EXPECT_GE(blocking.block_rows, 1);
    EXPECT_LE(blocking.block_rows, std::max<Index>(size.m, 1));
    EXPECT_TRUE(blocking.block_rows >= size.m || blocking.block_rows % hardware.tile.rows == 0);
    EXPECT_STRNE(blocking.reason, "");
  });
}

TEST(Planner, ChunksOfKFitTheirCaches) {
  for_random_problems([](const MatmulSize& size, const Hardware& hardware) {
    const Blocking blocking = plan_blocks(size, hardware);
    EXPECT_GE(std::min(blocking.expanded_chunk, blocking.packed_chunk), 1);
    EXPECT_LE((blocking.expanded_chunk - 1) * hardware.tile.expanded_words * word_row_bytes,
              hardware.caches.l1);
    EXPECT_LE((blocking.packed_chunk - 1) * words_per_block(size.weights) * word_row_bytes,
              hardware.caches.l2);
  });
}

TEST(Planner, AGridSpansItsGroupWithinTheWorkspace) {
  for_random_problems([](const MatmulSize& size, const Hardware& hardware) {
    const Blocking blocking = plan_blocks(size, hardware);
    const Grid grid = plan_grid(size, size.m / 3, blocking, hardware);
    EXPECT_EQ(grid.rows, size.m / 3);
    EXPECT_EQ(grid.panels, divide_up(size.n, panel_width));
    EXPECT_LE(grid.block_rows, blocking.block_rows);
    EXPECT_GE(grid.tile_panels, 1);
    EXPECT_GE(grid.cost, 1);
  });
}

TEST(Planner, LargerCachesNeverShortenABlock) {
  for_random_problems([](const MatmulSize& size, const Hardware& hardware) {
    EXPECT_LE(plan_blocks(size, {hardware.tile, small_caches, hardware.workers}).block_rows,
              plan_blocks(size, {hardware.tile, server_caches, hardware.workers}).block_rows);
  });
}

TEST(Planner, OneRowWaitsForMemoryAndManyForArithmetic) {
  const Hardware hardware{wide_tile, server_caches, 8};
  const MatmulSize size{512, 4096, 4096};
  const PanelCost one(size, 1, hardware);
  const PanelCost many(size, 256, hardware);
  EXPECT_GT(one.memory, one.compute);
  EXPECT_GT(many.compute, many.memory);
  EXPECT_GE(one.cycles(), one.memory);
  EXPECT_GE(many.cycles(), many.compute);
  EXPECT_EQ(PanelCost({1, 4096, 4096, Format::mxfp4}, 1, hardware).memory, one.memory / 2);
}

TEST(Planner, WakesNoWorkerForATinyProblemAndAllForALargeOne) {
  EXPECT_EQ(plan_workers(0, 64), 1);
  EXPECT_EQ(plan_workers(1000, 64), 1);
  EXPECT_EQ(plan_workers(1e30, 64), 64);
}

TEST(Planner, WakesNoWorkerThatWouldNotSaveARound) {
  std::vector<Grid> grids(8, {.rows = 1, .panels = 48, .cost = 100'000});
  EXPECT_EQ(plan_workers(grids, 192), 192);
  EXPECT_EQ(plan_workers(grids, 191), 128);
  EXPECT_EQ(plan_workers(grids, 1000), 384);
  grids[0].cost *= 2;
  EXPECT_EQ(plan_workers(grids, 191), 191);
}

// Rows that wait for the row pass need room, and the room is fixed before the groups are known.
TEST(Planner, SplitStripsAlwaysFitTheRoomForWaitingRows) {
  for (const RowSchedule wish :
       {RowSchedule::automatic, RowSchedule::row_blocks, RowSchedule::split_columns}) {
    for (const Index workers : {1, 2, 7, 64}) {
      for (Index rows = 1; rows < 40000; rows += 1 + rows / 9) {
        constexpr Index block = 48;
        const bool whole = plan_whole_strips(divide_up(rows, block), workers, wish);
        ASSERT_GE(plan_waiting_rows(rows, workers * block, wish),
                  whole ? std::min(rows, workers * block) : rows);
      }
    }
  }
}

TEST(Planner, PaddedStridesAreAnOddNumberOfCacheLines) {
  for (Index words = 1; words <= 4096; words += 15) {
    const Index stride = bank_aware_stride(words, {});
    EXPECT_EQ(stride % 32, 16);
    EXPECT_GE(stride, words);
    EXPECT_LT(stride, words + 32);
    EXPECT_EQ(bank_aware_stride(words, {.bank_aware_buffers = false}), round_up(words, 16));
  }
}

}  // namespace
}  // namespace tilefold::test
