#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace tilefold::detail {

using Json = nlohmann::json;

/// What a key means that the outermost object has twice.
enum class RepeatedKeys : bool { last_wins, refused };

/// Parses a JSON object, after a quick pass that holds it to the limits. It may start with a
/// byte-order mark. The NaN and Infinity that Python writes are read as null.
Json parse_json_object(std::string_view text, RepeatedKeys repeated = RepeatedKeys::last_wins);

/// The member of an object, or null if there is no such member or no object.
const Json& member(const Json& object, const std::string& key);
/// The same as text, which is empty for null. Throws if it is anything else.
std::string text_member(const Json& object, const std::string& key);

}  // namespace tilefold::detail
