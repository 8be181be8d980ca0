// A matmul kernel turns a block of rows of A and a panel of weights into sums. It owns everything
// in between: the form in which it stages A, the walk along K, the fetching, the scales and the
// corrections. The Job above it knows only this interface, and the tiles below it only registers.
//
//   integer_kernel.cpp     packed int8 or MXFP4 by integers, with one int32 sum where it can
//   amx_kernel.cpp         the same, with many rows on AMX
//   float_kernel.cpp       everything else that is packed, on bfloat16 or float32
//   scaled_kernel.cpp      integers with a scale for each step: ggml's types, int4, NVFP4, int8
//   decoded_kernel.cpp     the same weights against floats, and borrowed bfloat16 on AMX
//   lengthwise_kernel.cpp  all other floats that were borrowed
#pragma once

#include <memory>

#include "cpu/team.hpp"

namespace tilefold::detail {

struct Operation;

/// Each worker has its own, in its arena.
class MatmulKernel {
 public:
  /// Gets the finished sums of a panel and a few rows of A, with the scales that are still to
  /// apply.
  using Consumer = FunctionRef<void(Index panel, Range rows, const ScaleJob& sums)>;

  /// Prepares some rows of A, which then serve any number of panels.
  virtual void stage(Range rows, Range k) = 0;

  /// `w` is the operation's, or other weights that are stored as they are. `panels` is a batch
  /// within the limits of the operation's Blocking.
  virtual Route multiply(const Weights& w, Index matrix, Range panels, Consumer consume) = 0;

 protected:
  ~MatmulKernel() = default;
};

/// A kernel that gains nothing from a batch.
class PanelKernel : public MatmulKernel {
 public:
  Route multiply(const Weights& w, Index matrix, Range panels, Consumer consume) final;

 protected:
  using TileConsumer = FunctionRef<void(Range rows, const ScaleJob& sums)>;

  ~PanelKernel() = default;
  virtual Route multiply_panel(const Weights& w, Index matrix, Index panel,
                               TileConsumer consume) = 0;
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

/// `rows` counts those of all groups.
KernelChoice choose_kernel(const Kernels& kernels, const Path& path, const Weights& w, Index rows);

// Each is defined in its own file.
KernelChoice integer_kernel(const Kernels& kernels, const Path& path);
KernelChoice amx_kernel(const Path& path);
KernelChoice float_kernel(const Kernels& kernels, const Path& path);
KernelChoice scaled_kernel(const Kernels& kernels, const Path& path, Index rows);
KernelChoice lengthwise_kernel(const Kernels& kernels, const Path& path);
KernelChoice decoded_kernel(const Kernels& kernels, const Path& path);

}  // namespace tilefold::detail
