#include "ascend/emit/manifest.hpp"

#include <bit>
#include <nlohmann/json.hpp>
#include <set>

namespace tilefold::ascend::detail {
namespace {

using ManifestJson = nlohmann::ordered_json;

constexpr std::array<std::string_view, 3> role_names = {"input", "output", "workspace"};
constexpr Index most_argument_bytes = Index{16} << 30;
constexpr Index most_blocks = 65535;

void require_keys(const ManifestJson& object, const std::set<std::string>& known) {
  if (!object.is_object()) fail("a JSON object is expected, not ", object.type_name());
  for (const auto& item : object.items()) {
    if (!known.contains(item.key())) fail("the key '", item.key(), "' is unknown");
  }
}

/// The JSON library's own message for a value of the wrong type does not name the key.
template <typename T>
T member(const ManifestJson& object, const char* key) try {
  return object.at(key).get<T>();
} catch (const ManifestJson::type_error& error) {
  fail("the value of '", key, "' is wrong: ", error.what());
}

template <typename T>
T member_or_default(const ManifestJson& object, const char* key) {
  return object.contains(key) ? member<T>(object, key) : T();
}

using Texts = std::vector<std::string>;

/// These become the names of files beside the manifest.
std::string plain_name(const ManifestJson& object, const char* key) {
  auto name = member<std::string>(object, key);
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.';
  };
  if (name.empty() || name[0] == '-' || !std::ranges::all_of(name, is_plain)) {
    fail("the name '", name, "' must be of letters, digits, '_', '-' and '.'");
  }
  return name;
}

std::vector<Index> sizes_within(const ManifestJson& json, Index limit, const std::string& what) {
  std::vector<Index> sizes;
  Index room = limit;
  if (!json.is_array()) fail(what, " is ", json.dump(), ", and must be a list");
  for (const ManifestJson& size : json) {
    if (!size.is_number_integer() || size < 1 || size > room) {
      fail(what, " is ", json.dump(), ", and must be positive integers with a product within ",
           limit);
    }
    room /= sizes.emplace_back(size);
  }
  return sizes;
}

Argument parse_argument(const ManifestJson& json) {
  Argument argument{plain_name(json, "name"), member<std::string>(json, "type")};
  const Index size = argument.element_bytes();
  if (json.contains("value")) {
    require_keys(json, {"name", "type", "value"});
    const ManifestJson& value = json.at("value");
    if (argument.type == "float32") {
      argument.scalar = std::bit_cast<std::uint32_t>(member<float>(json, "value"));
    } else if (argument.type.find("int") != std::string::npos && value.is_number_integer()) {
      argument.scalar = value.get<Index>();
    } else {
      fail("the scalar '", argument.name, "' must be an integer or a float32");
    }
    return argument;
  }
  require_keys(json, {"name", "type", "shape", "role", "atol", "rtol"});
  argument.shape = sizes_within(json.at("shape"), most_argument_bytes / size,
                                "the shape of '" + argument.name + "'");
  const auto* role = std::ranges::find(role_names, member<std::string>(json, "role"));
  if (role == role_names.end()) {
    fail("the role of '", argument.name, "' must be input, output or workspace");
  }
  argument.role = static_cast<Role>(role - role_names.begin());
  argument.atol = member_or_default<double>(json, "atol");
  argument.rtol = member_or_default<double>(json, "rtol");
  return argument;
}

ExchangePlan parse_exchange(const ManifestJson& json) {
  require_keys(json, {"ranks", "chunks", "chunk_rows", "depth", "steps"});
  const auto number = [&](const char* key) {
    return sizes_within(ManifestJson::array({json.at(key)}), most_argument_bytes,
                        concatenate("the exchange's '", key, "'"))[0];
  };
  return {number("ranks"), number("chunks"), number("chunk_rows"), number("depth"),
          member_or_default<Texts>(json, "steps")};
}

}  // namespace

