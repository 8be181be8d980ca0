// What `plan --chip`, `simulate` and `emit` share.
#pragma once

#include <string>
#include <vector>

#include "cli/output.hpp"
#include "tilefold/ascend/emit.hpp"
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
  int ranks = 0;
  std::int64_t chunks = 0;
  std::string output_format;

  void declare(Arguments& arguments);
  /// Refuses options that do not go together, and fills in the format and the counts.
  void settle();

  ascend::KernelKind kind() const;
  bool has_experts() const { return kernel == "grouped" || kernel == "swiglu"; }
  /// Of a result that is floats.
  Format float_format() const;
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
