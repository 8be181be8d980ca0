#pragma once

#include <optional>

#include "cpu/kernel/kernel.hpp"
#include "cpu/source.hpp"
#include "plan/planner.hpp"

namespace tilefold::detail {

/// One multiplication, checked and planned. Its weights and options belong to the caller.
struct Operation {
  /// `rows` counts the rows of A, which differ from those of its view if it has a map.
  Operation(const Team& team, const Source& its_a, Index rows, const PackedWeights& weights,
            const MutableView& its_out, const MatmulOptions& its_options);

  /// The same with the up of joined weights in the place of the gate, if the gate's kernel cannot
  /// serve them both.
  std::optional<Operation> up_apart(const Team& team) const;

  /// The Grid of some panels of a group. Its tiles take the same panels of the gate and the up if
  /// they are joined.
  Grid grid(const Team& team, Index rows, Index k, Index panels) const;

  /// Whether results wait as float32 for a pass over whole rows.
  bool has_row_pass() const { return deferred || is_quantized(out.format); }

  Source a;
  /// The weights, or the gate and the up of joined ones. The path and the kernel are those of `w`.
  const Weights* w;
  const Weights* up;
  Gated gated;
  /// These hold for both.
  bool mostly_folded;
  bool all_folded;
  bool has_corrections;
  MutableView out;
  const MatmulOptions* options;
  Path path;
  KernelChoice kernel{};
  MatmulSize size;
  Blocking blocking;
  /// Whether the epilogue stops after the bias, and the row pass does the rest.
  bool deferred;

 private:
  void choose(const Team& team);
};

/// What one group multiplies. A dense matmul has one.
struct Part {
  Index operation = 0;
  /// The row of the bias, and the number that Steps see.
  Index group = 0;
  Index w_matrix = 0;
  Index out_matrix = 0;
  Range rows;
  Range k;
};

}  // namespace tilefold::detail
