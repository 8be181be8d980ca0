// `tilefold plan`: prints how a matmul would run, and why.
#include <array>
#include <nlohmann/json.hpp>

#include "cli/command.hpp"
#include "cli/names.hpp"
#include "cli/output.hpp"
#include "cli/plan/chip.hpp"
#include "cli/plan/cpu.hpp"
#include "support/fail.hpp"

namespace tilefold::cli {
namespace {

constexpr Index largest_side = Index{1} << 24;

std::string engine_name(const CpuPlan& plan) {
  constexpr std::array names = {"int8", "mxfp4", "bfloat16", "float32", "scaled"};
  return names.at(static_cast<std::size_t>(plan.path.engine));
}

std::string bound_name(const CpuPlan& plan) {
  return plan.is_compute_bound() ? "compute" : "memory";
}

std::string weights_reason(const CpuPlan& plan) {
  return plan.expands ? "each chunk is expanded into L1 once, and all the rows of a block share it"
                      : "the tiles read them as they are packed, since a copy would not pay";
}

std::string schedule_name(const CpuPlan& plan) {
  return plan.grid.whole_strips ? "row_blocks" : "split_columns";
}

std::string schedule_reason(const CpuPlan& plan) {
  if (plan.grid.whole_strips) return "each worker has enough blocks to quantize its own rows";
  return plan.has_row_pass ? "there are too few blocks, so a second phase quantizes the rows"
                           : "the output needs no pass over whole rows";
}

Json plan_json(const PlanRequest& request, const CpuPlan& plan) {
  const detail::Caches& caches = plan.hardware.caches;
  return {{"m", request.m},
          {"n", request.n},
          {"k", request.k},
          {"experts", request.experts},
          {"format", to_string(request.weights)},
          {"input_format", to_string(request.options.input_format)},
          {"output_format", to_string(request.output)},
          {"isa", to_string(isa())},
          {"threads", plan.hardware.workers},
          {"cache_bytes", {caches.l1, caches.l2, caches.l3}},
          {"engine", engine_name(plan)},
          {"tile_rows", plan.hardware.tile.rows},
          {"panel_columns", detail::panel_width},
          {"block_rows", plan.blocking.block_rows},
          {"block_reason", plan.blocking.reason},
          {"chunk_k", std::min(plan.chunk_values(), request.k)},
          {"expands_weights", plan.expands},
          {"weights_reason", weights_reason(plan)},
          {"schedule", schedule_name(plan)},
          {"schedule_reason", schedule_reason(plan)},
          {"workers", plan.workers},
          {"tiles", plan.tiles},
          {"tile_panels", plan.grid.tile_panels},
          {"balance", plan.balance},
          {"bound", bound_name(plan)},
          {"compute_cycles", plan.compute_cycles},
          {"memory_cycles", plan.memory_cycles},
          {"workspace_bytes", plan.workspace}};
}

void print_plan(const PlanRequest& request, const CpuPlan& plan) {
  using detail::concatenate;
  const detail::Caches& caches = plan.hardware.caches;
  const auto cycles = [](double count) { return std::to_string(std::llround(count)); };
  print_field("problem",
              concatenate(request.m, " x ", request.n, " x ", request.k, " over ",
                          counted(request.experts, "expert"), ", ", request.weights, " weights, ",
                          request.options.input_format, " activations, ", request.output, " out"));
  print_field("machine", concatenate(isa(), ", ", counted(plan.hardware.workers, "thread"), ", L1 ",
                                     caches.l1 >> 10, " KiB, L2 ", caches.l2 >> 10, " KiB, L3 ",
                                     caches.l3 >> 10, " KiB"));
  print_field("tile", concatenate(engine_name(plan), " engine, up to ", plan.hardware.tile.rows,
                                  " rows by a panel of ", detail::panel_width, " columns"));
  print_field("block",
              concatenate(counted(plan.blocking.block_rows, "row"), ": ", plan.blocking.reason));
  print_field("weights", concatenate(std::min(plan.chunk_values(), request.k),
                                     " of K at a time: ", weights_reason(plan)));
  print_field("schedule", concatenate(schedule_name(plan), ": ", schedule_reason(plan)));
  print_field("order", concatenate(counted(plan.tiles, "piece"), " of up to ",
                                   counted(plan.grid.tile_panels, "panel"),
                                   ", in serpentine runs with A resident"));
  print_field("workers", concatenate(plan.workers, ", with shares cut to a panel: ",
                                     percent(plan.balance), " balance before stealing"));
  print_field("bound", concatenate(bound_name(plan), ": each worker has ",
                                   cycles(plan.compute_cycles), " cycles of arithmetic and ",
                                   cycles(plan.memory_cycles), " of reading weights"));
  print_field("workspace", byte_size(Index(plan.workspace)));
}

class Plan : public Command {
  void declare(Arguments& arguments) override {
    arguments.option("--m", request_.m, "Rows of the activations").at_least(1).required();
    arguments.option("--n", request_.n, "Rows of the weights").at_least(1).required();
    arguments.option("--k", request_.k, "Columns of both").at_least(1).required();
    arguments.option("--experts", request_.experts, "Matrices of weights that share the rows")
        .at_least(1);
    arguments.option("--format", format_, "Of the weights (default: mxfp4, or int8 on a 910B)")
        .shown_as("NAME");
    arguments.option("--chip", chip_, "Plan for a model of this Ascend chip, and not for the CPU")
        .one_of(chip_choices());
    arguments.option("--input-format", input_, "What becomes of float activations")
        .one_of(names_of(InputFormat::precise, InputFormat::mxfp8_e5m2));
    arguments.option("--output-format", output_, "Format of the result").shown_as("NAME");
    arguments.option("--activation", activation_, "Activation in the epilogue")
        .one_of(names_of(ActivationKind::none, ActivationKind::relu2));
    arguments.footer =
        "Examples:\n"
        "  tilefold plan --m 512 --n 4096 --k 4096 --format int8\n"
        "  tilefold plan --m 8448 --n 4096 --k 4096 --chip ascend950\n"
        "  tilefold plan --m 128 --n 5760 --k 2880 --experts 32 --activation swiglu --threads 64";
  }

