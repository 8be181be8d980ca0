#pragma once

#include <sstream>

#include "tilefold/error.hpp"

namespace tilefold::detail {

/// The parts in a row. One with a `to_string` of its own, such as a Shape or a Format, is printed
/// through it.
template <typename... Parts>
std::string concatenate(const Parts&... parts) {
  std::ostringstream text;
  const auto print = [&text](const auto& part) {
    if constexpr (requires { to_string(part); }) {
      text << to_string(part);
    } else {
      text << part;
    }
  };
  (print(parts), ...);
  return text.str();
}

/// Throws an Error with that text.
template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(concatenate(parts...));
}

}  // namespace tilefold::detail
