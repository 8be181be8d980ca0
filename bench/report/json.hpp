// Results as JSON. Times are in seconds and rates per second.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>

#include "bench/report/report.hpp"

namespace tilefold::bench {

/// Everything but the traces.
nlohmann::ordered_json report_json(const Report& report);

/// The trace event format of Chrome and Perfetto: a process for each call, which starts at time
/// zero, and a thread for each worker.
nlohmann::ordered_json trace_json(std::span<const Trace> traces);

}  // namespace tilefold::bench
