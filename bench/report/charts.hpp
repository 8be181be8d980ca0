// Results as pictures.
#pragma once

#include <string>
#include <vector>

#include "bench/report/report.hpp"

namespace tilefold::bench {

struct Chart {
  std::string file_name;
  std::string svg;
};

/// Those for which the report has data: roofline.svg, peers.svg, ladder.svg, and timeline.svg of
/// the last traced call.
std::vector<Chart> draw_charts(const Report& report);

}  // namespace tilefold::bench
