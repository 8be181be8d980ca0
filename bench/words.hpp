// Numbers and lists as text, for the benchmarks and the command alike.
#pragma once

#include <cmath>
#include <cstdint>
#include <iomanip>
#include <sstream>
#include <string>
#include <vector>

namespace tilefold::bench {

/// As in "3.14".
inline std::string fixed(double value, int decimals) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(decimals) << value;
  return text.str();
}

/// With at least three significant digits.
inline std::string significant(double value) {
  int decimals = 0;
  while (value > 0 && decimals < 8 && value < 99.95 / std::pow(10, decimals)) ++decimals;
  return fixed(value, decimals);
}

/// A share of 1, as in "85%".
inline std::string whole_percent(double share) { return fixed(share * 100, 0) + '%'; }

/// As in "1 token" and "2 tokens".
inline std::string counted(std::int64_t count, const std::string& noun) {
  return std::to_string(count) + ' ' + noun + (count == 1 ? "" : "s");
}

/// As in "a, b, c".
inline std::string joined(const std::vector<std::string>& words) {
  std::string text;
  for (const std::string& word : words) text += (text.empty() ? "" : ", ") + word;
  return text;
}

/// The `name` of each item.
template <typename Items>
std::vector<std::string> names_in(const Items& items) {
  std::vector<std::string> names;
  names.reserve(std::size(items));
  for (const auto& item : items) names.emplace_back(item.name);
  return names;
}

}  // namespace tilefold::bench
