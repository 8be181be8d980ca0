// Runs suites and gathers their Report. A suite is a function that asks the Runner which of its
// cases are wanted, builds their operands, has them measured, checks them and hands in a Table.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bench/peers/interface.h"
#include "bench/report/report.hpp"
#include "bench/workloads.hpp"

namespace tilefold::bench {

/// The cases of the `custom` suite: a matmul for each of `m`, or else the layer of `model`.
struct Custom {
  std::vector<std::int64_t> m = {};
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::string model = {};
  Encoding weights = Format::mxfp4;
  InputFormat input = InputFormat::precise;
  Distribution data = Distribution::normal;
};

struct Settings {
  double seconds = 0.5;  ///< The budget of one case, shared with its rivals.
  /// A case runs if its name holds every word of one of these.
  std::vector<std::string> filters = {};
  std::vector<std::int64_t> tokens = {1, 8, 32, 128, 512};
  std::vector<const TilefoldPeer*> peers = {};
  Tuning tuning = {};
  bool trace = false;  ///< Record one more call of each case.
  Custom custom = {};
  /// Receives each finished table as text.
  std::function<void(const std::string&)> print = {};
};

/// A call of this library, under the Context that it is given.
using Call = std::function<void(const Context&)>;

/// A rival that is about to run.
struct Entrant {
  Rival rival;
  std::function<void()> call;
  std::function<Fault()> check = {};  ///< Runs after the race.
};

class Runner {
 public:
  explicit Runner(Settings settings);

  const Settings& settings() const { return settings_; }
  const Context& context() const { return context_; }
  const Report& report() const { return report_; }

  bool wants(std::string_view name) const;

  /// Races `contenders` and the probes for `budgets` times the budget of a case.
  Measurement race(std::vector<Contender> contenders, double budgets = 1);

  /// Races one case with its rivals, and checks theirs. Checking ours is left to the caller.
  Result measure(const std::string& name, const Work& work, const Call& ours,
                 const std::vector<Entrant>& entrants = {});

  /// Tables and ladders without results are dropped.
  void add(Table table);
  void add(Ladder ladder);

 private:
  void trace(const std::string& name, const Call& call);

  Settings settings_;
  Context context_;
  Probes probes_;
  Report report_;
};

/// A switch of Tuning, under its name there.
struct Switch {
  std::string_view name;
  bool Tuning::*member;
};

/// In the order of the ladder.
inline constexpr Switch switches[] = {{"double_buffering", &Tuning::double_buffering},
                                      {"sliding_window", &Tuning::sliding_window},
                                      {"tail_balance", &Tuning::tail_balance},
                                      {"early_write_out", &Tuning::early_write_out},
                                      {"bank_aware_buffers", &Tuning::bank_aware_buffers},
                                      {"merged_scale_loads", &Tuning::merged_scale_loads},
                                      {"resident_a", &Tuning::resident_a},
                                      {"work_stealing", &Tuning::work_stealing},
                                      {"fold", &Tuning::fold}};

}  // namespace tilefold::bench
