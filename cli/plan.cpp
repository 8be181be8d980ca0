// `tilefold plan`: prints how a matmul would run, and why.
#include <array>
#include <nlohmann/json.hpp>

#include "cli/chip.hpp"
#include "cli/command.hpp"
#include "cli/names.hpp"
#include "cli/output.hpp"
#include "cpu/job.hpp"
#include "ops/check_matmul.hpp"

namespace tilefold::cli {
namespace {

using namespace detail;

constexpr const char* op = "plan";
constexpr Index largest_side = Index{1} << 24;

struct PlanRequest {
  Index m = 0;
  Index n = 0;
  Index k = 0;
  /// The rows are shared evenly among this many matrices of weights.
  Index experts = 1;
  Format weights = Format::mxfp4;
  Index group = 0;
  Format output = Format::bfloat16;
  MatmulOptions options;
};

/// Weights with a shape and no memory. MXFP4 is taken to have corrections, as real weights do.
PackedWeights weights_without_data(const PlanRequest& request) {
  const Shape shape = {request.experts, request.n, request.k};
  const Gated gated = is_gated(request.options.activation.kind) ? Gated::halves : Gated::none;
  if (gated != Gated::none && request.n % 2 != 0) {
    fail(op, ": a gated activation needs an even N, not ", request.n);
  }
  check_layout({op, "weights", true},
               View(request.weights, shape, nullptr, nullptr, request.group));
  const Shape none = {0, request.n, request.k};
  if (is_blocks(request.weights)) {
    return PackedWeights(
        std::make_shared<Weights>(View(request.weights, shape, nullptr), gated, nullptr));
  }
  auto weights = std::make_shared<Weights>(request.weights, none, request.group, gated, Tuning{});
  weights->shape = shape;
  weights->has_corrections = weights->format == Format::mxfp4;
  return PackedWeights(std::move(weights));
}

/// What the workers would do, before any work is stolen.
struct Shares {
  Index items = 0;
  /// What each worker would take if only arithmetic or only memory limited it.
  double compute_cycles = 0;
  double memory_cycles = 0;
  /// The mean share of the work over the largest.
  double balance = 0;

