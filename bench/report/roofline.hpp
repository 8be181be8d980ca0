// The roofline chart, for any machine that has peak rates and a memory bandwidth.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "bench/ceilings.hpp"

namespace tilefold::bench {

struct Roof {
  std::string name;
  double rate = 0;  ///< Operations per second.
};

struct Mark {
  Work work;  ///< Its operations and bytes must be positive.
  double seconds = 0;
  std::string series;
  std::string tooltip;
};

/// An SVG document, or nothing if there are no marks or no peaks. The first peak is drawn solid and
/// the others dashed. `bandwidth` is in bytes per second.
std::string draw_roofline(std::string_view subtitle, std::string_view x_label,
                          std::span<const Roof> peaks, double bandwidth,
                          std::span<const Mark> marks);

}  // namespace tilefold::bench
