// The spellings of the public enumerations.
#include <array>
#include <string>

#include "support/fail.hpp"
#include "tilefold/tilefold.hpp"

namespace tilefold {
namespace {

constexpr auto format_names = [] {
  std::array<const char*, formats().size()> names{};
  for (const Format format : formats()) names[std::size_t(format)] = traits(format).name;
  return names;
}();
constexpr std::array isa_names = {"portable",    "avx2", "avx2_vnni", "avx512",
                                  "avx512_bf16", "neon", "amx",       "avx512_vbmi"};
constexpr std::array scale_rule_names = {"floor", "ceil", "rceil", "even", "search"};
constexpr std::array gated_names = {"none", "halves", "interleaved"};
constexpr std::array activation_names = {"none",           "relu",          "gelu",  "gelu_tanh",
                                         "silu",           "swiglu",        "geglu", "geglu_tanh",
                                         "swiglu_clamped", "swiglu_capped", "relu2"};
constexpr std::array scores_names = {"softmax", "sigmoid", "sqrt_softplus"};
constexpr std::array input_format_names = {"precise", "per_token",  "bfloat16",
                                           "mxfp4",   "mxfp8_e4m3", "mxfp8_e5m2"};

template <typename Enum>
std::string_view name_of(Enum value, std::span<const char* const> names) {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? names[index] : "invalid";
}

template <typename Enum>
Enum parse(std::string_view text, std::span<const char* const> names, const char* what) {
  std::string known;
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (text == names[i]) return static_cast<Enum>(i);
    known.append(i == 0 ? "" : ", ").append(names[i]);
  }
  detail::fail("unknown ", what, " '", text, "'; expected one of ", known);
}

}  // namespace

std::string_view version() { return TILEFOLD_VERSION; }

std::string_view to_string(Format format) { return name_of(format, format_names); }
std::string_view to_string(Isa isa) { return name_of(isa, isa_names); }
std::string_view to_string(ScaleRule rule) { return name_of(rule, scale_rule_names); }
std::string_view to_string(Gated gated) { return name_of(gated, gated_names); }
std::string_view to_string(ActivationKind kind) { return name_of(kind, activation_names); }
std::string_view to_string(Scores scores) { return name_of(scores, scores_names); }
std::string_view to_string(InputFormat format) { return name_of(format, input_format_names); }

Format parse_format(std::string_view name) { return parse<Format>(name, format_names, "format"); }
Isa parse_isa(std::string_view name) { return parse<Isa>(name, isa_names, "instruction set"); }
Gated parse_gated(std::string_view name) { return parse<Gated>(name, gated_names, "gated layout"); }

ScaleRule parse_scale_rule(std::string_view name) {
  return parse<ScaleRule>(name, scale_rule_names, "scale rule");
}

ActivationKind parse_activation(std::string_view name) {
  return parse<ActivationKind>(name, activation_names, "activation");
}

Scores parse_scores(std::string_view name) { return parse<Scores>(name, scores_names, "scores"); }

InputFormat parse_input_format(std::string_view name) {
  return parse<InputFormat>(name, input_format_names, "input format");
}

}  // namespace tilefold
