#pragma once

#include <sstream>

#include "tilefold/error.hpp"

namespace tilefold::detail {

/// Throws an Error whose message is the parts in a row. A part with a `to_string` of its own, such
/// as a Shape or a Format, is printed through it.
template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::ostringstream message;
  const auto print = [&message](const auto& part) {
    if constexpr (requires { to_string(part); }) {
      message << to_string(part);
    } else {
      message << part;
    }
  };
  (print(parts), ...);
  throw Error(message.str());
}

}  // namespace tilefold::detail
