// A matmul kernel turns a block of rows of A and a panel of weights into sums. It owns everything
// in between: the form in which it stages A, the walk along K, the fetching, the scales and the
// corrections. The Job above it knows only this interface, and the tiles below it only registers.
//
//   int8_kernel.cpp     int8 by int8: one int32 sum, or one for each group of an unusual size
//   mx_kernel.cpp       integers with an MXFP4 operand: folded, or a float64 step for each block
//   amx_kernel.cpp      many rows of either of those on AMX, where one sum runs through all of K
//   scaled_kernel.cpp   ggml's types, groups of int8, and MXFP4 weights that do not fold
//   float_kernel.cpp    everything else, on bfloat16 or float32
#pragma once

#include <memory>

#include "cpu/team.hpp"

namespace tilefold::detail {

struct Operation;

/// Each worker has its own, in its arena.
class MatmulKernel {
 public:
  /// Gets the finished sums of a few rows of A, with the scales that are still to apply.
  using Consumer = FunctionRef<void(Range rows, const ScaleJob& sums)>;

  /// Prepares some rows of A, which then serve any number of panels.
  virtual void stage(Range rows, Range k) = 0;

  /// `w` is the operation's, or other weights that are stored as they are.
  virtual Route multiply(const Weights& w, Index matrix, Index panel, Consumer consume) = 0;

 protected:
  ~MatmulKernel() = default;
};

/// Returns null if the arena only counts.
using KernelMaker = MatmulKernel* (*)(Arena&, const Team&, const Operation&);

template <typename Kernel>
MatmulKernel* make_kernel(Arena& arena, const Team& team, const Operation& op) {
  auto* place = arena.take<Kernel>(1);
  if (place != nullptr) return std::construct_at(place, arena, team, op);
  [[maybe_unused]] const Kernel counted(arena, team, op);
  return nullptr;
}

/// What the planner needs to know of a kernel, and how a worker gets one.
struct KernelChoice {
  TileShape shape;
  KernelMaker make;
};

/// `stored` is the format that the weights were packed from, and `rows` counts those of all groups.
KernelChoice choose_kernel(const Kernels& kernels, const Path& path, Format stored, Index rows);

// Each is defined in its own file.
KernelChoice int8_kernel(const Kernels& kernels);
KernelChoice mx_kernel(const Kernels& kernels, const Path& path);
KernelChoice amx_kernel(const Path& path);
bool suits_amx(const Kernels& kernels, const Path& path, Index rows);
KernelChoice float_kernel(const Kernels& kernels, const Path& path);
KernelChoice scaled_kernel(const Kernels& kernels, const Path& path, Format stored);
/// Whether the scaled kernel takes groups of int8 that change scales after so many values.
bool is_scaled_step(Index values);

}  // namespace tilefold::detail
