#include "checkpoint/json.hpp"

#include <sstream>

#include "checkpoint/limits.hpp"
#include "checkpoint/text.hpp"
#include "support/fail.hpp"

namespace tilefold::detail {
namespace {

/// The position of the quote that ends the string at `start`, or one beyond the text.
std::size_t end_of_string(std::string_view text, std::size_t start) {
  std::size_t at = start + 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return at;
}

struct Screened {
  /// With null for each of Python's extra constants.
  std::string text;
  /// Of the outermost object.
  std::size_t keys = 0;
};

/// Checks the limits.
Screened screen(std::string_view text) {
  Screened screened;
  std::size_t copied = 0;
  std::int64_t depth = 0;
  std::int64_t values = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char next = text[at];
    if (next == '"') at = end_of_string(text, at);
    if (next == '\0') fail("not valid JSON: it holds a zero byte");
    if (next == '{' || next == '[') ++depth;
    if (next == '}' || next == ']') --depth;
    if (next == '{' || next == '[' || next == ',') ++values;
    if (next == ':' && depth == 1) ++screened.keys;
    if (depth > limits::nesting) fail("JSON is nested deeper than the limit of ", limits::nesting);
    if (values > limits::json_values) {
      fail("JSON has more values than the limit of ", limits::json_values);
    }
    if (next != 'N' && next != 'I' && next != '-') continue;
    for (const std::string_view constant : {"NaN", "Infinity", "-Infinity"}) {
      if (!text.substr(at).starts_with(constant)) continue;
      screened.text.append(text.substr(copied, at - copied)).append("null");
      copied = at + constant.size();
      at = copied - 1;
      break;
    }
  }
  screened.text.append(text.substr(copied));
  return screened;
}

/// Empties a value from its leaves up. `screen` has bounded the depth.
void dismantle(Json& value) noexcept {
  if (auto* elements = value.get_ptr<Json::array_t*>()) {
    for (Json& element : *elements) dismantle(element);
    elements->clear();
  } else if (auto* members = value.get_ptr<Json::object_t*>()) {
    for (auto& entry : *members) dismantle(entry.second);
    members->clear();
  }
}

}  // namespace

JsonDocument::Root::~Root() { dismantle(value); }

JsonDocument::JsonDocument(std::string_view text, RepeatedKeys repeated) {
  constexpr std::size_t longest_cause = 200;
  if (std::ssize(text) > limits::header_bytes) {
    fail("JSON of ", text.size(), " bytes is over the limit of ", limits::header_bytes);
  }
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    fail("the file is UTF-16 or UTF-32 text: save it as UTF-8");
  }
  Screened screened = screen(text);
  std::istringstream stream(std::move(screened.text));
  Json& document = root_.value;
  try {
    stream >> document;  // in place, so that a part of it is dismantled too
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    fail("not valid JSON: ", printable(cause.substr(cause.find(' ') + 1, longest_cause)));
  }
  stream.clear();
  if (!(stream >> std::ws).eof()) fail("not valid JSON: there is more text after its end");
  if (!document.is_object()) fail("expected a JSON object, found ", document.type_name());
  if (repeated == RepeatedKeys::refused && document.size() != screened.keys) {
    fail("the header is inconsistent: a name occurs twice");
  }
}

std::string quote_json(const Json& value) {
  return quote(value.is_string() ? value.get<std::string>() : value.dump());
}

std::string text_member(const Json& object, const std::string& key) {
  const Json& value = member(object, key);
  if (value.is_null()) return "";
  if (!value.is_string()) fail(key, " must be a string, not ", quote_json(value));
  return value.get<std::string>();
}

const Json& member(const Json& object, const std::string& key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

}  // namespace tilefold::detail
