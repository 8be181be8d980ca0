// What the parts of an emitted kernel share: the plan, the text and the arguments.
#pragma once

#include "ascend/emit/manifest.hpp"
#include "ascend/emit/writer.hpp"
#include "ascend/tiling.hpp"
#include "tilefold/ascend/emit.hpp"

namespace tilefold::ascend::detail {

struct KernelSource {
  const Chip& chip;
  MatmulShape shape;
  EmitOptions options;
  Tiling tiling;
  /// Whether one core has all the tiles of a block of rows.
  bool whole_rows = false;
  std::optional<ExchangePlan> exchange = {};

  Writer writer = {};
  std::vector<Argument> arguments = {};
  /// As the function's signature has them.
  std::vector<Array> arrays = {};

  bool is(KernelKind kind) const { return options.kind == kind; }
  /// Whether the rows come in groups, each with weights of its own.
  bool has_experts() const { return is(KernelKind::grouped) || is(KernelKind::swiglu); }
  Index cores() const { return chip.cube_cores; }
  Index ranks() const { return exchange ? exchange->ranks : 1; }

  /// SwiGLU's tile is half gate and half up, and gives one column for two.
  Index halves() const { return is(KernelKind::swiglu) ? 2 : 1; }
  Index out_columns() const { return shape.n / halves(); }
  Index tile_columns() const { return tiling.columns / halves(); }
  Index tiles_across() const { return divide_up(out_columns(), tile_columns()); }

  /// Adds the next argument. `element` is MLIR's name for its type.
  Array declare(const Argument& argument, const std::string& element) {
    arguments.push_back(argument);
    return arrays.emplace_back(
        Array{argument.name, element, argument.shape.empty() ? 1 : argument.shape.back()});
  }

  /// Adds the argument `out`, in 16-bit floats. `steps` of its rounding are allowed.
  Array declare_output(const std::vector<Index>& sizes, double steps = 0) {
    const bool is_half = options.output_format == Format::float16;
    return declare({"out", std::string(to_string(options.output_format)), sizes, Role::output,
                    steps * 0x1p-14, steps * (is_half ? 0x1p-10 : 0x1p-7)},
                   is_half ? "f16" : "bf16");
  }
};

/// The planner's tiling, within what the compiler and the vector cores can take.
Tiling plan_for_compiler(const Chip& chip, const MatmulShape& shape, const EmitOptions& options);

/// The rows that an MX kernel's vector core converts at a time, or 0 if the tile is too large.
Index mx_piece_rows(const Chip& chip, const Tiling& tiling, bool bias);

/// Each declares the operands and writes the body. The last array says where the tiles are.
void write_int8_kernel(KernelSource& kernel);
void write_mx_kernel(KernelSource& kernel);

}  // namespace tilefold::ascend::detail
