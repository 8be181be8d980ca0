// What `plan --chip`, `simulate` and `emit` share.
#pragma once

#include <string>
#include <vector>

#include "cli/output.hpp"
#include "tilefold/ascend/tiling.hpp"
#include "tilefold/tuning.hpp"

namespace tilefold::cli {

/// The options that choose a kernel.
struct ChipKernel {
  std::string chip;
  std::string format;
  ascend::MatmulShape shape;
  std::string step;
  std::string kernel = "matmul";
  std::vector<std::int64_t> tile;
  std::int64_t scale_depth = 0;
  std::string residency;
  std::vector<std::int64_t> counts;
  std::string schedule;

  /// `third_kernel` is what the command has besides matmul and swiglu.
  void declare(Arguments& arguments, const std::string& third_kernel);
  /// Refuses options that do not go together, and fills in the format and the counts.
  void settle();

  bool is_grouped() const { return kernel == "grouped" || kernel == "swiglu"; }
  ascend::TilingOptions tiling_options() const;
  RowSchedule row_schedule() const;

  friend bool operator==(const ChipKernel&, const ChipKernel&) = default;
};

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
