#include "plan/schedule.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "tests/support/data.hpp"

namespace tilefold::test {
namespace {

using namespace detail;

std::vector<Grid> random_grids(Random& random) {
  std::vector<Grid> grids(random.between(0, 5));
  for (Grid& grid : grids) {
    grid = {.rows = random.one_in(5) ? 0 : random.between(1, 20),
            .block_rows = random.between(1, 9),
            .panels = random.one_in(8) ? 0 : random.between(1, 12),
            .tile_panels = random.between(1, 5),
            .cost = random.pick<Index>({1, 7, 1000, Index{1} << 33})};
    grid.whole_strips = grid.panels > 0 && random.one_in(4);
    if (grid.whole_strips) grid.tile_panels = grid.panels;
  }
  return grids;
}

std::vector<Work> work_of(const Schedule& schedule, Index worker) {
  const Schedule::Share share = schedule.share(worker);
  std::vector<Work> all;
  for (Index step = 0; step < share.steps; ++step) {
    const Work work = schedule.work(share, step);
    if (!work.panels.empty()) all.push_back(work);
  }
  return all;
}

void expect_exact_cover(std::vector<Grid> grids, Index workers, const Tuning& tuning) {
  const Schedule schedule(grids, workers, tuning);
  std::vector<std::vector<int>> visits(grids.size());
  for (std::size_t i = 0; i < grids.size(); ++i) visits[i].resize(grids[i].rows * grids[i].panels);
  for (Index worker = 0; worker < workers; ++worker) {
    for (const Work& work : work_of(schedule, worker)) {
      const Grid& grid = grids.at(work.grid);
      ASSERT_LE(work.rows.size(), grid.block_rows) << "the staging buffer holds no more";
      ASSERT_EQ(work.panels.intersect({0, grid.panels}), work.panels);
      ASSERT_TRUE(!grid.whole_strips || work.panels.size() == grid.panels);
      for (Index row = work.rows.begin; row < work.rows.end; ++row) {
        for (Index panel = work.panels.begin; panel < work.panels.end; ++panel) {
          ++visits[work.grid].at(row * grid.panels + panel);
        }
      }
    }
  }
  for (const std::vector<int>& counts : visits) ASSERT_EQ(counts, std::vector(counts.size(), 1));
}

TEST(Schedule, CoversEveryResultOnceUnderEveryPolicy) {
  for (unsigned seed = 0; seed < 4000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    expect_exact_cover(random_grids(random), random.pick({1, 2, 3, 7, 64, 192}),
                       {.sliding_window = (seed & 1) != 0,
                        .tail_balance = (seed & 2) != 0,
                        .resident_a = (seed & 4) != 0});
  }
}

TEST(Schedule, SharesCostTheSameToWithinOnePanel) {
  for (unsigned seed = 0; seed < 1000; ++seed) {
    Random random(seed);
    std::vector<Grid> grids = random_grids(random);
    const Index workers = random.between(1, 40);
    Index total = 0;
    Index dearest = 0;
    for (Grid& grid : grids) {
      grid.whole_strips = false;
      total += grid.strips() * grid.panels * grid.cost;
      if (grid.rows * grid.panels > 0) dearest = std::max(dearest, grid.cost);
    }
    const Schedule schedule(grids, workers, {});
    for (Index worker = 0; worker < workers; ++worker) {
      Index cost = 0;
      for (const Work& work : work_of(schedule, worker)) {
        cost += work.panels.size() * grids[work.grid].cost;
      }
      ASSERT_LE(cost, divide_up(total, workers) + dearest) << "seed " << seed;
    }
  }
}

TEST(Schedule, AWorkerStagesEachOfItsStripsOnce) {
  std::vector<Grid> grids = {{.rows = 100, .block_rows = 10, .panels = 40, .tile_panels = 3}};
  const Schedule schedule(grids, 3, {});
  for (Index worker = 0; worker < 3; ++worker) {
    const std::vector<Work> all = work_of(schedule, worker);
    EXPECT_TRUE(std::ranges::is_sorted(all, {}, [](const Work& work) { return work.rows.begin; }));
    EXPECT_LE(all.back().rows.end - all.front().rows.begin, 40);
  }
}

TEST(Schedule, CountsTilesBeyond32Bits) {
  constexpr Index rows = Index{1} << 30;
  std::vector<Grid> grids = {{.rows = rows, .panels = 1 << 10, .cost = 1 << 20}};
  const Schedule schedule(grids, 4096, {.sliding_window = false});
  const Schedule::Share last = schedule.share(4095);
  EXPECT_EQ(last.steps, Index{1} << 28);
  const Work work = schedule.work(last, last.steps - 1);
  EXPECT_EQ(work.rows, (Range{rows - 1, rows}));
  EXPECT_EQ(work.panels, (Range{1023, 1024}));
}

}  // namespace
}  // namespace tilefold::test
