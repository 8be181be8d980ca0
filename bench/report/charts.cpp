#include "bench/report/present.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <set>
#include <sstream>

#include "bench/report/svg.hpp"

namespace tilefold::bench {
namespace {

std::string draw_report_roofline(const Report& report) {
  std::vector<Mark> marks;
  for (const Table& table : report.tables) {
    for (const Result& result : table.results) {
      if (table.shown != Shown::on_roofline || result.work.operations == 0 || result.fault)
        continue;
      marks.push_back({result.work, result.timing.seconds, table.title,
                       result.name + ": " + whole_percent(result.floor_share()) + " of the floor"});
    }
  }
  const Ceilings& ceilings = report.ceilings;
  std::vector<Roof> peaks = {{"int8", ceilings.int8}, {"bfloat16", ceilings.bfloat16}};
  if (ceilings.narrow > 0) peaks.push_back({"narrow", ceilings.narrow});
  return draw_roofline(
      "Each mark is one case, under the run's best ceilings. " + machine_text(report),
      "operations per byte of weights", peaks, ceilings.bandwidth, marks);
}

// Bars of floor / time, for the peers and for the ladder.

/// The ticks of a scale of shares that reaches the floor and `largest`.
std::vector<double> share_ticks(double largest) {
  const double step = 0.25 * std::ceil(std::max(largest, 1.0) / 1.25);
  std::vector<double> ticks = {0};
  while (ticks.back() + step <= std::max(largest, 1.0)) ticks.push_back(ticks.back() + step);
  return ticks;
}

bool is_sound_peer(const Rival& rival) { return rival.is_peer && !rival.fault; }

/// Results that stand side by side, each as a group of columns.
struct Panel {
  std::string subject;
  std::string title;
  std::vector<const Result*> results = {};
};

std::vector<Panel> panels_of(const Report& report) {
  constexpr std::size_t most_groups = 9;
  std::vector<Panel> panels;
  for (const Table& table : report.tables) {
    const std::size_t earlier = panels.size();
    for (const Result& result : table.results) {
      if (result.fault || std::ranges::none_of(result.rivals, is_sound_peer)) continue;
      if (panels.size() == earlier || panels.back().subject != result.subject ||
          panels.back().results.size() == most_groups) {
        panels.push_back({result.subject, table.title});
      }
      panels.back().results.push_back(&result);
    }
  }
  return panels;
}

/// Our column and the peers', each under its time, and below them our lead over the fastest peer.
void draw_group(Svg& svg, const Result& result, double middle, double room, const Axis& y,
                std::vector<std::string>& names) {
  const auto columns = static_cast<double>(std::ranges::count_if(result.rivals, is_sound_peer) + 1);
  const double pitch = std::min(40.0, room * 0.88 / columns);
  double left = middle - pitch * columns / 2;
  const auto draw = [&](const std::string& name, double lead, const char* style) {
    const double top = y(result.floor_share() / lead);
    const double ms = result.timing.seconds * lead * 1e3;
    svg.box({left + 1, top}, {pitch - 2, y.from - top}, Svg::series(index_in(names, name)));
    svg.label({left + pitch / 2, top - 9}, fixed(ms, ms < 0.995 ? 2 : ms < 9.95 ? 1 : 0), style);
    left += pitch;
  };
  draw(names.front(), 1, "ink small strong");
  double least_lead = std::numeric_limits<double>::infinity();
  for (const Rival& rival : result.rivals) {
    if (!is_sound_peer(rival)) continue;
    draw(rival.name, result.lead_over(rival), "muted small");
    least_lead = std::min(least_lead, result.lead_over(rival));
  }
  svg.text({middle, y.from + 15}, fixed(least_lead, 2) + "×",
           least_lead >= 1 ? "s0 strong" : "muted strong", Align::middle);
  std::istringstream caption(result.caption.empty() ? result.name : result.caption);
  std::string line;
  for (const auto& [below, style] : {std::pair{33, "ink"}, std::pair{49, "muted small"}}) {
    if (std::getline(caption, line, '/'))
      svg.text({middle, y.from + below}, line, style, Align::middle);
  }
}

/// Returns the y below the panel.
double draw_panel(Svg& svg, const Panel& panel, double top, std::vector<std::string>& names) {
  constexpr double left = 68;
  double largest = 1;
  for (const Result* result : panel.results) {
    largest = std::max(largest, result->floor_share());
    for (const Rival& rival : result->rivals) {
      if (!is_sound_peer(rival)) continue;
      largest = std::max(largest, result->floor_share() / result->lead_over(rival));
    }
  }
  const Axis y{0, largest, top + 168, top + 48};
  svg.text({Svg::margin, top + 16}, panel.title, "ink strong");
  svg.text({Svg::right, top + 16}, panel.subject, "ink strong", Align::end);
  for (const double share : share_ticks(largest)) {
    svg.line({left, y(share)}, {Svg::right, y(share)}, share == 1 ? "dashed" : "grid");
    svg.text({left - 8, y(share)}, whole_percent(share), "muted small", Align::end);
  }
  const double room = (Svg::right - left) / static_cast<double>(panel.results.size());
  double middle = left + room / 2;
  for (const Result* result : panel.results) {
    draw_group(svg, *result, middle, room, y, names);
    middle += room;
  }
  svg.line({left, y.from}, {Svg::right, y.from}, "axis");
  return y.from + 64;
}

std::string draw_peers(const Report& report) {
  const std::vector<Panel> panels = panels_of(report);
  if (panels.empty()) return {};
  Svg svg("Tilefold and its peers",
          "Speed as a share of the machine's limit; taller is faster. " + machine_text(report));
  std::vector<std::string> names = {"Tilefold"};
  std::set<std::string> caveats;
  double y = Svg::top + 26;
  for (const Panel& panel : panels) {
    y = draw_panel(svg, panel, y, names);
    for (const Result* result : panel.results) {
      for (const Rival& rival : result->rivals) {
        if (!rival.caveat.empty()) caveats.insert(rival.name + " " + rival.caveat + ".");
      }
    }
  }
  svg.legend(Svg::top, names);
  svg.text({Svg::margin, y += 8},
           "Above each column is its time in milliseconds. Below each group is the fastest peer's "
           "time over Tilefold's.",
           "muted small");
  for (const std::string& caveat : caveats) svg.text({Svg::margin, y += 16}, caveat, "muted small");
  return svg.finish(y + 22);
}

/// Returns the y below the ladder.
double draw_ladder(Svg& svg, const Ladder& ladder, double y) {
  constexpr double row = 24;
  Axis x{0, 1, 190, 560};
  for (std::size_t rung = 0; rung < ladder.rungs.size(); ++rung) {
    x.high = std::max(x.high, gain_of(ladder, rung).floor_share);
  }
  svg.text({Svg::margin, y + 16}, ladder.title, "ink strong");
  y += 46;
  const double bottom = y + row * static_cast<double>(ladder.rungs.size()) - 2;
  for (const double share : share_ticks(x.high)) {
    svg.text({x(share), y - 13}, whole_percent(share), "muted small", Align::middle);
    svg.line({x(share), y - 4}, {x(share), bottom}, share == 1 ? "dashed" : "grid");
  }
  for (std::size_t rung = 0; rung < ladder.rungs.size(); ++rung, y += row) {
    const Gain gain = gain_of(ladder, rung);
    const bool gains = gain.speedup > 1 + gain.noise;
    svg.text({x.from - 10, y + 9}, ladder.rungs[rung].name, "ink", Align::end);
    svg.box({x.from, y}, {x(gain.floor_share) - x.from, 18}, gains ? "s0" : "faint");
    svg.text({x.to + 52, y + 9}, whole_percent(gain.floor_share), "ink", Align::end);
    if (rung == 0) continue;
    svg.text({x.to + 72, y + 9}, fixed(gain.speedup, 2) + "×, " + gain.verdict(),
             gains ? "ink strong" : "muted");
  }
  return y;
}

std::string draw_ladders(const Report& report) {
  if (report.ladders.empty()) return {};
  Svg svg("The optimizations, one at a time",
          "Share of the machine's limit, geometric mean over the shapes. " + machine_text(report));
  double y = Svg::top;
  for (const Ladder& ladder : report.ladders) y = draw_ladder(svg, ladder, y) + 6;
  return svg.finish(y + 12);
}

// The timeline.

/// A stretch of one worker's lane, in milliseconds.
struct Stretch {
  double begin;
  double end;
  std::string phase;
};

double milliseconds_into(const Trace& trace, std::chrono::steady_clock::time_point time) {
  return std::chrono::duration<double, std::milli>(time - trace.begin).count();
}

/// The phases of a call, from the one that took longest down.
std::vector<std::string> phases_of(const Trace& trace) {
  std::map<std::string, std::chrono::steady_clock::duration> totals;
  std::vector<std::string> phases;
  for (const TraceEvent& event : trace.events) {
    index_in(phases, event.phase);
    totals[event.phase] += event.end - event.begin;
  }
  std::ranges::sort(phases, std::greater{},
                    [&](const std::string& phase) { return totals[phase]; });
  return phases;
}

/// Draws a worker's pieces, and returns how long it was busy. Pieces too thin to tell apart are
/// joined, lest their seams look like idle time.
double draw_lane(Svg& svg, const Trace& trace, int worker, const Axis& x, double y, double height,
                 std::vector<std::string>& phases) {
  constexpr double thin = 8;
  std::vector<Stretch> stretches;
  double busy = 0;
  for (const TraceEvent& event : trace.events) {
    if (event.worker != worker) continue;
    const Stretch piece{milliseconds_into(trace, event.begin), milliseconds_into(trace, event.end),
                        event.phase};
    busy += piece.end - piece.begin;
    if (!stretches.empty() && stretches.back().phase == piece.phase &&
        x(piece.begin) - x(stretches.back().end) < 0.5 && x(piece.end) - x(piece.begin) < thin) {
      stretches.back().end = piece.end;
    } else {
      stretches.push_back(piece);
    }
  }
  for (const Stretch& stretch : stretches) {
    const double length = x(stretch.end) - x(stretch.begin);
    svg.box({x(stretch.begin), y}, {length > thin ? length - 0.6 : length + 0.1, height},
            Svg::series(index_in(phases, stretch.phase)));
  }
  return busy;
}

void draw_time_scale(Svg& svg, const Axis& x, double y) {
  const double decade = std::floor(std::log10(x.high / 2));
  const double unit = std::pow(10, decade);
  const double step = unit * (x.high < 8 * unit ? 1 : 2);
  for (int tick = 0; tick * step <= x.high; ++tick) {
    svg.line({x(tick * step), y}, {x(tick * step), y + 5}, "axis");
    svg.text({x(tick * step), y + 16}, fixed(tick * step, std::max(0, -static_cast<int>(decade))),
             "muted", Align::middle);
  }
  svg.line({x.from, y}, {x.to, y}, "axis");
  svg.text({Svg::margin, y + 16}, "ms", "muted");
}

std::string draw_timeline(const Report& report) {
  if (report.traces.empty()) return {};
  const Trace& trace = report.traces.back();
  const double lane = std::clamp(320.0 / trace.workers, 16.0, 36.0);
  const Axis x{0, std::max(milliseconds_into(trace, trace.end), 1e-6), 96, Svg::right - 80};
  Svg svg("One call of " + trace.name, "Blank stretches are idle. " + machine_text(report));
  std::vector<std::string> phases = phases_of(trace);
  double y = svg.legend(Svg::top, phases) + 12;
  for (int worker = 0; worker < trace.workers; ++worker, y += lane) {
    const double busy = draw_lane(svg, trace, worker, x, y, lane - 4, phases);
    svg.text({Svg::margin, y + lane / 2 - 2}, trace.worker_name(worker));
    svg.text({Svg::right, y + lane / 2 - 2}, whole_percent(busy / x.high) + " busy", "muted",
             Align::end);
  }
  draw_time_scale(svg, x, y);
  return svg.finish(y + 40);
}

}  // namespace

std::vector<Chart> draw_charts(const Report& report) {
  std::vector<Chart> charts = {{"roofline.svg", draw_report_roofline(report)},
                               {"peers.svg", draw_peers(report)},
                               {"ladder.svg", draw_ladders(report)},
                               {"timeline.svg", draw_timeline(report)}};
  std::erase_if(charts, [](const Chart& chart) { return chart.svg.empty(); });
  return charts;
}

}  // namespace tilefold::bench
