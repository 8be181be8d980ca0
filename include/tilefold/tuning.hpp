// Instruments for measuring the kernels. No switch here changes a bit of any result.
#pragma once

#include <chrono>
#include <cstdint>

namespace tilefold {

/// How work is shared out when the output is quantized, which needs whole rows.
enum class RowSchedule : std::uint8_t {
  automatic,
  row_blocks,     ///< One worker computes all the columns of its rows, then quantizes them.
  split_columns,  ///< Workers share the columns; a second parallel phase quantizes the rows.
};

/// The optimizations, each of which can be switched off to measure its worth.
struct Tuning {
  bool double_buffering = true;    ///< Fetch the next piece of the weights during this one.
  bool sliding_window = true;      ///< Walk every other row block backwards along N.
  bool tail_balance = true;        ///< Split the last tiles, and even out thin edges.
  bool early_write_out = true;     ///< Run the epilogue on each panel while it is in cache.
  bool bank_aware_buffers = true;  ///< Pad buffer strides so that rows use different cache sets.
  bool merged_scale_loads = true;  ///< Read by `pack`: store MX scales among their elements.
  bool resident_a = true;          ///< Give workers consecutive tiles, so that A stays in cache.
  bool fold = true;                ///< Read by `pack`: fold MXFP4 scales into the elements.
  bool work_stealing = true;       ///< Let a worker that has finished take the others' tiles.
  RowSchedule row_schedule = RowSchedule::automatic;
};

/// One piece of work that a worker has finished.
struct TraceEvent {
  const char* phase = "";  ///< A string literal, such as "encode", "multiply" or "finish".
  int worker = 0;
  std::int64_t group = 0;
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  std::int64_t first_column = 0;
  std::int64_t columns = 0;
  std::chrono::steady_clock::time_point begin;
  std::chrono::steady_clock::time_point end;
  /// In the phase "multiply": the kernel, which is "int8", "mx", "amx", "scaled", "bfloat16" or
  /// "float32"; whether the rows shared an expanded copy of the weights; and whether any sum had to
  /// stop for a scale along K, as one of folded MXFP4 does not.
  const char* kernel = "";
  bool expanded = false;
  bool stepwise = false;
  /// Whether any rows had so many large values that a slower tile took them whole.
  bool widened = false;
};

}  // namespace tilefold
