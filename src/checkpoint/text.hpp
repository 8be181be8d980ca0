// Text that came from a user's file, made fit to show.
#pragma once

#include <string>
#include <string_view>

namespace tilefold::detail {

/// Valid UTF-8 on one line: control characters, direction overrides and stray bytes become \xNN.
std::string printable(std::string_view text);

/// A name for a message: printable, in single quotes, and cut short if it is absurdly long.
std::string quote(std::string_view text);

bool is_utf8(std::string_view text);

}  // namespace tilefold::detail
