// The option --set, of the commands that read a checkpoint's layers.
#pragma once

#include "checkpoint/text.hpp"
#include "cli/command.hpp"
#include "support/fail.hpp"
#include "tilefold/checkpoint.hpp"

namespace tilefold::cli {

struct SuppliedSettings {
  std::vector<std::string> pairs;

  void declare(Arguments& arguments) {
    arguments.option("--set", pairs, "Settings that config.json lacks, such as hidden_act=silu")
        .shown_as("KEY=VALUE,...");
  }

  ModelSettings parsed() const {
    ModelSettings settings;
    for (const std::string& pair : pairs) {
      const std::size_t equals = pair.find('=');
      if (equals == 0 || equals == std::string::npos) {
        detail::fail("--set takes KEY=VALUE, not ", detail::quote(pair));
      }
      settings[pair.substr(0, equals)] = pair.substr(equals + 1);
    }
    return settings;
  }
};

}  // namespace tilefold::cli
