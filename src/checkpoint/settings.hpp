// A model's settings by name, from config.json or from GGUF's metadata.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace tilefold::detail {

/// A list of numbers has one for each layer. Null, and anything with more structure, is nothing.
using Setting = std::variant<std::monostate, bool, double, std::string, std::vector<double>>;
using SettingMap = std::map<std::string, Setting, std::less<>>;

/// The names that different models have for one setting.
using Spellings = std::span<const std::string_view>;

/// Shows how each interface supplies a setting such as "hidden_act=silu".
std::string supplying(std::string_view example);

struct Settings {
  SettingMap all;
  /// What replaces some of those in single layers.
  std::map<std::int64_t, SettingMap> by_layer = {};
};

/// The settings as one layer has them. One of the wrong type is an error, never absent.
class LayerSettings {
 public:
  /// `source` names the file in errors.
  LayerSettings(const Settings& settings, const SettingMap& supplied, std::int64_t layer,
                std::string_view source);

  /// Whether any of the names is there, even as null.
  bool mentions(Spellings names) const;
  std::optional<std::string> text(Spellings names) const;
  std::optional<bool> flag(Spellings names) const;
  std::optional<double> number(Spellings names) const;
  /// A whole number up to the most experts that a layer may have.
  std::optional<std::int64_t> count(Spellings names) const;

  /// The first setting that has a value, as in "'n_group' is 8". Empty if there is none.
  std::string quoted(Spellings names) const;
  /// The same for the first one whose name passes the test, and whose value may have an effect:
  /// not false, 0, 1 or "softmax", say.
  std::string first_with_effect(bool (*test)(std::string_view name)) const;

 private:
  const SettingMap::value_type* find(Spellings names) const;
  [[noreturn]] void fail_type(const SettingMap::value_type& entry, const char* expected) const;

  /// The supplied ones first, and then the layer's own.
  std::vector<const SettingMap*> maps_;
  std::int64_t layer_;
  std::string_view source_;
};

}  // namespace tilefold::detail
