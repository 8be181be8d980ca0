// Results as plain text for a terminal.
#pragma once

#include <string>

#include "bench/report/report.hpp"

namespace tilefold::bench {

/// As in "3.14".
std::string decimal(double value, int decimals);
/// With at least three significant digits.
std::string significant(double value);
/// A share of 1, as in "85%".
std::string whole_percent(double share);

/// As in "AMD EPYC, avx512, 2 threads".
std::string machine_text(const Report& report);
std::string to_text(const Ceilings& ceilings);
std::string to_text(const Table& table);
std::string to_text(const Ladder& ladder);

}  // namespace tilefold::bench
