#include "bench/charts.hpp"

#include <algorithm>
#include <cmath>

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

Point roofline_point(const Result& result) {
  return {std::log10(result.work.operations / result.work.bytes),
          std::log10(result.work.operations / result.timing.seconds / 1e9)};
}

void draw_decades(Svg& svg, const Axis& x, const Axis& y) {
  const auto number = [](int decade) {
    return decimal(std::pow(10, decade), std::max(0, -decade));
  };
  for (auto decade = static_cast<int>(std::ceil(x.low)); decade <= x.high; ++decade) {
    svg.line({x(decade), y.from}, {x(decade), y.to}, "grid");
    svg.text({x(decade), y.from + 14}, number(decade), "muted", Align::middle);
  }
  for (auto decade = static_cast<int>(std::ceil(y.low)); decade <= y.high; ++decade) {
    svg.line({x.from, y(decade)}, {x.to, y(decade)}, "grid");
    svg.text({x.from - 8, y(decade)}, number(decade), "muted", Align::end);
  }
  svg.text({Svg::margin, y.to}, "Gop/s", "muted");
  svg.text({(x.from + x.to) / 2, y.from + 34}, "operations per byte of weights", "muted",
           Align::middle);
}

void draw_roofs(Svg& svg, const Ceilings& ceilings, const Axis& x, const Axis& y) {
  const double slope = std::log10(ceilings.bandwidth / 1e9);
  const double int8 = std::log10(ceilings.int8 / 1e9);
  const double bfloat16 = std::log10(ceilings.bfloat16 / 1e9);
  svg.line({x(x.low), y(slope + x.low)}, {x(int8 - slope), y(int8)}, "roof");
  svg.line({x(int8 - slope), y(int8)}, {x.to, y(int8)}, "roof");
  svg.line({x(bfloat16 - slope), y(bfloat16)}, {x.to, y(bfloat16)}, "dashed");
  svg.text({x.to, y(int8) - 12}, "int8 " + decimal(ceilings.int8 / 1e9, 0) + " Gop/s", "ink",
           Align::end);
  svg.text({x.to, y(bfloat16) + 22}, "bfloat16 " + decimal(ceilings.bfloat16 / 1e9, 0) + " Gop/s",
           "muted", Align::end);
  const double middle = (x.low + 2 * (int8 - slope)) / 3;
  svg.text({x(middle) - 12, y(slope + middle) - 6},
           "memory " + decimal(ceilings.bandwidth / 1e9, 0) + " GB/s", "ink", Align::end);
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
  Axis x{std::min(0.0, ridge - 1), ridge + 1, 76, right_edge};
  Axis y{std::log10(ceilings.bandwidth / 1e9) + x.low, std::log10(ceilings.int8 / 1e9) + 0.2, 440,
         Svg::top + 12};
  for (const Mark& mark : marks) {
    x.high = std::max(x.high, mark.at.x + 0.2);
    x.low = std::min(x.low, mark.at.x - 0.1);
    y.low = std::min(y.low, mark.at.y - 0.1);
  }
  Svg svg("Roofline", machine_text(report));
  draw_decades(svg, x, y);
  draw_roofs(svg, ceilings, x, y);
  for (const Mark& mark : marks) {
    svg.dot({x(mark.at.x), y(mark.at.y)}, Svg::series(mark.series), mark.tooltip);
  }
  return svg.finish(svg.legend(y.from + 52, names) + 16);
}

// Bars of floor / time, for the peers and for the ladder.

/// Starts a group of bars with its title and a scale. Returns the y of the first bar.
double draw_share_scale(Svg& svg, const Axis& x, double y, const std::string& title,
                        double height) {
  svg.text({Svg::margin, y + 16}, title, "ink strong");
  for (const double share : {0.0, 0.25, 0.5, 0.75, 1.0}) {
    svg.text({x(share), y + 34}, share == 1 ? "floor" : whole_percent(share), "muted small",
             Align::middle);
    svg.line({x(share), y + 42}, {x(share), y + 44 + height}, share == 1 ? "dashed" : "grid");
  }
  return y + 46;
}

