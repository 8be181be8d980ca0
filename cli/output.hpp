// What subcommands print. Results go to stdout and progress to stderr. For text that came from a
// file see checkpoint/text.hpp, and for writing files checkpoint/atomic_file.hpp.
#pragma once

#include <chrono>
#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "bench/words.hpp"
#include "cli/command.hpp"

namespace tilefold::cli {

using bench::counted, bench::fixed, bench::joined, bench::names_in, bench::significant;
using Json = nlohmann::ordered_json;

/// Indented ASCII with a final newline. Bytes that are not UTF-8 become U+FFFD, and NaN null.
std::string json_text(const Json& document);
void print_json(const Json& document);

/// One line of a report: a label in a column of its own, then the text, made printable.
void print_field(std::string_view label, std::string_view text);

/// A share of 1 to three digits, as in "0.812%".
std::string percent(double share);
/// As in "423 MB".
std::string byte_size(std::int64_t bytes);

/// A bar on stderr if that is a terminal. Otherwise a line every few seconds of a long job.
class ProgressBar {
 public:
  ProgressBar(std::string label, const Common& common);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { clear(); }

  void update(std::int64_t done, std::int64_t total);
  /// Takes the bar off the screen until the next update, so that a line can be printed.
  void clear();

 private:
  std::string label_;
  bool quiet_;
  bool terminal_;
  int shown_percent_ = -1;
  std::chrono::steady_clock::time_point last_line_ = std::chrono::steady_clock::now();
};

}  // namespace tilefold::cli
