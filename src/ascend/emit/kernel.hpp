// What the parts of an emitted kernel share: the plan, the text and the arguments.
#pragma once

#include "ascend/emit/manifest.hpp"
#include "ascend/emit/writer.hpp"
#include "ascend/tiling.hpp"
#include "tilefold/ascend/emit.hpp"

namespace tilefold::ascend::detail {

struct KernelSource {
  KernelKind kind;
  MatmulShape shape;
  Index groups;
  Tiling tiling;
  Index cores;
  /// Whether one core has all the tiles of a block of rows.
  bool whole_rows = false;

  Writer writer = {};
  std::vector<Argument> arguments = {};
  /// As the function's signature has them.
  std::vector<Array> arrays = {};

  /// SwiGLU's tile is half gate and half up, and gives one column for two.
  Index halves() const { return kind == KernelKind::swiglu ? 2 : 1; }
  Index out_columns() const { return shape.n / halves(); }
  Index tile_columns() const { return tiling.columns / halves(); }
  Index tiles_across() const { return divide_up(out_columns(), tile_columns()); }

  /// Adds the next argument. `element` is MLIR's name for its type.
  Array declare(const Argument& argument, const std::string& element) {
    arguments.push_back(argument);
    return arrays.emplace_back(Array{argument.name, element, argument.shape.back()});
  }
};

/// Each declares the operands and writes the body. The last argument says where the tiles are.
void write_int8_kernel(KernelSource& kernel);
void write_mx_kernel(KernelSource& kernel);

}  // namespace tilefold::ascend::detail