/// A bar is cut off a little past the floor.
void draw_bar(Svg& svg, const Axis& x, double y, double height, double share,
              const std::string& colour) {
  svg.box({x.from, y}, {x(std::min(share, 1.04)) - x.from, height}, colour);
}

bool is_sound_peer(const Rival& rival) { return rival.is_peer && !rival.fault; }

std::string draw_peers(const Report& report) {
  constexpr double bar = 13;
  constexpr double gap = 8;
  const Axis x{0, 1, 276, 690};
  const auto bars_of = [](const Result& result) {
    const auto peers = std::ranges::count_if(result.rivals, is_sound_peer);
    return peers == 0 || result.fault ? 0.0 : static_cast<double>(peers + 1);
  };
  Svg svg("Tilefold and its peers",
          "Share of the machine's limit; longer is faster. " + machine_text(report));
  std::vector<std::string> names = {"Tilefold"};
  double y = Svg::top + 20;
  for (const Table& table : report.tables) {
    double height = 0;
    for (const Result& result : table.results) {
      if (bars_of(result) > 0) height += bars_of(result) * bar + gap;
    }
    if (height == 0) continue;
    y = draw_share_scale(svg, x, y, table.title, height);
    for (const Result& result : table.results) {
      if (bars_of(result) == 0) continue;
      svg.text({x.from - 10, y + bars_of(result) * bar / 2}, result.name, "ink", Align::end);
      const auto draw = [&](const std::string& name, double lead, const std::string& remark) {
        draw_bar(svg, x, y, bar - 2, result.floor_share() / lead,
                 Svg::series(index_in(names, name)));
        const double ms = result.timing.seconds * lead * 1e3;
        const char* style = remark.empty() ? "ink small strong" : "muted small";
        svg.text({x.to + 76, y + 5}, decimal(ms, ms < 10 ? 2 : 1) + " ms", style, Align::end);
        svg.text({right_edge, y + 5}, remark, style, Align::end);
        y += bar;
      };
      draw(names.front(), 1, "");
      for (const Rival& rival : result.rivals) {
        const double lead = result.lead_over(rival);
        if (is_sound_peer(rival)) draw(rival.name, lead, decimal(lead, 2) + "× ours");
      }
      y += gap;
    }
  }
  if (names.size() == 1) return {};
  svg.legend(Svg::top, names);
  return svg.finish(y + 12);
}

std::string draw_ladders(const Report& report) {
  if (report.ladders.empty()) return {};
  constexpr double row = 24;
  const Axis x{0, 1, 190, 560};
  Svg svg("The optimizations, one at a time",
          "Share of the machine's limit, geometric mean over the shapes. " + machine_text(report));
  double y = Svg::top;
  for (const Ladder& ladder : report.ladders) {
    y = draw_share_scale(svg, x, y, ladder.title, row * static_cast<double>(ladder.rungs.size()));
    for (std::size_t rung = 0; rung < ladder.rungs.size(); ++rung, y += row) {
      const Gain gain = gain_of(ladder, rung);
      const bool gains = gain.speedup > 1 + gain.noise;
      svg.text({x.from - 10, y + 9}, ladder.rungs[rung].name, "ink", Align::end);
      draw_bar(svg, x, y, 18, gain.floor_share, Svg::series(gains ? 0 : 2));
      svg.text({x.to + 52, y + 9}, whole_percent(gain.floor_share), "ink", Align::end);
      if (rung == 0) continue;
      svg.text({x.to + 72, y + 9}, decimal(gain.speedup, 2) + "×, " + gain.verdict(),
               gains ? "ink strong" : "muted");
    }
  }
  return svg.finish(y + 16);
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
