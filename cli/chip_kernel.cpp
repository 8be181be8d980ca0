#include "cli/chip.hpp"

#include "cli/names.hpp"
#include "support/fail.hpp"

namespace tilefold::cli {

void ChipKernel::declare(Arguments& arguments, const std::string& third_kernel) {
  arguments.option("--chip", chip, "The chip").one_of(names_in(ascend::chips()));
  arguments.option("--format", format, "Of both operands (default: the kernel's or the chip's)")
      .one_of(names_of(Format::int8, Format::mxfp8_e5m2));
  arguments.option("--m", shape.m, "Rows of A").at_least(1);
  arguments.option("--n", shape.n, "Rows of the weights").at_least(1);
  arguments.option("--k", shape.k, "Columns of both").at_least(1);
  arguments.option("--step", step, "Optimizations up to this step (default: the plan's choice)")
      .one_of({"0", "1", "2", "3", "4", "5", "6", "7"});
  arguments.option("--kernel", kernel, "swiglu is grouped, and quantizes its rows")
      .one_of({"matmul", "swiglu", third_kernel});
  arguments.option("--tile", tile, "The base tile, and optionally the L1 depth")
      .shown_as("ROWS,COLUMNS[,DEPTH]");
  arguments.option("--scale-depth", scale_depth, "Values along K whose scales travel together");
  arguments.option("--residency", residency, "Of A, whatever the step")
      .one_of({"resident", "streamed"});
  arguments.option("--counts", counts, "The rows of each group (default: one group)");
  arguments.option("--schedule", schedule, "How groups' rows are shared out (default: planned)")
      .one_of({"row_blocks", "split_columns"});
}

void ChipKernel::settle() {
  if (chip.empty()) detail::fail("--chip is required: ", joined(names_in(ascend::chips())));
  if (shape.m == 0 || shape.n == 0 || shape.k == 0) detail::fail("--m, --n and --k are required");
  if (!is_grouped() && (!counts.empty() || !schedule.empty())) {
    detail::fail("--counts and --schedule need --kernel swiglu, or another that is grouped");
  }
  if (tile.size() == 1 || tile.size() > 3) detail::fail("--tile takes ROWS,COLUMNS[,DEPTH]");
  if (counts.empty()) counts = {shape.m};
  std::int64_t total = 0;
  for (const std::int64_t count : counts) {
    if (count < 0 || count > shape.m || __builtin_add_overflow(total, count, &total)) {
      detail::fail("a count is ", count, ", and M is ", shape.m);
    }
  }
  if (total != shape.m) detail::fail("the counts sum to ", total, ", and M is ", shape.m);
  shape.format = !format.empty()          ? parse_format(format)
                 : kernel == "all-to-all" ? Format::mxfp8_e4m3
                 : kernel == "matmul"     ? default_format(ascend::find_chip(chip))
                                          : Format::int8;
}

ascend::TilingOptions ChipKernel::tiling_options() const {
  const auto size = [&](std::size_t i) { return i < tile.size() ? tile[i] : 0; };
  ascend::TilingOptions options{
      .rows = size(0), .columns = size(1), .l1_depth = size(2), .scale_depth = scale_depth};
  if (!step.empty()) options.step = std::stoi(step);
  if (!residency.empty() || kernel == "all-to-all") options.resident_a = residency == "resident";
  return options;
}

RowSchedule ChipKernel::row_schedule() const {
  return schedule.empty()           ? RowSchedule::automatic
         : schedule == "row_blocks" ? RowSchedule::row_blocks
                                    : RowSchedule::split_columns;
}

}  // namespace tilefold::cli
