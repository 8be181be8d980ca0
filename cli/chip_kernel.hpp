// The options by which `simulate` and `emit` choose a kernel for an Ascend chip.
#pragma once

#include <string>
#include <vector>

#include "cli/command.hpp"
#include "tilefold/ascend/tiling.hpp"
#include "tilefold/tuning.hpp"

namespace tilefold::cli {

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

}  // namespace tilefold::cli
