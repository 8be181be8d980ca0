#include "bench/report/report.hpp"

#include <algorithm>

namespace tilefold::bench {

std::string Gain::verdict() const {
  if (speedup > 1 + noise) return "gains";
  return speedup * (1 + noise) < 1 ? "loses" : "no gain within the spread";
}

Gain gain_of(const Ladder& ladder, std::size_t rung) {
  const std::vector<Result>& here = ladder.rungs[rung].results;
  const std::vector<Result>& below = ladder.rungs[rung == 0 ? 0 : rung - 1].results;
  std::vector<double> shares;
  std::vector<double> speedups;
  double spread = 0;
  for (std::size_t shape = 0; shape < here.size(); ++shape) {
    shares.push_back(here[shape].floor_share());
    speedups.push_back(below[shape].timing.seconds / here[shape].timing.seconds);
    spread += (here[shape].timing.spread + below[shape].timing.spread) / 2;
  }
  return {geometric_mean(shares), geometric_mean(speedups),
          std::max(0.01, spread / static_cast<double>(here.size()))};
}

std::vector<std::string> faults(const Report& report) {
  std::vector<std::string> lines;
  const auto collect = [&lines](const std::string& where, const std::vector<Result>& results) {
    for (const Result& result : results) {
      if (result.fault) lines.push_back(where + ": " + result.name + ": " + *result.fault);
    }
  };
  for (const Table& table : report.tables) collect(table.title, table.results);
  for (const Ladder& ladder : report.ladders) {
    for (const Rung& rung : ladder.rungs) collect(ladder.title + ", " + rung.name, rung.results);
  }
  return lines;
}

}  // namespace tilefold::bench
