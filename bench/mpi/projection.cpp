#include "bench/mpi/projection.hpp"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "support/arithmetic.hpp"

namespace tilefold::bench {
namespace {

using detail::Index;
using detail::Range;

/// Three agreements and the census, each a tree of messages.
constexpr double collectives_per_call = 4;
/// Results leave after at most this many rows of an expert.
constexpr double rows_per_piece = 256;

struct ExpertLoad {
  double own_rows = 0;
  double foreign_rows = 0;
};

struct RankLoad {
  double tokens_sent = 0;
  double tokens_received = 0;
  double results_received = 0;
  std::vector<ExpertLoad> experts;
};

std::vector<RankLoad> tally(const Model& model, std::span<const std::int32_t> ids, Index ranks) {
  std::vector<RankLoad> loads(ranks);
  std::vector<std::pair<Index, Index>> homes;  // of each expert: its rank, and its number there
  for (Index rank = 0; rank < ranks; ++rank) {
    loads[rank].experts.resize(Range{0, model.experts}.share(rank, ranks).size());
    for (Index i = 0; i < std::ssize(loads[rank].experts); ++i) homes.emplace_back(rank, i);
  }
  for (Index rank = 0; rank < ranks; ++rank) {
    const Range tokens = Range{0, std::ssize(ids) / model.top_k}.share(rank, ranks);
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      std::set<Index> visited = {rank};
      for (const std::int32_t id : ids.subspan(token * model.top_k, model.top_k)) {
        const auto [home, number] = homes[id];
        ExpertLoad& expert = loads[home].experts[number];
        ++(home == rank ? expert.own_rows : expert.foreign_rows);
        if (home != rank) ++loads[rank].results_received;
        if (!visited.insert(home).second) continue;
        ++loads[rank].tokens_sent;
        ++loads[home].tokens_received;
      }
    }
  }
  return loads;
}

Forecast forecast_rank(RankLoad load, double hidden, const ExpertCost& cost, const Link& link) {
  const double token_seconds = hidden * sizeof(std::int16_t) / link.bytes_per_second;
  const double result_seconds = hidden * sizeof(float) / link.bytes_per_second;
  const double arrival =
      link.latency + std::max(load.tokens_sent, load.tokens_received) * token_seconds;
  Forecast result;
  double results_sent = 0;
  for (const ExpertLoad& expert : load.experts) {
    result.compute += cost.seconds(expert.own_rows + expert.foreign_rows);
    results_sent += expert.foreign_rows;
  }
  result.transfer = arrival + std::max(results_sent, load.results_received) * result_seconds;

  double clock = 0;
  const auto start_early = [&](bool shared) {
    for (ExpertLoad& expert : load.experts) {
      if (clock >= arrival || (expert.foreign_rows > 0) != shared) continue;
      clock += cost.seconds(std::exchange(expert.own_rows, 0));
    }
  };
  start_early(false);
  clock = std::max(clock, std::min(arrival, cost.seconds(1)));
  start_early(true);
  clock = std::max(clock, arrival);

  double link_free = clock;
  std::stable_partition(load.experts.begin(), load.experts.end(),
                        [](auto expert) { return expert.foreign_rows > 0; });
  for (const ExpertLoad& expert : load.experts) {
    const double rows = expert.own_rows + expert.foreign_rows;
    const auto pieces = Index(std::ceil(rows / rows_per_piece));
    for (Index piece = 0; piece < pieces; ++piece) {
      clock += cost.seconds(rows / double(pieces));
      link_free =
          std::max(link_free, clock) + expert.foreign_rows / double(pieces) * result_seconds;
    }
  }
  result.seconds = std::max(link_free, result.transfer) + link.latency;
  return result;
}

}  // namespace

double ExpertCost::seconds(double rows) const {
  Point below = {0, 0};
  for (const Point& above : points) {
    if (rows <= above.rows) {
      return std::lerp(below.seconds, above.seconds,
                       (rows - below.rows) / (above.rows - below.rows));
    }
    below = above;
  }
  return below.seconds * rows / below.rows;
}

Forecast forecast(const Model& model, std::span<const std::int32_t> ids, std::int64_t ranks,
                  const ExpertCost& cost, const Link& link) {
  Forecast slowest;
  for (const RankLoad& load : tally(model, ids, ranks)) {
    const Forecast one = forecast_rank(load, double(model.hidden), cost, link);
    slowest = {std::max(slowest.seconds, one.seconds), std::max(slowest.compute, one.compute),
               std::max(slowest.transfer, one.transfer)};
  }
  slowest.seconds += collectives_per_call * std::ceil(std::log2(double(ranks))) * link.latency;
  return slowest;
}

}  // namespace tilefold::bench