  int run(const Common& common) override {
    if (!chip_.empty()) return run_for_chip(common);
    require_at_most("--m", request_.m, largest_side);
    require_at_most("--n", request_.n, largest_side);
    require_at_most("--k", request_.k, max_k);
    require_at_most("--experts", request_.experts, max_groups);
    request_.weights = format_.empty() ? Format::mxfp4 : parse_format(format_);
    if (request_.weights == Format::int32) detail::fail("plan: weights cannot be int32");
    request_.output = parse_format(output_);
    request_.options.input_format = parse_input_format(input_);
    request_.options.activation = parse_activation(activation_);

    const CpuPlan plan = plan_for_cpu(request_);
    if (common.json) {
      print_json(plan_json(request_, plan));
    } else {
      print_plan(request_, plan);
    }
    return 0;
  }

  int run_for_chip(const Common& common) const {
    const Plan plain;
    if (request_.experts != plain.request_.experts || input_ != plain.input_ ||
        output_ != plain.output_ || activation_ != plain.activation_) {
      detail::fail(
          "plan: --experts, --input-format, --output-format and --activation are for the CPU; with "
          "--chip, both operands are in --format");
    }
    const ascend::Chip& chip = ascend::find_chip(chip_);
    const Format format = format_.empty() ? default_format(chip) : parse_format(format_);
    print_chip_plan(chip, {format, request_.m, request_.n, request_.k}, common);
    return 0;
  }

  static void require_at_most(const char* option, Index value, Index most) {
    if (value > most) detail::fail("plan: ", option, " must be at most ", most, ", not ", value);
  }

  PlanRequest request_;
  std::string format_;
  std::string chip_;
  std::string input_ = "precise";
  std::string output_ = "bfloat16";
  std::string activation_ = "none";
};

const Registration<Plan> plan_command("plan", "Show how a matmul would run, and why");

}  // namespace
}  // namespace tilefold::cli
