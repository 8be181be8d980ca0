// Plans a kernel, refuses what the compiler or the chip could not take, and assembles its files.
#include "ascend/emit/cube.hpp"
#include "ascend/exchange.hpp"
#include "plan/planner.hpp"
#include "tilefold/matmul.hpp"

namespace tilefold::ascend {
namespace detail {
namespace {

struct Target {
  std::string_view name;
  int cube_cores;
  /// The modelled chip that it stands for, if any.
  std::string_view chip = {};

  bool is_950() const { return name.starts_with("Ascend950"); }
};

/// As the compiler describes them. The 910_93 are the A3.
constexpr std::array<Target, 19> targets = {{
    {"Ascend910B1", 24, "ascend910b1"},
    {"Ascend910B2", 24},
    {"Ascend910B2C", 24},
    {"Ascend910B3", 20, "ascend910b3"},
    {"Ascend910B4", 20},
    {"Ascend910B4-1", 20},
    {"Ascend910_9362", 20},
    {"Ascend910_9372", 20},
    {"Ascend910_9381", 24},
    {"Ascend910_9382", 24},
    {"Ascend910_9391", 24},
    {"Ascend910_9392", 24},
    {"Ascend950PR_9589", 32, "ascend950"},
    {"Ascend950PR_958a", 32},
    {"Ascend950PR_958b", 32},
    {"Ascend950PR_958c", 32},
    {"Ascend950PR_958d", 32},
    {"Ascend950PR_9599", 36},
    {"Ascend950PR_959a", 36},
}};

/// A barrier among more blocks than the device has cores would never open.
const Target& choose_target(const Chip& chip, const std::string& wish) {
  std::string names;
  for (const Target& target : targets) {
    if (target.is_950() != chip.l0c_to_ub || target.cube_cores < chip.cube_cores) continue;
    if (wish.empty() ? target.chip == chip.name : target.name == wish) return target;
    names += concatenate(names.empty() ? "" : ", ", target.name);
  }
  fail("a kernel for the ", chip.cube_cores, " cube cores of ", chip.name,
       " cannot have the target '", wish, "'; the targets that can run it are: ", names);
}

void check_layout(const MatmulShape& shape, const EmitOptions& options) {
  if (options.weights == WeightLayout::nd) return;
  if (shape.format != Format::int8) fail("the NZ layout is for int8 weights, not ", shape.format);
  if (options.kind == KernelKind::grouped_k) {
    fail("a group along K may begin within a block of the NZ layout, so its weights must be ND");
  }
  if (options.kind == KernelKind::all_to_all &&
      depth_per_rank(shape, options.exchange) % fractal_width != 0) {
    fail("with weights in the NZ layout, each rank's share of K must be a multiple of 32");
  }
}

void check_request(const MatmulShape& shape, const EmitOptions& options) {
  using enum KernelKind;
  const bool is_grouped = options.kind != matmul && options.kind != all_to_all;
  if (!is_grouped && options.groups != 1) fail("groups need a grouped kernel");
  if (options.schedule != RowSchedule::automatic && (!is_grouped || options.kind == grouped_k)) {
    fail("a row schedule needs a kernel with groups of rows");
  }
  if (is_grouped && shape.format != Format::int8) {
    fail("the grouped kernels take int8, not ", shape.format);
  }
  if (options.groups < 1 || options.groups > max_groups) {
    fail("there are ", options.groups, " groups, and must be 1 to ", max_groups);
  }
  if (options.kind == swiglu && shape.n % 2 != 0) {
    fail("N is ", shape.n, ", and SwiGLU needs it even");
  }
  if (options.kind == swiglu && options.tiling.columns % (2 * panel_columns) != 0) {
    fail("a tile has ", options.tiling.columns, " columns, and SwiGLU needs a multiple of 64");
  }
  if (options.kind == all_to_all && options.exchange.ranks < 2) {
    fail("an all-to-all needs two ranks or more");
  }
  if (is_mx(shape.format) && shape.k % depth_step != 0) {
    fail("K is ", shape.k, ", and must be a multiple of 64, as the cube takes MX scales in pairs");
  }
  if (!is_mx(shape.format) && options.tiling.scale_depth != 0) {
    fail("an int8 kernel takes no scale depth, since its scales do not pass through L1");
  }
  if (options.output_format != Format::bfloat16 &&
      (options.kind == swiglu || options.output_format != Format::float16)) {
    fail("the result cannot be ", options.output_format,
         ": it is int8 for SwiGLU, and otherwise bfloat16 or float16");
  }
  check_layout(shape, options);
}

ExchangePlan plan_exchange(const KernelSource& kernel) {
  const Index m = kernel.shape.m;
  const Index ranks = kernel.options.exchange.ranks;
  const Index rows =
      rows_per_chunk(kernel.cores(), kernel.shape, kernel.tiling, kernel.options.exchange);
  const Index chunks = divide_up(m, rows);
  const Index depth = std::min(ring_depth, chunks);
  return {
      ranks,
      chunks,
      rows,
      depth,
      {concatenate("Each of the ", ranks, " ranks holds 'a' and its scales. Their rows are ", ranks,
                   " blocks of ", m, ", and block r is for rank r."),
       std::string(
           "First exchange all the scales in one all-to-all. 'a_scales' is what that receives: a "
           "block from each rank, in order, this rank's own included."),
       concatenate("Chunk c is ", rows, " rows of each block, from row c * ", rows,
                   ", or the rows that are left."),
       concatenate("For each chunk, send those rows of each other rank's block to it. Receive rank "
                   "s's at the start of received[c mod ",
                   depth, "][p], where p is s, or s - 1 if s is above this rank."),
       std::string("Once a chunk has arrived, launch the kernel with 'rank' and 'chunk' set. It "
                   "writes that chunk's rows of 'out'."),
       concatenate("Chunk c + ", depth,
                   " may be received once the launch for chunk c has ended.")}};
}

std::string entry_name(const KernelSource& kernel) {
  if (kernel.is(KernelKind::swiglu)) return "grouped_w8a8_swiglu";
  if (kernel.is(KernelKind::grouped)) return "grouped_w8a8";
  if (kernel.is(KernelKind::grouped_k)) return "grouped_k_w8a8";
  const Format format = kernel.shape.format;
  return concatenate(kernel.exchange ? "all_to_all_" : "",
                     is_mx(format) ? concatenate(format, "_matmul") : "w8a8");
}

std::string description_of(const KernelSource& kernel) {
  const auto [format, m, n, k] = kernel.shape;
  const Tiling& tiling = kernel.tiling;
  const EmitOptions& options = kernel.options;
  std::string text = concatenate(entry_name(kernel), ", M ", m, ", N ", n, ", K ", k, ", tiles of ",
                                 tiling.rows, "x", tiling.columns, "x", tiling.l1_depth, ", A ",
                                 tiling.resident_a ? "resident" : "streamed");
  if (is_mx(format)) text += concatenate(", scales for ", tiling.scale_depth);
  if (kernel.has_experts() || kernel.is(KernelKind::grouped_k)) {
    text += concatenate(", groups ", options.groups);
  }
  if (kernel.has_experts()) text += kernel.whole_rows ? ", row blocks" : ", split columns";
  if (const auto& it = kernel.exchange)
    text += concatenate(", ranks ", it->ranks, ", chunks ", it->chunks);
  if (options.weights == WeightLayout::nz) text += ", NZ weights";
  if (options.bias) text += ", bias";
  if (options.output_format == Format::float16) text += ", float16";
  return text;
}

std::vector<std::string> compiler_flags(const Tiling& tiling, const Target& target) {
  std::vector<std::string> flags = {
      "--enable-hfusion-compile",
      "--enable-triton-kernel-compile",
      concatenate("--enable-auto-multi-buffer=", tiling.l1_stages > 1 ? "true" : "false"),
      "--limit-auto-multi-buffer-buffer=no-limit",
      concatenate("--limit-auto-multi-buffer-of-local-buffer=",
                  tiling.l0c_stages > 1 ? "no-limit" : "no-l0c"),
      "--disable-auto-inject-block-sync",
      "--enable-auto-bind-sub-block=false"};
  if (tiling.unit_flag) flags.emplace_back("--enable-hivm-unit-flag-sync");
  if (target.is_950()) flags.emplace_back("--disable-ffts");
  return flags;
}

/// Triton's calling convention: a lock and a workspace of the compiler's, and last the grid.
std::string module_text(const KernelSource& kernel, const Target& target) {
  // The compiler's parser takes a FIXPIPE into UB only in a module that names a 950.
  const std::string named_target =
      is_mx(kernel.shape.format)
          ? concatenate("hacc.target = #hacc.target<\"", target.name, "\">, ")
          : "";
  std::string text = concatenate(
      "// ", description_of(kernel), "\n// For ", kernel.cores(),
      " cube cores. manifest.json has the arguments and the compiler's flags.\nmodule attributes {",
      named_target, "hivm.disable_auto_tile_and_bind_subblock} {\n  func.func @",
      entry_name(kernel), "(\n      %lock: memref<?xi8>, %workspace: memref<?xi8>,\n");
  for (std::size_t i = 0; i < kernel.arrays.size(); ++i) {
    const Argument& argument = kernel.arguments[i];
    const std::string& element = kernel.arrays[i].element;
    text +=
        concatenate("      %", argument.name, ": ",
                    argument.scalar ? element + "," : concatenate("memref<?x", element, ">,  // "));
    for (const Index size : argument.shape) text += concatenate("[", size, "]");
    text += '\n';
  }
  return concatenate(
      text,
      "      %grid_x: i32, %grid_y: i32, %grid_z: i32, %program_x: i32, %program_y: i32, "
      "%program_z: i32)\n      attributes {SyncBlockLockArgIdx = 0 : i64, WorkspaceArgIdx = 1 : "
      "i64, global_kernel = \"local\", mix_mode = \"mix\", parallel_mode = \"simd\"} {\n",
      kernel.writer.text(), "    return\n  }\n}\n");
}

KernelSource write_kernel(const Chip& chip, const MatmulShape& shape, const EmitOptions& options) {
  KernelSource kernel{chip, shape, options, plan_for_compiler(chip, shape, options)};
  // The groups are not known yet, so this takes them to be equal.
  const Index blocks = std::min(shape.m, options.groups) *
                       divide_up(divide_up(shape.m, options.groups), kernel.tiling.rows);
  kernel.whole_rows =
      options.kind == KernelKind::swiglu
          ? tilefold::detail::plan_whole_strips(blocks, kernel.cores(), options.schedule)
          : options.schedule == RowSchedule::row_blocks;
  if (options.kind == KernelKind::all_to_all) kernel.exchange = plan_exchange(kernel);
  (is_mx(shape.format) ? write_mx_kernel : write_int8_kernel)(kernel);
  return kernel;
}

/// Says why, if the step that was asked for gives the same kernel as the one before it.
std::vector<std::string> notes_on_step(const KernelSource& kernel) {
  const int step = kernel.options.tiling.step.value_or(0);
  if (step == 0) return {};
  EmitOptions earlier = kernel.options;
  earlier.tiling.step = step - 1;
  const KernelSource before = write_kernel(kernel.chip, kernel.shape, earlier);
  if (before.writer.text() != kernel.writer.text() ||
      (!kernel.has_experts() && schedule_table(before) != schedule_table(kernel))) {
    return {};
  }
  std::string reason = "this shape has no use for it";
  if (step == 4) reason = "the compiler is allowed the unit flag, and decides whether to use it";
  if (step == 5) reason = "the compiler decides where in L1 each buffer lies";
  if (step == 6)
    reason = "there are no loads of scales to merge, and the compiler decides what bypasses L2";
  if (step == last_step) reason = kernel.tiling.residency_reason;
  return {concatenate("step ", step, " gives the same source as step ", step - 1, ": ", reason)};
}

}  // namespace
}  // namespace detail

std::vector<EmittedFile> emit(const Chip& chip, const MatmulShape& shape,
                              const EmitOptions& options) {
  using namespace detail;
  validate(chip, shape);
  check_request(shape, options);
  const Target& target = choose_target(chip, options.target);
  const KernelSource kernel = write_kernel(chip, shape, options);
  const Manifest manifest{.entry = entry_name(kernel),
                          .description = description_of(kernel),
                          .chip = chip.name,
                          .target = std::string(target.name),
                          .grid = {chip.cube_cores, 1, 1},
                          .flags = compiler_flags(kernel.tiling, target),
                          .arguments = kernel.arguments,
                          .notes = notes_on_step(kernel),
                          .exchange = kernel.exchange};
  std::vector<EmittedFile> files = {{manifest.source, module_text(kernel, target)},
                                    {manifest_name, to_json(manifest)}};
  if (!kernel.has_experts()) {
    const std::vector<std::int32_t> table = schedule_table(kernel);
    files.push_back(
        {"schedule.bin",
         {reinterpret_cast<const char*>(table.data()), table.size() * sizeof table[0]}});
  }
  return files;
}

}  // namespace tilefold::ascend
