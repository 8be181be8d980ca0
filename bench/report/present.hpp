// A Report as text for a terminal, as JSON and as pictures.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>

#include "bench/report/report.hpp"
#include "bench/words.hpp"

namespace tilefold::bench {

/// As in "AMD EPYC, avx512, 2 threads".
std::string machine_text(const Report& report);
std::string to_text(const Ceilings& ceilings);
std::string to_text(const Table& table);
std::string to_text(const Ladder& ladder);

/// Everything but the traces. Times are in seconds and rates per second.
nlohmann::ordered_json report_json(const Report& report);

/// The trace event format of Chrome and Perfetto: a process for each call, which starts at time
/// zero, and a thread for each worker.
nlohmann::ordered_json trace_json(std::span<const Trace> traces);

struct Chart {
  std::string file_name;
  std::string svg;
};

/// Those for which the report has data: roofline.svg, peers.svg, ladder.svg, and timeline.svg of
/// the last traced call.
std::vector<Chart> draw_charts(const Report& report);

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
