// What a run of the benchmarks found. The suites fill it in, and present.hpp shows it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bench/ceilings.hpp"
#include "bench/checks.hpp"
#include "bench/timing.hpp"
#include "tilefold/tuning.hpp"

namespace tilefold::bench {

/// Something that ran in the same race: a peer, or another way to call this library.
struct Rival {
  std::string name;
  Timing timing = {};
  bool is_peer = false;
  std::string path = {};  ///< A peer's description of the code that it ran.
  Fault fault = {};
  /// What a reader must know to weigh its time, as in "is inexact on ...".
  std::string caveat = {};
};

/// A number that only some suites have.
struct Figure {
  std::string name;
  double value = 0;
};

struct Result {
  std::string name;
  Work work = {};
  Ceilings ceilings = {};
  Timing timing = {};
  std::vector<Rival> rivals = {};
  std::vector<Figure> figures = {};
  Fault fault = {};
  bool listed = true;        ///< A sweep prints only its worst points.
  std::string subject = {};  ///< In a chart, results with one subject share a panel,
  std::string caption = {};  ///< where this names each. Slashes break its lines.

  double floor_share() const { return floor_seconds(work, ceilings) / timing.seconds; }
  std::optional<double> narrow_floor_share() const {
    const std::optional<double> floor = narrow_floor_seconds(work, ceilings);
    return floor ? std::optional(*floor / timing.seconds) : floor;
  }
  /// Above 1 when we are the faster.
  double lead_over(const Rival& rival) const { return rival.timing.seconds / timing.seconds; }
};

/// How far a table's results are held to the floor.
enum class Shown : std::uint8_t { without_floor, with_floor, on_roofline };

struct Table {
  std::string title;
  Shown shown = Shown::on_roofline;
  std::vector<Result> results = {};

  bool has_floor() const { return shown != Shown::without_floor; }
};

/// One more optimization switched on, with a result for each shape of its ladder.
struct Rung {
  std::string name;
  std::vector<Result> results = {};
};

struct Ladder {
  std::string title;
  std::vector<Rung> rungs = {};
};

/// What a rung is worth, over all the shapes.
struct Gain {
  double floor_share = 0;  ///< The geometric mean.
  double speedup = 1;      ///< The same, over the rung below.
  double noise = 0;        ///< The mean spread of the two rungs, and at least 1%.

  /// "gains", "loses" or "no gain within the spread".
  std::string verdict() const;
};

Gain gain_of(const Ladder& ladder, std::size_t rung);

/// The pieces of one call.
struct Trace {
  std::string name;
  int workers = 0;
  std::chrono::steady_clock::time_point begin = {};
  std::chrono::steady_clock::time_point end = {};
  std::vector<TraceEvent> events = {};
  std::vector<std::string> worker_names = {};  ///< Optional.

  std::string worker_name(int worker) const {
    return worker < std::ssize(worker_names) ? worker_names[worker]
                                             : "worker " + std::to_string(worker);
  }
};

struct Report {
  std::string processor;
  std::string isa;
  int threads = 0;
  Ceilings ceilings = {};  ///< The best of the run. Each result has those of its own race.
  std::vector<Table> tables = {};
  std::vector<Ladder> ladders = {};
  std::vector<Trace> traces = {};
};

/// A line for each of our results that is wrong.
std::vector<std::string> faults(const Report& report);

}  // namespace tilefold::bench
