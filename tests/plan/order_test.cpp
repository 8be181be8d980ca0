#include "plan/order.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

namespace tilefold::test {
namespace {

using namespace detail;

static_assert(window_order(5, 6, 3) == Cell{1, 1}, "device code evaluates the orders too");

TEST(Order, TheWindowWalksDownColumnsAndComesBack) {
  const std::vector<Cell> want = {{0, 0}, {1, 0}, {0, 1}, {1, 1}, {0, 2},
                                  {1, 2}, {2, 2}, {2, 1}, {2, 0}};
  for (Index i = 0; i < 9; ++i) EXPECT_EQ(window_order(i, 3, 3, 2), want[i]) << i;
}

TEST(Order, TheWindowVisitsEachCellOnceAndNeverSkipsAColumn) {
  for (Index rows = 1; rows <= 13; ++rows) {
    for (Index columns = 1; columns <= 7; ++columns) {
      for (const Index window : {1, 3, 4, 20}) {
        std::vector<int> visits(rows * columns);
        Cell last;
        for (Index i = 0; i < rows * columns; ++i) {
          const Cell cell = window_order(i, rows, columns, window);
          ASSERT_LE(std::abs(cell.column - last.column), 1);
          ++visits.at(cell.row * columns + cell.column);
          last = cell;
        }
        ASSERT_EQ(visits, std::vector(rows * columns, 1)) << rows << " x " << columns;
      }
    }
  }
}

TEST(Order, RoundsDealEachPieceOfEachTileOnce) {
  for (Index tiles = 0; tiles <= 20; ++tiles) {
    for (Index workers = 1; workers <= 9; ++workers) {
      for (const Index max_pieces : {1, 2, 9}) {
        const Rounds rounds(tiles, workers, max_pieces);
        std::vector<unsigned> dealt(tiles);
        std::vector<unsigned> whole(tiles, 1);
        for (Index worker = 0; worker < workers; ++worker) {
          ASSERT_LE(rounds.steps(worker), divide_up(tiles, workers));
          for (Index step = 0; step < rounds.steps(worker); ++step) {
            const Turn turn = rounds.turn(worker, step);
            ASSERT_LE(turn.pieces, max_pieces);
            dealt.at(turn.tile) += 1U << turn.piece;
            whole.at(turn.tile) = (1U << turn.pieces) - 1;
          }
        }
        ASSERT_EQ(dealt, whole) << tiles << " tiles, " << workers << " workers";
      }
    }
  }
}

TEST(Order, TheLastRoundIsCutToFillTheWorkers) {
  const Rounds rounds(10, 8, 4);
  EXPECT_EQ(rounds.turn(3, 0), (Turn{3}));
  EXPECT_EQ(rounds.turn(3, 1), (Turn{8, 3, 4}));
  EXPECT_EQ(rounds.turn(7, 1), (Turn{9, 3, 4}));
}

TEST(Order, RunsFollowEachOtherAndDifferByAtMostOne) {
  for (Index tiles = 0; tiles <= 30; ++tiles) {
    for (Index workers = 1; workers <= 9; ++workers) {
      Index end = 0;
      for (Index worker = 0; worker < workers; ++worker) {
        const Range run = consecutive_run(tiles, workers, worker);
        ASSERT_EQ(run.begin, end);
        ASSERT_GE(run.size(), tiles / workers);
        ASSERT_LE(run.size(), divide_up(tiles, workers));
        end = run.end;
      }
      ASSERT_EQ(end, tiles);
    }
  }
}

TEST(Order, AThinLastBlockIsEvenedOut) {
  EXPECT_EQ(block_of(257, 256, 1, false), (Range{256, 257}));
  EXPECT_EQ(block_of(257, 256, 0, true), (Range{0, 129}));
  EXPECT_EQ(block_of(257, 256, 1, true), (Range{129, 257}));
}

}  // namespace
}  // namespace tilefold::test
