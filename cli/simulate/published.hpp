// `simulate --published`: the model against the published figures.
#pragma once

#include <string>

#include "cli/command.hpp"

namespace tilefold::cli {

/// For one chip, or for all if `chip` is empty. `refit` fits the constants afresh, and adds the
/// leave-one-out errors.
void print_published(const std::string& chip, bool refit, const Common& common);

}  // namespace tilefold::cli
