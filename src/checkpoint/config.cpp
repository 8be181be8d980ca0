#include "checkpoint/config.hpp"

#include <algorithm>
#include <cstdlib>

#include "checkpoint/json.hpp"

namespace tilefold::detail {
namespace {

constexpr std::string_view type_key[] = {"model_type"};

Setting setting_of(const Json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number()) return value.get<double>();
  if (value.is_string()) return value.get<std::string>();
  if (!value.is_array()) return {};
  std::vector<double> numbers;
  for (const Json& each : value) {
    if (!each.is_number() && !each.is_null()) return {};
    numbers.push_back(each.is_null() ? 0 : each.get<double>());
  }
  return numbers;
}

/// What `map` has a value for already is kept.
void add_settings(const Json& object, SettingMap& map) {
  if (!object.is_object()) return;
  for (const auto& item : object.items()) {
    Setting& kept = map[item.key()];
    if (std::holds_alternative<std::monostate>(kept)) kept = setting_of(item.value());
  }
}

Settings settings_of(const Json& object) {
  Settings settings;
  add_settings(object, settings.all);
  const Json& layers = member(object, "per_layer_config");
  if (!layers.is_object()) return settings;
  for (const auto& item : layers.items()) {
    add_settings(item.value(), settings.by_layer[std::strtoll(item.key().c_str(), nullptr, 10)]);
  }
  return settings;
}

}  // namespace

LayerSettings Config::settings(Tower tower, std::int64_t layer) const {
  const Settings& own = towers.at(static_cast<std::size_t>(tower));
  return {own.all.empty() ? towers.front() : own, supplied, layer, source};
}

std::string Config::type_of(Tower tower) const {
  return settings(tower, 0).text(type_key).value_or("");
}

void Config::supply(const std::map<std::string, std::string>& values) {
  for (const auto& [key, text] : values) {
    const Json value = Json::parse(text, nullptr, false);
    supplied[key] = value.is_discarded() ? text : setting_of(value);
    for (Settings& tower : towers) {
      tower.all.erase(key);
      for (auto& layer : tower.by_layer) layer.second.erase(key);
    }
  }
  if (supplied.contains("model_type")) model_type = type_of(Tower::language);
}

Config parse_config(std::string_view file) {
  const JsonDocument document(file);
  const Json& root = *document;
  Config config;
  // A model that also sees or hears keeps the settings of its language model in text_config.
  const Json& text = member(root, "text_config");
  config.towers = {settings_of(text.is_object() ? text : root),
                   settings_of(member(root, "vision_config")),
                   settings_of(member(root, "audio_config"))};
  add_settings(root, config.towers.front().all);
  config.outer_model_type = text_member(root, "model_type");
  config.model_type = text_member(text, "model_type");
  if (config.model_type.empty()) config.model_type = config.outer_model_type;
  return config;
}

Config config_from_gguf(const GgufMetadata& metadata) {
  Config config;
  if (const auto* name = find_value<std::string>(metadata, "general.architecture")) {
    config.model_type = *name;
  }
  config.outer_model_type = config.model_type;
  SettingMap& settings = config.towers.front().all;
  const std::string prefix = config.model_type + '.';
  for (const auto& [key, value] : metadata) {
    if (!key.starts_with(prefix)) continue;
    settings[key.substr(prefix.size())] =
        std::visit([](const auto& held) { return Setting(held); }, value);
  }
  settings["model_type"] = config.model_type;
  return config;
}

}  // namespace tilefold::detail
