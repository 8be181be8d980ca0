// The cost model, on cases small enough to work out on paper.
#include "bench/mpi/projection.hpp"

#include <gtest/gtest.h>

namespace tilefold::bench {
namespace {

/// An expert takes 10 s for up to 10 rows, and from there on 1 s for each.
const ExpertCost paper_cost = {{{1, 10}, {10, 10}, {20, 20}}};
/// With one expert on each of two ranks. At 2 bytes a second a token takes 1 s, and a result 2 s.
constexpr Model paper_model = {"paper", 1, 1, 2, 1};

TEST(Projection, InterpolatesAnExpertsCost) {
  EXPECT_DOUBLE_EQ(paper_cost.seconds(0), 0);
  EXPECT_DOUBLE_EQ(paper_cost.seconds(15), 15);
  EXPECT_DOUBLE_EQ(paper_cost.seconds(600), 600);
}

TEST(Projection, ChargesNothingForTokensThatStayAtHome) {
  const std::int32_t ids[] = {0, 0, 1, 1};
  const Forecast result = forecast(paper_model, ids, 2, paper_cost, {2, 0});
  EXPECT_DOUBLE_EQ(result.seconds, 10);
  EXPECT_DOUBLE_EQ(result.transfer, 0);
}

TEST(Projection, ExposesBothJourneysWhenThereIsNothingElseToDo) {
  const std::int32_t ids[] = {1, 1, 0, 0};
  const Forecast result = forecast(paper_model, ids, 2, paper_cost, {2, 0.5});
  EXPECT_DOUBLE_EQ(result.compute, 10);
  EXPECT_DOUBLE_EQ(result.seconds, 4 * 0.5 + (0.5 + 2) + 10 + (4 + 0.5));
}

}  // namespace
}  // namespace tilefold::bench
