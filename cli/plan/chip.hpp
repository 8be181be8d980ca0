// A tiling of the Ascend model, as `plan --chip` and `simulate` show it.
#pragma once

#include <string>
#include <vector>

#include "cli/output.hpp"
#include "tilefold/ascend/tiling.hpp"

namespace tilefold::cli {

std::vector<std::string> chip_choices();
/// mxfp4 if the chip has it, and otherwise int8.
Format default_format(const ascend::Chip& chip);

/// The chip, the shape and the tiling.
Json chip_plan_json(const ascend::Chip& chip, const ascend::MatmulShape& shape,
                    const ascend::Tiling& tiling);
void print_problem(const ascend::Chip& chip, const ascend::MatmulShape& shape,
                   const ascend::Tiling& tiling);

/// All of `plan --chip`.
void print_chip_plan(const ascend::Chip& chip, const ascend::MatmulShape& shape,
                     const Common& common);

}  // namespace tilefold::cli
