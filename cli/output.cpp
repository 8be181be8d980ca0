#include "cli/output.hpp"

#include <unistd.h>

#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

#include "checkpoint/text.hpp"

namespace tilefold::cli {

std::string json_text(const Json& document) {
  return document.dump(2, ' ', true, Json::error_handler_t::replace) + '\n';
}

void print_json(const Json& document) { std::cout << json_text(document); }

void print_field(std::string_view label, std::string_view text) {
  std::cout << std::left << std::setw(12) << label << ' ' << detail::printable(text) << '\n'
            << std::flush;
}

std::string percent(double share) { return significant(share * 100) + '%'; }

std::string byte_size(std::int64_t bytes) {
  if (bytes < 1000) return std::to_string(bytes) + " B";
  auto size = static_cast<double>(bytes) / 1000;
  std::string_view prefixes = "kMGTPE";
  while (size >= 999.5) {
    size /= 1000;
    prefixes.remove_prefix(1);
  }
  return significant(size) + ' ' + prefixes.front() + 'B';
}

ProgressBar::ProgressBar(std::string label, const Common& common)
    : label_(std::move(label)), quiet_(common.quiet), terminal_(isatty(STDERR_FILENO) != 0) {}

void ProgressBar::update(std::int64_t done, std::int64_t total) {
  constexpr int width = 40;
  constexpr std::chrono::seconds line_interval(5);
  if (quiet_ || total <= 0) return;
  const auto share = static_cast<int>(100.0 * static_cast<double>(std::min(done, total)) /
                                      static_cast<double>(total));
  if (!terminal_) {
    const auto now = std::chrono::steady_clock::now();
    if (now - last_line_ < line_interval) return;
    last_line_ = now;
    std::cerr << label_ << ": " << share << "%\n";
  } else if (share != shown_percent_) {
    shown_percent_ = share;
    std::string bar(share * width / 100, '#');
    bar.resize(width, '.');
    std::cerr << '\r' + label_ + " [" + bar + "] " + std::to_string(share) + '%';
  }
}

void ProgressBar::clear() {
  if (shown_percent_ >= 0) std::cerr << "\r\x1b[K";
  shown_percent_ = -1;
}

}  // namespace tilefold::cli
