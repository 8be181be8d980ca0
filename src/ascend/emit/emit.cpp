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
  if (is_mx(shape.format) && shape.k % depth_step != 0) {
    fail("K is ", shape.k, ", and must be a multiple of 64, as the cube takes MX scales in pairs");
  }
  if (options.tiling.scale_depth != 0) {
    fail("an emitted kernel takes no scale depth: the compiler needs each slice's scales with it");
  }
}

/// A vector core holds half a tile of MX sums three times: two arriving, and the total.
Index mx_ub_bytes(Index rows, Index columns) {
  return rows / vectors_per_cube * columns * Index{3 * sizeof(float) + sizeof(std::uint16_t)};
}

Tiling plan_mx(const Chip& chip, const MatmulShape& shape, TilingOptions wish) {
  if (wish.resident_a.value_or(false)) {
    fail("an emitted MX kernel streams A: with A resident, every slice's sums need room in UB");
  }
  wish.resident_a = false;
  const bool may_shrink = wish.rows == 0;
  Tiling tiling = plan_tiling(chip, shape, wish);
  while (mx_ub_bytes(tiling.rows, tiling.columns) > chip.ub) {
    if (!may_shrink || tiling.rows == fractal) {
      fail("adding up a ", tiling.rows, "x", tiling.columns, " tile needs ",
           mx_ub_bytes(tiling.rows, tiling.columns), " bytes of UB, and ", chip.name, " has ",
           chip.ub);
    }
    wish.rows = round_up(tiling.rows / 2, fractal);
    wish.columns = tiling.columns;
    tiling = plan_tiling(chip, shape, wish);
  }
  return tiling;
}

/// Why the compiler could not place the buffers for slices of this depth, if it could not. It gives
/// a shallower last slice buffers of its own, in L1 and for MX sums in UB.
std::string depth_objection(const Chip& chip, const MatmulShape& shape, const Tiling& tiling) {
  const Index last = shape.k % tiling.l1_depth;
  if (last == 0 || shape.k < tiling.l1_depth || tiling.resident_a) return {};
  if (is_mx(shape.format)) return "the slices of an MX kernel must divide K";
  const Index bytes = tiling.l1_stages * (tiling.rows + tiling.columns) *
                      (tiling.l1_depth + round_up(last, panel_columns));
  if (bytes <= chip.l1) return {};
  return concatenate("with a last slice of ", last, " they need ", bytes, " bytes of L1, and ",
                     chip.name, " has ", chip.l1);
}

Tiling plan_for_compiler(const Chip& chip, const MatmulShape& shape, const EmitOptions& options) {
  Tiling tiling = is_mx(shape.format) ? plan_mx(chip, shape, options.tiling)
                                      : plan_tiling(chip, shape, options.tiling);
  if (const Index slices = divide_up(shape.k, tiling.l1_depth);
      tiling.resident_a && slices > most_resident_slices) {
    if (options.tiling.resident_a) {
      fail("a resident A would have ", slices, " slices, and the compiler can handle ",
           most_resident_slices);
    }
    TilingOptions streamed = options.tiling;
    streamed.resident_a = false;
    tiling = plan_tiling(chip, shape, streamed);
  }
  if (options.kind == KernelKind::swiglu && tiling.columns % (2 * panel_columns) != 0) {
    fail("a tile has ", tiling.columns, " columns, and SwiGLU needs a multiple of 64");
  }
  for (;; tiling.l1_depth -= depth_step) {
    const std::string objection = depth_objection(chip, shape, tiling);
    if (objection.empty()) return tiling;
    if (options.tiling.l1_depth != 0 || tiling.l1_depth == depth_step) {
      fail("K is ", shape.k, ", and cannot be cut into slices of ", tiling.l1_depth, ": ",
           objection);
    }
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
  KernelSource kernel{options.kind, shape, options.groups, plan_for_compiler(chip, shape, options),
                      chip.cube_cores};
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
