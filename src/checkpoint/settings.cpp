#include "checkpoint/settings.hpp"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "checkpoint/text.hpp"
#include "support/fail.hpp"
#include "tilefold/matmul.hpp"

namespace tilefold::detail {
namespace {

std::string shown(const Setting& value) {
  constexpr std::size_t most_shown = 4;
  std::ostringstream text;
  if (const auto* flag = std::get_if<bool>(&value)) text << std::boolalpha << *flag;
  if (const auto* number = std::get_if<double>(&value)) text << *number;
  if (const auto* word = std::get_if<std::string>(&value)) text << quote(*word);
  if (const auto* list = std::get_if<std::vector<double>>(&value)) {
    text << '[';
    for (std::size_t i = 0; i < std::min(list->size(), most_shown); ++i) {
      text << (i == 0 ? "" : ", ") << (*list)[i];
    }
    text << (list->size() > most_shown ? ", ...]" : "]");
  }
  return text.str();
}

std::string shown(const SettingMap::value_type& entry) {
  return quote(entry.first) + " is " + shown(entry.second);
}

bool has_effect(const Setting& value) {
  const auto matters = [](double number) { return number != 0 && number != 1; };
  if (const auto* flag = std::get_if<bool>(&value)) return *flag;
  if (const auto* number = std::get_if<double>(&value)) return matters(*number);
  if (const auto* word = std::get_if<std::string>(&value)) {
    return !is_one_of(*word, {"", "softmax", "greedy", "topk"});
  }
  const auto* list = std::get_if<std::vector<double>>(&value);
  return list != nullptr && std::ranges::any_of(*list, matters);
}

}  // namespace

std::string supplying(std::string_view example) {
  const std::size_t equals = example.find('=');
  return concatenate("--set ", example, " or Checkpoint's settings={\"", example.substr(0, equals),
                     "\": \"", example.substr(equals + 1), "\"}");
}

LayerSettings::LayerSettings(const Settings& settings, const SettingMap& supplied,
                             std::int64_t layer, std::string_view source)
    : maps_{&supplied}, layer_(layer), source_(source) {
  const auto own = settings.by_layer.find(layer);
  if (own != settings.by_layer.end()) maps_.push_back(&own->second);
  maps_.push_back(&settings.all);
}

const SettingMap::value_type* LayerSettings::find(Spellings names) const {
  for (const SettingMap* map : maps_) {
    for (const std::string_view name : names) {
      const auto found = map->find(name);
      if (found != map->end() && !std::holds_alternative<std::monostate>(found->second)) {
        return &*found;
      }
    }
  }
  return nullptr;
}

void LayerSettings::fail_type(const SettingMap::value_type& entry, const char* expected) const {
  fail(quote(source_), ": ", entry.first, " must be ", expected, ", not ", shown(entry.second));
}

bool LayerSettings::mentions(Spellings names) const {
  return find(names) != nullptr ||
         std::ranges::any_of(names, [this](auto name) { return maps_.back()->contains(name); });
}

std::optional<std::string> LayerSettings::text(Spellings names) const {
  const auto* entry = find(names);
  if (entry == nullptr) return std::nullopt;
  if (const auto* word = std::get_if<std::string>(&entry->second)) return *word;
  fail_type(*entry, "a string");
}

std::optional<bool> LayerSettings::flag(Spellings names) const {
  const auto* entry = find(names);
  if (entry == nullptr) return std::nullopt;
  if (const auto* flag = std::get_if<bool>(&entry->second)) return *flag;
  const auto* number = std::get_if<double>(&entry->second);
  if (number != nullptr && (*number == 0 || *number == 1)) return *number == 1;
  fail_type(*entry, "true or false");
}

std::optional<double> LayerSettings::number(Spellings names) const {
  const auto* entry = find(names);
  if (entry == nullptr) return std::nullopt;
  if (const auto* number = std::get_if<double>(&entry->second)) return *number;
  const auto* list = std::get_if<std::vector<double>>(&entry->second);
  if (list != nullptr && list->empty()) return std::nullopt;
  if (list != nullptr && layer_ < std::ssize(*list)) return (*list)[layer_];
  fail_type(*entry, "a number, or one for each layer");
}

std::optional<std::int64_t> LayerSettings::count(Spellings names) const {
  const std::optional<double> value = number(names);
  if (!value) return std::nullopt;
  if (!(*value >= 0 && *value <= max_groups) || *value != std::floor(*value)) {
    fail_type(*find(names), ("a whole number up to " + std::to_string(max_groups)).c_str());
  }
  return static_cast<std::int64_t>(*value);
}

std::string LayerSettings::quoted(Spellings names) const {
  const auto* entry = find(names);
  return entry == nullptr ? "" : shown(*entry);
}

std::string LayerSettings::first_with_effect(bool (*test)(std::string_view)) const {
  for (const SettingMap* map : maps_) {
    for (const auto& entry : *map) {
      if (test(entry.first) && has_effect(entry.second)) return shown(entry);
    }
  }
  return "";
}

}  // namespace tilefold::detail
