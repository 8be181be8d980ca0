#include "cli/chip.hpp"

#include <algorithm>

#include "cli/names.hpp"
#include "support/fail.hpp"

namespace tilefold::cli {
namespace {

/// In the order of ascend::KernelKind.
std::vector<std::string> kernel_names() {
  return {"matmul", "grouped", "swiglu", "grouped-k", "all-to-all"};
}

}  // namespace

void ChipKernel::declare(Arguments& arguments) {
  arguments.option("--chip", chip, "The chip").one_of(names_in(ascend::chips()));
  arguments.option("--format", format, "Of both operands (default: the kernel's or the chip's)")
      .one_of(names_of(Format::int8, Format::mxfp8_e5m2));
  arguments.option("--m", shape.m, "Rows of A").at_least(1);
  arguments.option("--n", shape.n, "Rows of the weights").at_least(1);
  arguments.option("--k", shape.k, "Columns of both").at_least(1);
  arguments.option("--step", step, "Optimizations up to this step (default: the plan's choice)")
      .one_of({"0", "1", "2", "3", "4", "5", "6", "7"});
  arguments.option("--kernel", kernel, "swiglu is grouped, and quantizes its rows")
      .one_of(kernel_names());
  arguments.option("--tile", tile, "The base tile, and optionally the L1 depth")
      .shown_as("ROWS,COLUMNS[,DEPTH]");
  arguments.option("--scale-depth", scale_depth, "Values along K whose scales travel together");
  arguments.option("--residency", residency, "Of A, whatever the step")
      .one_of({"resident", "streamed"});
  arguments.option("--counts", counts,
                   "The rows of each group, or its columns in grouped-k (default: one group)");
  arguments.option("--schedule", schedule, "How groups' rows are shared out (default: planned)")
      .one_of({"row_blocks", "split_columns"});
  arguments.option("--ranks", ranks, "all-to-all: the ranks, which share K equally");
  arguments.option("--chunks", chunks, "all-to-all: pieces of M (default: one for each round)");
  arguments.option("--output-format", output_format, "Of a result in floats (default: bfloat16)")
      .one_of({"bfloat16", "float16"});
}

void ChipKernel::settle() {
  if (chip.empty()) detail::fail("--chip is required: ", joined(names_in(ascend::chips())));
  if (shape.m == 0 || shape.n == 0 || shape.k == 0) detail::fail("--m, --n and --k are required");
  const bool splits_k = kernel == "grouped-k";
  if (!has_experts() && (!schedule.empty() || (!counts.empty() && !splits_k))) {
    detail::fail(
        "--counts and --schedule need --kernel swiglu or grouped; grouped-k takes --counts");
  }
  if (kernel == "all-to-all" ? ranks < 1 : ranks != 0 || chunks != 0) {
    detail::fail(
        "--kernel all-to-all needs --ranks of 1 or more, and --ranks and --chunks need it");
  }
  if (kernel == "swiglu" && !output_format.empty()) {
    detail::fail("--kernel swiglu takes no --output-format, since its result is int8");
  }
  if (tile.size() == 1 || tile.size() > 3) detail::fail("--tile takes ROWS,COLUMNS[,DEPTH]");
  const std::int64_t size = splits_k ? shape.k : shape.m;
  const char* side = splits_k ? "K" : "M";
  if (counts.empty()) counts = {size};
  std::int64_t total = 0;
  for (const std::int64_t count : counts) {
    if (count < 0 || count > size || __builtin_add_overflow(total, count, &total)) {
      detail::fail("a count is ", count, ", and ", side, " is ", size);
    }
  }
  if (total != size) detail::fail("the counts sum to ", total, ", and ", side, " is ", size);
  const Format usual = default_format(ascend::find_chip(chip));
  shape.format = !format.empty()                          ? parse_format(format)
                 : kernel == "all-to-all" && is_mx(usual) ? Format::mxfp8_e4m3
                 : kernel == "matmul"                     ? usual
                                                          : Format::int8;
}

ascend::KernelKind ChipKernel::kind() const {
  const std::vector<std::string> names = kernel_names();
  return static_cast<ascend::KernelKind>(std::ranges::find(names, kernel) - names.begin());
}

Format ChipKernel::float_format() const {
  return output_format.empty() ? Format::bfloat16 : parse_format(output_format);
}

ascend::TilingOptions ChipKernel::tiling_options() const {
  const auto size = [&](std::size_t i) { return i < tile.size() ? tile[i] : 0; };
  ascend::TilingOptions options{
      .rows = size(0), .columns = size(1), .l1_depth = size(2), .scale_depth = scale_depth};
  if (!step.empty()) options.step = std::stoi(step);
  if (!residency.empty() || kernel == "all-to-all" || kernel == "grouped-k")
    options.resident_a = residency == "resident";
  return options;
}

RowSchedule ChipKernel::row_schedule() const {
  return schedule.empty()           ? RowSchedule::automatic
         : schedule == "row_blocks" ? RowSchedule::row_blocks
                                    : RowSchedule::split_columns;
}

}  // namespace tilefold::cli