std::size_t Manifest::place_of(const std::string& name) const {
  const auto found = std::ranges::find(arguments, name, &Argument::name);
  if (found == arguments.end()) fail(manifest_name, " has no argument '", name, "'");
  return found - arguments.begin();
}

Index Argument::element_bytes() const {
  if (type == "int8" || type == "uint8") return 1;
  if (type == "int16" || type == "float16" || type == "bfloat16") return 2;
  if (type == "int32" || type == "float32") return 4;
  if (type == "int64") return 8;
  fail("'", name, "' has the type '", type,
       "', and must be int8, uint8, int16, int32, int64, float16, bfloat16 or float32");
}

Index Argument::elements() const {
  Index product = 1;
  for (const Index size : shape) product *= size;
  return product;
}

std::string to_json(const Manifest& manifest) {
  ManifestJson head = {{"description", manifest.description},
                       {"source", manifest.source},
                       {"entry", manifest.entry},
                       {"chip", manifest.chip},
                       {"target", manifest.target},
                       {"grid", manifest.grid},
                       {"flags", manifest.flags}};
  if (!manifest.notes.empty()) head["notes"] = manifest.notes;
  std::string text = "{\n";
  for (const auto& item : head.items()) {
    text += concatenate("  \"", item.key(), "\": ", item.value().dump(), ",\n");
  }
  if (const auto& it = manifest.exchange) {
    text += concatenate(R"(  "exchange": {"ranks":)", it->ranks, R"(,"chunks":)", it->chunks,
                        R"(,"chunk_rows":)", it->chunk_rows, R"(,"depth":)", it->depth,
                        R"(,"steps":[)");
    for (const std::string& step : it->steps) {
      text += (text.back() == '[' ? "\n    " : ",\n    ") + ManifestJson(step).dump();
    }
    text += "\n  ]},\n";
  }
  text += "  \"arguments\": [";
  for (const Argument& argument : manifest.arguments) {
    ManifestJson json = {{"name", argument.name},
                         {"type", argument.type},
                         {"shape", argument.shape},
                         {"role", role_names.at(static_cast<std::size_t>(argument.role))}};
    if (argument.scalar) {
      json = {{"name", argument.name}, {"type", argument.type}, {"value", Index(*argument.scalar)}};
    }
    if (argument.atol != 0) json["atol"] = argument.atol;
    if (argument.rtol != 0) json["rtol"] = argument.rtol;
    text += (text.back() == '[' ? "\n    " : ",\n    ") + json.dump();
  }
  return text + "\n  ]\n}\n";
}

Manifest parse_manifest(std::string_view text) try {
  const ManifestJson json = ManifestJson::parse(text);
  require_keys(json, {"description", "source", "entry", "chip", "target", "grid", "flags",
                      "arguments", "notes", "exchange"});
  Manifest manifest{.source = plain_name(json, "source"),
                    .entry = plain_name(json, "entry"),
                    .description = member_or_default<std::string>(json, "description"),
                    .chip = member<std::string>(json, "chip"),
                    .target = plain_name(json, "target"),
                    .flags = member<Texts>(json, "flags"),
                    .arguments = {},
                    .notes = member_or_default<Texts>(json, "notes")};
  if (json.contains("exchange")) manifest.exchange = parse_exchange(json.at("exchange"));
  const std::vector<Index> grid = sizes_within(json.at("grid"), most_blocks, "the grid");
  if (grid.size() != manifest.grid.size()) fail("the grid must have three sizes");
  std::ranges::copy(grid, manifest.grid.begin());
  std::set<std::string> names;
  for (const ManifestJson& each : member<std::vector<ManifestJson>>(json, "arguments")) {
    const std::string& name = manifest.arguments.emplace_back(parse_argument(each)).name;
    if (!names.insert(name).second) fail("two arguments are named '", name, "'");
  }
  return manifest;
} catch (const std::exception& error) {
  fail(manifest_name, ": ", error.what());
}

}  // namespace tilefold::ascend::detail
