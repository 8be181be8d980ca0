// Text that came from a user's file: looking at it, and making it fit to show.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace tilefold::detail {

/// Valid UTF-8 on one line: control characters, direction overrides and stray bytes become \xNN.
std::string printable(std::string_view text);

/// A name for a message: printable, in single quotes, and cut short if it is absurdly long.
std::string quote(std::string_view text);

bool is_utf8(std::string_view text);

inline bool is_one_of(std::string_view text, std::initializer_list<std::string_view> choices) {
  return std::ranges::find(choices, text) != choices.end();
}

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

inline bool contains_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return contains(text, part); });
}

/// The parts of `text` between single spaces.
std::vector<std::string_view> words_of(std::string_view text);

inline bool has_word(std::string_view words, std::string_view word) {
  return std::ranges::count(words_of(words), word) > 0;
}

/// Only ASCII letters change.
std::string lower_case(std::string text);

}  // namespace tilefold::detail
