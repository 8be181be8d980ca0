// Times a layer, and sets that beside the least time that this machine allows.
#pragma once

#include "cli/output.hpp"
#include "cli/run/check.hpp"

namespace tilefold::cli {

struct Floor {
  double seconds = 0;
  bool memory_bound = false;
  double operations = 0;
  double operations_per_second = 0;
  double bytes_per_second = 0;
};

struct Speed {
  bench::Timing timing;
  /// The probes see one process, so a layer on several ranks has none.
  std::optional<Floor> floor = {};
  std::vector<std::string> notes = {};
};

Speed measure(std::span<const Pass> passes, const View& x, double seconds);

void print_speed(const Speed& speed, std::int64_t tokens);
Json to_json(const Speed& speed);

}  // namespace tilefold::cli
