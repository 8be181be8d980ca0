// Both axes hold base-10 logarithms.
#include "bench/report/present.hpp"

#include <algorithm>
#include <cmath>

#include "bench/report/svg.hpp"

namespace tilefold::bench {
namespace {

struct RateUnit {
  const char* name;
  double factor;
};

Point place_of(const Mark& mark) {
  return {std::log10(mark.work.operations / mark.work.bytes),
          std::log10(mark.work.operations / mark.seconds)};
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

void draw_log_grid(Svg& svg, const Axis& x, const Axis& y, const RateUnit& unit,
                   std::string_view x_label) {
  const auto name = [](double number) {
    return fixed(number, std::max(0, static_cast<int>(std::ceil(-std::log10(number) - 0.01))));
  };
  for (const double number : round_numbers(x, {1})) {
    const double at = x(std::log10(number));
    svg.line({at, y.from}, {at, y.to}, "grid");
    svg.text({at, y.from + 14}, name(number), "muted", Align::middle);
  }
  for (const double number : round_numbers(y, {1, 2, 5})) {
    const double at = y(std::log10(number));
    svg.line({x.from, at}, {x.to, at}, "grid");
    svg.text({x.from - 8, at}, name(number / unit.factor), "muted", Align::end);
  }
  svg.line({x.from, y.from}, {x.to, y.from}, "axis");
  svg.text({x.from - 8, y.to - 12}, unit.name, "muted", Align::end);
  svg.text({(x.from + x.to) / 2, y.from + 34}, x_label, "muted", Align::middle);
}

void draw_slope(Svg& svg, const Axis& x, const Axis& y, double bandwidth, double top) {
  const double slope = std::log10(bandwidth);
  const double start = std::max(x.low, y.low - slope);
  svg.line({x(start), y(slope + start)}, {x(top - slope), y(top)}, "roof");
  const double along = start + (top - slope - start) * 0.7;
  svg.text({x(along) - 12, y(slope + along) - 4}, "memory, " + fixed(bandwidth / 1e9, 0) + " GB/s",
           "ink", Align::end);
}

/// The names stand in the margin, where no mark can hide them, and keep clear of each other.
void draw_peaks(Svg& svg, const Axis& x, const Axis& y, std::span<const Roof> peaks,
                double bandwidth, const RateUnit& unit) {
  std::vector<Roof> falling(peaks.begin(), peaks.end());
  std::ranges::sort(falling, std::greater{}, &Roof::rate);
  double name_y = 0;
  for (const Roof& peak : falling) {
    const double level = y(std::log10(peak.rate));
    svg.line({x(std::log10(peak.rate / bandwidth)), level}, {x.to, level},
             peak.name == peaks.front().name ? "roof" : "dashed");
    name_y = std::max(level, name_y + 15);
    svg.text({x.to + 8, name_y}, peak.name + ", " + significant(peak.rate / unit.factor));
  }
}

}  // namespace

std::string draw_roofline(std::string_view subtitle, std::string_view x_label,
                          std::span<const Roof> peaks, double bandwidth,
                          std::span<const Mark> marks) {
  if (marks.empty() || peaks.empty()) return {};
  const double top = std::log10(std::ranges::max_element(peaks, {}, &Roof::rate)->rate);
  const double ridge = top - std::log10(bandwidth);
  const RateUnit unit = top < 13 ? RateUnit{"Gop/s", 1e9} : RateUnit{"Top/s", 1e12};
  Axis x{ridge - 1.2, ridge + 1, 68, Svg::right - 104};
  Axis y{top - 1.2, top + 0.1, 440, Svg::top + 24};
  for (const Mark& mark : marks) {
    const Point place = place_of(mark);
    x = {std::min(x.low, place.x - 0.2), std::max(x.high, place.x + 0.2), x.from, x.to};
    y = {std::min(y.low, place.y - 0.1), std::max(y.high, place.y + 0.1), y.from, y.to};
  }
  Svg svg("Roofline", subtitle);
  draw_log_grid(svg, x, y, unit, x_label);
  draw_slope(svg, x, y, bandwidth, top);
  draw_peaks(svg, x, y, peaks, bandwidth, unit);
  std::vector<std::string> series;
  for (const Mark& mark : marks) {
    const Point place = place_of(mark);
    svg.dot({x(place.x), y(place.y)}, Svg::series(index_in(series, mark.series)), mark.tooltip);
  }
  return svg.finish(svg.legend(y.from + 52, series) + 16);
}

}  // namespace tilefold::bench