  Shares(std::vector<Grid> grids, Index workers, const MatmulSize& size, const Hardware& hardware) {
    const Schedule schedule(grids, workers, {});
    double total = 0;
    double largest = 0;
    for (Index worker = 0; worker < workers; ++worker) {
      const Schedule::Share share = schedule.share(worker);
      double cycles = 0;
      for (Index step = 0, alike = 1; step < share.steps; step += alike) {
        const Work work = schedule.work(share, step);
        // A row block's items differ only at its end and at the ends of the share.
        const Grid& grid = grids[work.grid];
        const Index place = (share.first_tile + step - grid.tiles_before) % grid.tiles_per_strip();
        const Index left = std::min(grid.tiles_per_strip() - place, share.steps - step);
        alike = step == 0 ? 1 : std::max<Index>(left - 1, 1);
        const PanelCost cost(size, work.rows.size(), hardware);
        const auto panels = double(work.panels.size() * alike);
        compute_cycles += panels * cost.compute / double(workers);
        memory_cycles += panels * cost.memory / double(workers);
        cycles += panels * cost.cycles();
      }
      items += share.steps;
      total += cycles;
      largest = std::max(largest, cycles);
    }
    balance = total / double(workers) / largest;
  }
};

/// Plans the call without any data, for the instruction set and thread count in use.
Json plan_for_cpu(const PlanRequest& request) {
  const PackedWeights w = weights_without_data(request);
  const Index columns = w.gated() == Gated::none ? request.n : request.n / 2;
  const View a(Format::bfloat16, {request.m, request.k}, nullptr);
  const MutableView out(request.output, {request.m, columns}, nullptr);
  check_matmul_shapes(op, a, w, out, request.options, Grouping::along_m);

  const Context context;
  Team team(op, context);
  const Operation operation(team, {a}, request.m, w, out, request.options);
  Job job = team.in_workspace([&](Arena& arena) {
    Arena no_memory;
    const auto describe = [&](Index) { return operation; };
    return Job(arena, team, 1, describe, request.experts, &no_memory);
  });
  for (Index expert = 0; expert < request.experts; ++expert) {
    job.add(
        {0, expert, expert, 0, Range{0, request.m}.share(expert, request.experts), {0, request.k}});
  }
  const Job::Outline outline = job.plan();

  constexpr std::array engines = {"int8", "mxfp4", "bfloat16", "float32", "scaled"};
  const Hardware hardware = team.hardware(operation.kernel.shape);
  const Blocking& blocking = operation.blocking;
  const Grid grid = *std::ranges::max_element(outline.grids, {}, &Grid::rows);
  const bool expands =
      !hardware.tile.reads_packed(operation.path.w, divide_up(grid.rows, grid.strips()));
  const Index chunk = mx_block * (expands ? blocking.expanded_chunk : blocking.packed_chunk);
  const Shares shares({outline.grids.begin(), outline.grids.end()}, outline.workers, operation.size,
                      hardware);
  return {{"m", request.m},
          {"n", request.n},
          {"k", request.k},
          {"experts", request.experts},
          {"format", to_string(request.weights)},
          {"group", request.group},
          {"input_format", to_string(request.options.input_format)},
          {"output_format", to_string(request.output)},
          {"isa", to_string(isa())},
          {"threads", hardware.workers},
          {"cache_bytes", {hardware.caches.l1, hardware.caches.l2, hardware.caches.l3}},
          {"engine", engines.at(static_cast<std::size_t>(operation.path.engine))},
          {"tile_rows", hardware.tile.rows},
          {"panel_columns", panel_width},
          {"block_rows", blocking.block_rows},
          {"block_reason", blocking.reason},
          {"chunk_k", std::min(chunk, request.k)},
          {"expands_weights", expands},
          {"weights_reason",
           expands ? "each chunk is expanded into L1 once, and all the rows of a block share it"
                   : "the tiles read them as they are packed, since a copy would not pay"},
          {"schedule", grid.whole_strips ? "row_blocks" : "split_columns"},
          {"schedule_reason", grid.whole_strips
                                  ? "each worker has enough blocks to quantize its own rows"
                              : operation.has_row_pass()
                                  ? "there are too few blocks, so a second phase quantizes the rows"
                                  : "the output needs no pass over whole rows"},
          {"workers", outline.workers},
          {"tiles", shares.items},
          {"tile_panels", grid.tile_panels},
          {"balance", shares.balance},
          {"bound", shares.compute_cycles >= shares.memory_cycles ? "compute" : "memory"},
          {"compute_cycles", shares.compute_cycles},
          {"memory_cycles", shares.memory_cycles},
          {"workspace_bytes", workspace_size(a, w, out, request.options)}};
}

void print_plan(const Json& plan) {
  const auto text = [&](const char* key) {
    return plan[key].is_string() ? plan[key].get<std::string>() : fixed(plan[key], 0);
  };
  const auto cache = [&](int level) { return plan["cache_bytes"][level].get<Index>() >> 10; };
  const auto print = [](const char* label, const auto&... parts) {
    print_field(label, concatenate(parts...));
  };
  print("problem", text("m"), " x ", text("n"), " x ", text("k"), " over ",
        counted(plan["experts"], "expert"), ", ", text("format"), " weights, ",
        text("input_format"), " activations, ", text("output_format"), " out");
  print("machine", text("isa"), ", ", counted(plan["threads"], "thread"), ", L1 ", cache(0),
        " KiB, L2 ", cache(1), " KiB, L3 ", cache(2), " KiB");
  print("tile", text("engine"), " engine, up to ", text("tile_rows"), " rows by a panel of ",
        panel_width, " columns");
  print("row block", counted(plan["block_rows"], "row"), ": ", text("block_reason"));
  print("weights", text("chunk_k"), " of K at a time: ", text("weights_reason"));
  print("schedule", text("schedule"), ": ", text("schedule_reason"));
  print("order", counted(plan["tiles"], "work item"), " of up to ",
        counted(plan["tile_panels"], "panel"), ", in serpentine runs with A resident");
  print("workers", text("workers"), ", with shares cut to a panel: ", percent(plan["balance"]),
        " balance before stealing");
  print("bound", text("bound"), ": each worker has ", text("compute_cycles"),
        " cycles of arithmetic and ", text("memory_cycles"), " of reading weights");
  print("workspace", byte_size(plan["workspace_bytes"]));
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
    arguments.option("--group", request_.group, "The weights' values per scale (default: a row)")
        .at_least(1);
#ifdef TILEFOLD_CLI_ASCEND
    arguments.option("--chip", chip_, "Plan for a model of this Ascend chip, and not for the CPU")
        .one_of(names_in(ascend::chips()));
#endif
    arguments.option("--input-format", input_, "What becomes of float activations")
        .one_of(names_of<InputFormat>());
    arguments.option("--output-format", output_, "Format of the result").shown_as("NAME");
    arguments.option("--activation", activation_, "Activation in the epilogue")
        .one_of(names_of<ActivationKind>());
    arguments.footer =
        "Examples:\n"
        "  tilefold plan --m 512 --n 4096 --k 4096 --format int8\n"
#ifdef TILEFOLD_CLI_ASCEND
        "  tilefold plan --m 8448 --n 4096 --k 4096 --chip ascend950\n"
#endif
        "  tilefold plan --m 128 --n 5760 --k 2880 --experts 32 --activation swiglu --threads 64";
  }

  int run(const Common& common) override {
#ifdef TILEFOLD_CLI_ASCEND
    if (!chip_.empty()) return run_for_chip(common);
#endif
    require_at_most("--m", request_.m, largest_side);
    require_at_most("--n", request_.n, largest_side);
    require_at_most("--k", request_.k, max_k);
    require_at_most("--experts", request_.experts, max_groups);
    request_.weights = format_.empty() ? Format::mxfp4 : parse_format(format_);
    if (request_.weights == Format::int32) fail("plan: weights cannot be int32");
    if (request_.group != 0 && !is_grouped(request_.weights)) {
      fail("plan: ", request_.weights, " takes no --group");
    }
    request_.output = parse_format(output_);
    request_.options.input_format = parse_input_format(input_);
    request_.options.activation = parse_activation(activation_);

    const Json plan = plan_for_cpu(request_);
    common.json ? print_json(plan) : print_plan(plan);
    return 0;
  }

#ifdef TILEFOLD_CLI_ASCEND
  int run_for_chip(const Common& common) const {
    const Plan plain;
    if (request_.experts != plain.request_.experts || request_.group != 0 ||
        input_ != plain.input_ || output_ != plain.output_ || activation_ != plain.activation_) {
      fail(
          "plan: --experts, --group, --input-format, --output-format and --activation are for the "
          "CPU; with --chip, both operands are in --format");
    }
    const ascend::Chip& chip = ascend::find_chip(chip_);
    const Format format = format_.empty() ? default_format(chip) : parse_format(format_);
    print_chip_plan(chip, {format, request_.m, request_.n, request_.k}, common);
    return 0;
  }
#endif

  static void require_at_most(const char* option, Index value, Index most) {
    if (value > most) fail("plan: ", option, " must be at most ", most, ", not ", value);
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
