// The types of weights that the plug-in multiplies, by ggml's names for them.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>

#include "tilefold/format.hpp"

namespace tilefold::ggml {

/// In lower case, in the order of the formats. It is empty for a format that ggml does not have.
inline constexpr auto type_names = [] {
  std::array<std::string_view, formats().size()> names{};
  for (const Format format : formats()) {
    const std::string_view name = traits(format).name;
    if (is_blocks(format))
      names[std::size_t(format)] = name.substr(name.starts_with("ggml_") ? 5 : 0);
  }
  names[std::size_t(Format::float32)] = "f32";
  names[std::size_t(Format::float16)] = "f16";
  names[std::size_t(Format::bfloat16)] = "bf16";
  return names;
}();

/// The format of a type, as ggml spells it ("q4_K") or as GGUF does ("Q4_K").
constexpr std::optional<Format> format_named(std::string_view name) {
  const auto lower = [](char c) { return c >= 'A' && c <= 'Z' ? char(c - 'A' + 'a') : c; };
  for (std::size_t i = 0; i < type_names.size() && !name.empty(); ++i) {
    if (std::ranges::equal(name, type_names[i], {}, lower)) return Format(i);
  }
  return std::nullopt;
}

}  // namespace tilefold::ggml
