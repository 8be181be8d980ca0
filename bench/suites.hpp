// The suites of `tilefold bench`. Their code is in suites/.
#pragma once

#include <span>
#include <string_view>

#include "bench/runner.hpp"

namespace tilefold::bench {

struct Suite {
  std::string_view name;
  std::string_view summary;
  void (*run)(Runner& runner);
  bool by_default = false;
};

/// All but the custom one.
std::span<const Suite> suites();

/// Runs what `Settings::custom` describes.
void run_custom(Runner& runner);

}  // namespace tilefold::bench
