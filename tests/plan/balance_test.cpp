// The schedules of expert layers on many workers, evaluated from their tile costs alone.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdio>
#include <vector>

#include "plan/planner.hpp"
#include "tests/plan/machines.hpp"
#include "tests/support/data.hpp"

namespace tilefold::test {
namespace {

using namespace detail;

struct Model {
  const char* name;
  Index hidden;
  Index intermediate;
  Index experts;
  Index top_k;
};

constexpr Model models[] = {{"gpt-oss-20b", 2880, 2880, 32, 4},
                            {"Qwen3-30B-A3B", 2048, 768, 128, 8},
                            {"DeepSeek-V3", 7168, 2048, 256, 8},
                            {"Mixtral-8x7B", 4096, 14336, 8, 2},
                            {"OLMoE-1B-7B", 2048, 1024, 64, 8}};

// The rows of each expert, when the r-th is drawn with weight 1 / r.
std::vector<Index> skewed_rows(const Model& model, Index tokens) {
  Random random(tokens);
  std::vector<Index> rows(model.experts);
  for (Index token = 0; token < tokens; ++token) {
    std::vector<Index> chosen;
    while (std::ssize(chosen) < model.top_k) {
      const Index expert = random.between(0, model.experts - 1);
      if (!random.one_in(expert + 1) || std::ranges::count(chosen, expert) > 0) continue;
      chosen.push_back(expert);
      ++rows[expert];
    }
  }
  return rows;
}

// In cycles, summed over workers.
struct Account {
  double busy = 0;
  double woken = 0;      ///< From the start of each phase to its end, for the workers that it uses.
  double available = 0;  ///< The same for all the workers.
};

// No worker steals here, so each takes as long as its own share.
void add_matmul(Account& account, const MatmulSize& size, const std::vector<Index>& rows,
                const Hardware& hardware) {
  const Blocking blocking = plan_blocks(size, hardware);
  std::vector<Grid> grids;
  for (const Index count : rows) {
    if (count > 0) grids.push_back(plan_grid(size, count, blocking, hardware));
  }
  const Index workers = plan_workers(grids, hardware.workers);
  const Schedule schedule(grids, workers, {});
  double longest = 0;
  for (Index worker = 0; worker < workers; ++worker) {
    const Schedule::Share share = schedule.share(worker);
    double cycles = 0;
    for (Index step = 0; step < share.steps; ++step) {
      const Work work = schedule.work(share, step);
      cycles += double(work.panels.size()) * PanelCost(size, work.rows.size(), hardware).cycles();
    }
    account.busy += cycles;
    longest = std::max(longest, cycles);
  }
  account.woken += longest * double(workers);
  account.available += longest * double(hardware.workers);
}

TEST(Balance, ExpertLayersOn8To192Workers) {
  std::puts("Least balance, of the workers woken (of all, and of 192)");
  for (const Model& model : models) {
    std::printf("%-14s", model.name);
    for (const Index tokens : {1, 32, 512}) {
      const std::vector<Index> rows = skewed_rows(model, tokens);
      const Index m = tokens * model.top_k;
      double of_woken = 1;
      double of_all = 1;
      double of_192 = 1;
      for (const Format format : {Format::mxfp4, Format::int8}) {
        for (const TileShape& tile : {narrow_tile, wide_tile}) {
          for (Index workers = 8; workers <= 192; workers += tokens == 1 ? 1 : 8) {
            const Hardware hardware{tile, server_caches, workers};
            Account account;
            add_matmul(account, {m, 2 * model.intermediate, model.hidden, format}, rows, hardware);
            add_matmul(account, {m, model.hidden, model.intermediate, format}, rows, hardware);
            of_woken = std::min(of_woken, account.busy / account.woken);
            of_all = std::min(of_all, account.busy / account.available);
            if (workers == 192) of_192 = std::min(of_192, account.busy / account.available);
          }
        }
      }
      std::printf("  %3d tokens: %5.1f%% (%5.1f%%, %5.1f%%)", int(tokens), 100 * of_woken,
                  100 * of_all, 100 * of_192);
      EXPECT_GE(of_woken, 0.9);
      // One token has only a few hundred panels, which cannot be dealt evenly to every team.
      EXPECT_GE(of_all, tokens == 1 ? 0.7 : 0.9);
      EXPECT_GE(of_192, 0.8);
    }
    std::puts("");
  }
}

}  // namespace
}  // namespace tilefold::test
