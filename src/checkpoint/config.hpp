// What config.json or GGUF's metadata say. The tensors themselves decide shapes and formats, so any
// checkpoint but GPTQ and AWQ loads without settings.
#pragma once

#include <array>
#include <compare>
#include <map>
#include <set>
#include <string>

#include "checkpoint/gguf.hpp"
#include "checkpoint/settings.hpp"
#include "tilefold/quantize.hpp"

namespace tilefold::detail {

/// The parts of a model that have settings of their own.
enum class Tower : std::uint8_t { language, vision, audio };

/// The weights that share a scale. 0 stands for all the rows, or all the columns.
struct ScaleBlock {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  auto operator<=>(const ScaleBlock&) const = default;
};

struct IntegerScheme {
  std::int64_t bits = 0;
  bool symmetric = true;
  auto operator<=>(const IntegerScheme&) const = default;
};

/// How a `qweight` is packed.
enum class Layout : std::uint8_t { none, gptq, awq };

/// Empty text stands for a setting that is not given.
struct Config {
  /// The file, for messages.
  std::string source;
  /// Of the language model, and of the whole if that also sees or hears.
  std::string model_type;
  std::string outer_model_type;
  std::array<Settings, 3> towers;
  /// The caller's, which replace those of every tower and layer.
  SettingMap supplied;

  std::string quant_method;
  /// Unless empty, why no tensor may be taken at face value.
  std::string refusal;
  /// Each module has one of each of these. Which one, its tensors tell.
  std::set<IntegerScheme> integers;
  std::set<std::int64_t> float_bits;
  std::set<ScaleBlock> scale_blocks;
  /// Whether 4-bit codes in words are in two's complement. If it is empty, none are.
  std::set<bool> signed_codes;
  Layout layout = Layout::none;
  /// Whether the words of AWQ and Quark hold their values in the order 0, 2, 4, 6, 1, 3, 5, 7.
  bool reordered_words = true;
  /// Whether the columns of a group may be scattered, as an index for each then says.
  bool activation_order = false;
  /// GPTQ's first version.
  bool zero_points_less_one = false;
  ScaleRule scale_rule = ScaleRule::floor;
  /// msModelSlim's scheme for each tensor.
  std::map<std::string, std::string> tensor_schemes;

  /// A tower without settings of its own has those of the language model.
  LayerSettings settings(Tower tower, std::int64_t layer) const;
  std::string type_of(Tower tower) const;
  /// Each value is JSON, or else plain text.
  void supply(const std::map<std::string, std::string>& values);
};

/// These leave the quantization to `Declarations`.
Config parse_config(std::string_view file);
Config config_from_gguf(const GgufMetadata& metadata);

}  // namespace tilefold::detail
