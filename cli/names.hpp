// The words that several subcommands accept or print.
#pragma once

#include "cli/output.hpp"
#include "tilefold/checkpoint.hpp"

namespace tilefold::cli {

/// The names of an enumeration's values from `first` to `last`.
template <typename Enum>
std::vector<std::string> names_of(Enum first, Enum last) {
  std::vector<std::string> names;
  for (auto i = static_cast<int>(first); i <= static_cast<int>(last); ++i) {
    names.emplace_back(to_string(static_cast<Enum>(i)));
  }
  return names;
}

/// The names of all its values.
template <typename Enum>
std::vector<std::string> names_of() {
  int count = 0;
  while (to_string(static_cast<Enum>(count)) != "invalid") ++count;
  return names_of(Enum{}, static_cast<Enum>(count - 1));
}

/// As in "32 experts, top 4, hidden 2880, intermediate 2880, mxfp4, swiglu".
inline std::string summary(const LayerInfo& info) {
  std::string text = info.expert_count == 1 ? "dense" : counted(info.expert_count, "expert");
  if (info.expert_count > 1 && info.top_k > 0) text += ", top " + std::to_string(info.top_k);
  text += ", hidden " + std::to_string(info.hidden_size) + ", intermediate " +
          std::to_string(info.intermediate_size) + ", ";
  text += to_string(info.gate_up_format);
  if (info.down_format != info.gate_up_format) text.append(" and ") += to_string(info.down_format);
  text.append(", ") += to_string(info.activation.kind);
  if (info.has_bias) text += ", biases";
  return text + (info.has_shared_expert ? ", a shared expert" : "");
}

}  // namespace tilefold::cli
