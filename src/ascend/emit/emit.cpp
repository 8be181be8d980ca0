// Plans a kernel, refuses what the compiler or the chip could not take, and assembles its files.
#include "ascend/emit/walk.hpp"
#include "plan/planner.hpp"
#include "tilefold/matmul.hpp"

namespace tilefold::ascend {
namespace detail {
namespace {

/// Each is written out, and the compiler's time grows steeply with their number.
constexpr Index most_resident_slices = 16;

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

void check_request(const MatmulShape& shape, const EmitOptions& options) {
  if (options.kind == KernelKind::matmul) {
    if (options.groups != 1 || options.schedule != RowSchedule::automatic) {
      fail("groups and a row schedule need a grouped kernel");
    }
  } else if (shape.format != Format::int8) {
    fail("the grouped kernels take int8, not ", shape.format);
  }
  if (options.groups < 1 || options.groups > max_groups) {
    fail("there are ", options.groups, " groups, and must be 1 to ", max_groups);
  }
  if (options.kind == KernelKind::swiglu && shape.n % 2 != 0) {
    fail("N is ", shape.n, ", and SwiGLU needs it even");
  }
  if (options.kind == KernelKind::swiglu && options.tiling.columns % (2 * panel_columns) != 0) {
    fail("a tile has ", options.tiling.columns, " columns, and SwiGLU needs a multiple of 64");
  }
  if (is_mx(shape.format) && shape.k % depth_step != 0) {
    fail("K is ", shape.k, ", and must be a multiple of 64, as the cube takes MX scales in pairs");
  }
  if (options.tiling.scale_depth != 0) {
    fail("an emitted kernel takes no scale depth: the compiler needs each slice's scales with it");
  }
}

/// Why the compiler could not take this tiling, if it could not. It gives a shallower last slice of
/// K buffers of its own.
std::string objection_to(const Chip& chip, const MatmulShape& shape, const Tiling& tiling) {
  const Index depth = std::min(tiling.l1_depth, shape.k);
  const Index last = shape.k % depth;
  if (shape.format == Format::mxfp4 && (depth == depth_step || last == depth_step)) {
    return "the compiler fails on an MXFP4 slice of 64";
  }
  const auto lack = [&](Index bytes, Memory memory) {
    if (bytes <= chip.capacity(memory)) return std::string();
    return concatenate(last == 0 ? "" : concatenate("with a last slice of ", last, " "),
                       "that needs ", bytes, " bytes of ", memory, ", and ", chip.name, " has ",
                       chip.capacity(memory));
  };
  if (tiling.resident_a) return {};
  const Index along = depth + round_up(last, panel_columns);
  const Index slices = tiling.l1_stages * (tiling.rows + tiling.columns);
  if (!is_mx(shape.format)) return lack(slices * along, Memory::l1);
  // A vector core has half a tile: in float32 twice as it arrives and once in total, and in
  // bfloat16.
  const Index ub = tiling.rows / vectors_per_cube * tiling.columns * ((last == 0 ? 3 : 5) * 4 + 2);
  return ub > chip.ub
             ? lack(ub, Memory::ub)
             : lack(bytes_of(shape.format, slices, along) + slices * along / mx_block, Memory::l1);
}

/// The planner's tiling, but with A streamed where the compiler could not keep it resident.
Tiling plan_residency(const Chip& chip, const MatmulShape& shape, TilingOptions wish) {
  Tiling tiling = plan_tiling(chip, shape, wish);
  const Index slices = divide_up(shape.k, tiling.l1_depth);
  if (!tiling.resident_a || (!is_mx(shape.format) && slices <= most_resident_slices)) return tiling;
  if (wish.resident_a && is_mx(shape.format)) {
    fail("an emitted MX kernel streams A: with A resident, every slice's sums need room in UB");
  }
  if (wish.resident_a) {
    fail("a resident A would have ", slices, " slices, and the compiler can handle ",
         most_resident_slices);
  }
  wish.resident_a = false;
  return plan_tiling(chip, shape, wish);
}

/// Where the sizes are the planner's to choose, lowers the depth until nothing objects. Rather than
/// below half of it, the tile gets fewer rows.
Tiling plan_for_compiler(const Chip& chip, const MatmulShape& shape, const TilingOptions& asked) {
  for (TilingOptions wish = asked;;) {
    const Tiling planned = plan_residency(chip, shape, wish);
    const bool may_shrink = asked.rows == 0 && planned.rows > fractal;
    const Index shallowest = asked.l1_depth != 0
                                 ? asked.l1_depth
                                 : std::max(depth_step, may_shrink ? planned.l1_depth / 2 : 0);
    for (Tiling tiling = planned; tiling.l1_depth >= shallowest; tiling.l1_depth -= depth_step) {
      if (objection_to(chip, shape, tiling).empty()) return tiling;
    }
    if (!may_shrink) {
      fail("K is ", shape.k, ", and cannot be done in tiles of ", planned.rows, "x",
           planned.columns, "x", planned.l1_depth, ": ", objection_to(chip, shape, planned));
    }
    wish.rows = round_up(planned.rows / 2, fractal);
    wish.columns = planned.columns;
  }
}

std::string entry_name(const KernelSource& kernel) {
  if (kernel.kind == KernelKind::swiglu) return "grouped_w8a8_swiglu";
  if (kernel.kind == KernelKind::grouped) return "grouped_w8a8";
  return is_mx(kernel.shape.format) ? concatenate(kernel.shape.format, "_matmul") : "w8a8";
}

std::string description_of(const KernelSource& kernel) {
  const auto [format, m, n, k] = kernel.shape;
  const Tiling& tiling = kernel.tiling;
  std::string text = concatenate(entry_name(kernel), ", M ", m, ", N ", n, ", K ", k, ", tiles of ",
                                 tiling.rows, "x", tiling.columns, "x", tiling.l1_depth, ", A ",
                                 tiling.resident_a ? "resident" : "streamed");
  if (kernel.kind == KernelKind::matmul) return text;
  return concatenate(text, ", groups ", kernel.groups, ", ",
                     kernel.whole_rows ? "row blocks" : "split columns");
}

std::vector<std::string> compiler_flags(const KernelSource& kernel, const Target& target) {
  const Tiling& tiling = kernel.tiling;
  std::vector<std::string> flags = {
      "--enable-hfusion-compile", "--enable-triton-kernel-compile",
      concatenate("--enable-auto-multi-buffer=", tiling.l1_stages > 1 ? "true" : "false"),
      concatenate("--limit-auto-multi-buffer-buffer=",
                  tiling.resident_a ? "only-vector" : "no-limit"),
      concatenate("--limit-auto-multi-buffer-of-local-buffer=",
                  tiling.l0c_stages > 1 ? "no-limit" : "no-l0c")};
  if (tiling.unit_flag) flags.emplace_back("--enable-hivm-unit-flag-sync");
  if (!is_mx(kernel.shape.format)) {
    flags.emplace_back("--disable-auto-inject-block-sync");
    flags.emplace_back("--enable-auto-bind-sub-block=false");
  }
  if (target.is_950()) flags.emplace_back("--disable-ffts");
  return flags;
}

/// Triton's calling convention: a lock and a workspace of the compiler's, and last the grid.
std::string module_text(const KernelSource& kernel) {
  std::string text = concatenate(
      "// ", description_of(kernel), "\n// For ", kernel.cores,
      " cube cores. manifest.json has the arguments and the compiler's flags.\nmodule ",
      is_mx(kernel.shape.format) ? "" : "attributes {hivm.disable_auto_tile_and_bind_subblock} ",
      "{\n  func.func @", entry_name(kernel),
      "(\n      %lock: memref<?xi8>, %workspace: memref<?xi8>,\n");
  for (std::size_t i = 0; i < kernel.arrays.size(); ++i) {
    const Argument& argument = kernel.arguments[i];
    text +=
        concatenate("      %", argument.name, ": memref<?x", kernel.arrays[i].element, ">,  // ");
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

}  // namespace
}  // namespace detail

std::vector<EmittedFile> emit(const Chip& chip, const MatmulShape& shape,
                              const EmitOptions& options) {
  using namespace detail;
  validate(chip, shape);
  check_request(shape, options);
  const Target& target = choose_target(chip, options.target);
  KernelSource kernel{options.kind, shape, options.groups,
                      plan_for_compiler(chip, shape, options.tiling), chip.cube_cores};
  // The groups are not known yet, so this takes them to be equal.
  const Index blocks = std::min(shape.m, options.groups) *
                       divide_up(divide_up(shape.m, options.groups), kernel.tiling.rows);
  kernel.whole_rows =
      options.kind == KernelKind::swiglu
          ? tilefold::detail::plan_whole_strips(blocks, kernel.cores, options.schedule)
          : options.schedule == RowSchedule::row_blocks;
  (is_mx(shape.format) ? write_mx_kernel : write_int8_kernel)(kernel);

  const Manifest manifest{.entry = entry_name(kernel),
                          .description = description_of(kernel),
                          .chip = chip.name,
                          .target = std::string(target.name),
                          .grid = {chip.cube_cores, 1, 1},
                          .flags = compiler_flags(kernel, target),
                          .arguments = kernel.arguments};
  std::vector<EmittedFile> files = {{manifest.source, module_text(kernel)},
                                    {manifest_name, to_json(manifest)}};
  if (options.kind == KernelKind::matmul) {
    const std::vector<std::int32_t> table = schedule_table(kernel);
    files.push_back(
        {kernel.arguments.back().file(),
         {reinterpret_cast<const char*>(table.data()), table.size() * sizeof table[0]}});
  }
  return files;
}

}  // namespace tilefold::ascend
