#include "bench/charts.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <sstream>

#include "bench/svg.hpp"
#include "bench/text.hpp"

namespace tilefold::bench {
namespace {

constexpr double right_edge = Svg::width - Svg::margin;

/// Maps the values from `low` to `high` onto the pixels from `from` to `to`.
struct Axis {
  double low;
  double high;
  double from;
  double to;

  double operator()(double value) const {
    return from + (value - low) / (high - low) * (to - from);
  }
};

/// The place of `name` in `names`, to which it is added if it is new.
std::size_t index_in(std::vector<std::string>& names, const std::string& name) {
  const auto index = static_cast<std::size_t>(std::ranges::find(names, name) - names.begin());
  if (index == names.size()) names.push_back(name);
  return index;
}

// The roofline. Both axes are in decades.

bool is_on_roofline(const Table& table, const Result& result) {
  return table.shown == Shown::on_roofline && result.work.operations > 0 && !result.fault;
}

double highest_peak(const Ceilings& ceilings) {
  return std::max({ceilings.int8, ceilings.narrow, ceilings.bfloat16});
}

Point roofline_point(const Result& result) {
  return {std::log10(result.work.operations / result.work.bytes),
          std::log10(result.work.operations / result.timing.seconds / 1e9)};
}

/// The numbers 1, 2, 5, 10, 20 and so on whose logarithms lie on the axis.
std::vector<double> round_numbers(const Axis& axis, std::initializer_list<double> leading) {
  std::vector<double> numbers;
  for (auto decade = static_cast<int>(std::floor(axis.low)); decade <= axis.high; ++decade) {
    for (const double digit : leading) {
      const double place = decade + std::log10(digit);
      if (place >= axis.low && place <= axis.high) numbers.push_back(digit * std::pow(10, decade));
    }
  }
  return numbers;
}

void draw_log_grid(Svg& svg, const Axis& x, const Axis& y) {
  const auto name = [](double number) { return decimal(number, number < 1 ? 1 : 0); };
  for (const double number : round_numbers(x, {1})) {
    const double at = x(std::log10(number));
    svg.line({at, y.from}, {at, y.to}, "grid");
    svg.text({at, y.from + 14}, name(number), "muted", Align::middle);
  }
  for (const double number : round_numbers(y, {1, 2, 5})) {
    const double at = y(std::log10(number));
    svg.line({x.from, at}, {x.to, at}, "grid");
    svg.text({x.from - 8, at}, name(number), "muted", Align::end);
  }
  svg.line({x.from, y.from}, {x.to, y.from}, "axis");
  svg.text({x.from - 8, y.to - 12}, "Gop/s", "muted", Align::end);
  svg.text({(x.from + x.to) / 2, y.from + 34}, "operations per byte of weights", "muted",
           Align::middle);
}

/// The flat roofs are named in the margin, where no mark can hide them.
void draw_roofs(Svg& svg, const Ceilings& ceilings, const Axis& x, const Axis& y) {
  const double slope = std::log10(ceilings.bandwidth / 1e9);
  const double top = std::log10(highest_peak(ceilings) / 1e9);
  const double start = std::max(x.low, y.low - slope);
  svg.line({x(start), y(slope + start)}, {x(top - slope), y(top)}, "roof");
  const double middle = (start + top - slope) / 2;
  svg.text({x(middle) - 12, y(slope + middle) - 6},
           "memory, " + decimal(ceilings.bandwidth / 1e9, 0) + " GB/s", "ink", Align::end);
  const auto draw_flat = [&](const std::string& name, double rate, const char* style) {
    if (rate == 0) return;
    const double level = std::log10(rate / 1e9);
    svg.line({x(level - slope), y(level)}, {x.to, y(level)}, style);
    svg.text({x.to + 8, y(level)}, name + ", " + decimal(rate / 1e9, 0));
  };
  draw_flat("16-bit sums", ceilings.narrow, "dashed");
  draw_flat("int8", ceilings.int8, "roof");
  draw_flat("bfloat16", ceilings.bfloat16, "dashed");
}

std::string draw_roofline(const Report& report) {
  struct Mark {
    Point at;
    std::size_t series;
    std::string tooltip;
  };
  std::vector<std::string> names;
  std::vector<Mark> marks;
  for (const Table& table : report.tables) {
    for (const Result& result : table.results) {
      if (!is_on_roofline(table, result)) continue;
      marks.push_back({roofline_point(result), index_in(names, table.title),
                       result.name + ": " + whole_percent(result.floor_share()) + " of the floor"});
    }
  }
  if (marks.empty()) return {};

  const Ceilings& ceilings = report.ceilings;
  const double ridge = std::log10(ceilings.int8 / ceilings.bandwidth);
  Axis x{std::min(0.0, ridge - 1), ridge + 1, 68, right_edge - 116};
  Axis y{std::log10(ceilings.bandwidth / 1e9) + x.low,
         std::log10(highest_peak(ceilings) / 1e9) + 0.1, 440, Svg::top + 24};
  for (const Mark& mark : marks) {
    x.high = std::max(x.high, mark.at.x + 0.2);
    x.low = std::min(x.low, mark.at.x - 0.1);
    y.low = std::min(y.low, mark.at.y - 0.1);
  }
  Svg svg("Roofline",
          "Each mark is one case, under the best ceilings of the run. " + machine_text(report));
  draw_log_grid(svg, x, y);
  draw_roofs(svg, ceilings, x, y);
  for (const Mark& mark : marks) {
    svg.dot({x(mark.at.x), y(mark.at.y)}, Svg::series(mark.series), mark.tooltip);
  }
  return svg.finish(svg.legend(y.from + 52, names) + 16);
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
    svg.label({left + pitch / 2, top - 9}, decimal(ms, ms < 0.995 ? 2 : ms < 9.95 ? 1 : 0), style);
    left += pitch;
  };
  draw(names.front(), 1, "ink small strong");
  double least_lead = std::numeric_limits<double>::infinity();
  for (const Rival& rival : result.rivals) {
    if (!is_sound_peer(rival)) continue;
    draw(rival.name, result.lead_over(rival), "muted small");
    least_lead = std::min(least_lead, result.lead_over(rival));
  }
  svg.text({middle, y.from + 15}, decimal(least_lead, 2) + "×",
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
  svg.text({right_edge, top + 16}, panel.subject, "ink strong", Align::end);
  for (const double share : share_ticks(largest)) {
    svg.line({left, y(share)}, {right_edge, y(share)}, share == 1 ? "dashed" : "grid");
    svg.text({left - 8, y(share)}, whole_percent(share), "muted small", Align::end);
  }
  const double room = (right_edge - left) / static_cast<double>(panel.results.size());
  double middle = left + room / 2;
  for (const Result* result : panel.results) {
    draw_group(svg, *result, middle, room, y, names);
    middle += room;
  }
  svg.line({left, y.from}, {right_edge, y.from}, "axis");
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
    svg.text({x.to + 72, y + 9}, decimal(gain.speedup, 2) + "×, " + gain.verdict(),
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

std::string draw_timeline(const Report& report) {
  if (report.traces.empty()) return {};
  const Trace& trace = report.traces.back();
  const auto ms = [&trace](std::chrono::steady_clock::time_point time) {
    return std::chrono::duration<double, std::milli>(time - trace.begin).count();
  };
  const double lane = std::clamp(320.0 / trace.workers, 16.0, 36.0);
  const double top = Svg::top + 32;
  const Axis x{0, ms(trace.end), 96, right_edge - 80};
  Svg svg("One call of " + trace.name, "Blank stretches are idle. " + machine_text(report));
  std::vector<std::string> phases;
  for (int worker = 0; worker < trace.workers; ++worker) {
    const double y = top + worker * lane;
    double busy = 0;
    for (const TraceEvent& event : trace.events) {
      if (event.worker != worker) continue;
      busy += ms(event.end) - ms(event.begin);
      const double length = x(ms(event.end)) - x(ms(event.begin));
      // A hairline between pieces, where there is room for one.
      svg.box({x(ms(event.begin)), y}, {length > 4 ? length - 0.6 : length + 0.1, lane - 4},
              Svg::series(index_in(phases, event.phase)));
    }
    svg.text({Svg::margin, y + lane / 2 - 2}, "worker " + std::to_string(worker));
    svg.text({right_edge, y + lane / 2 - 2}, whole_percent(busy / x.high) + " busy", "muted",
             Align::end);
  }
  const double bottom = top + trace.workers * lane;
  for (const double time : {0.0, x.high / 4, x.high / 2, x.high * 3 / 4, x.high}) {
    svg.line({x(time), bottom}, {x(time), bottom + 5}, "dashed");
    svg.text({x(time), bottom + 16}, decimal(time, x.high < 1 ? 3 : 2) + " ms", "muted",
             Align::middle);
  }
  svg.legend(Svg::top, phases);
  return svg.finish(bottom + 40);
}

}  // namespace

std::vector<Chart> draw_charts(const Report& report) {
  std::vector<Chart> charts = {{"roofline.svg", draw_roofline(report)},
                               {"peers.svg", draw_peers(report)},
                               {"ladder.svg", draw_ladders(report)},
                               {"timeline.svg", draw_timeline(report)}};
  std::erase_if(charts, [](const Chart& chart) { return chart.svg.empty(); });
  return charts;
}

}  // namespace tilefold::bench
