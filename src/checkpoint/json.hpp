#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace tilefold::detail {

using Json = nlohmann::json;

/// What a key means that the outermost object has twice.
enum class RepeatedKeys : bool { last_wins, refused };

/// A parsed JSON object. A Json takes memory to destroy itself, and so ends the process if there is
/// none. This takes none.
class JsonDocument {
 public:
  /// Parses after a quick pass that holds the text to the limits. It may start with a byte-order
  /// mark. The NaN and Infinity that Python writes are read as null.
  explicit JsonDocument(std::string_view text, RepeatedKeys repeated = RepeatedKeys::last_wins);

  const Json& operator*() const { return root_.value; }
  const Json* operator->() const { return &root_.value; }

 private:
  struct Root {
    Root() = default;
    Root(const Root&) = delete;
    Root& operator=(const Root&) = delete;
    ~Root();

    Json value = nullptr;
  };

  Root root_;
};

/// A value for a message.
std::string quote_json(const Json& value);

/// The member of an object, or null if there is no such member or no object.
const Json& member(const Json& object, const std::string& key);
/// The same as text, which is empty for null. Throws if it is anything else.
std::string text_member(const Json& object, const std::string& key);

}  // namespace tilefold::detail
