#pragma once

#include "cpu/block/source.hpp"
#include "cpu/team.hpp"
#include "plan/planner.hpp"

namespace tilefold::detail {

/// One multiplication, checked and planned. Its weights and options belong to the caller.
struct Operation {
  /// `rows` counts the rows of A, which differ from those of its view if it has a map.
  Operation(const Team& team, const Source& its_a, Index rows, const Weights& its_w,
            const MutableView& its_out, const MatmulOptions& its_options)
      : a(its_a),
        w(&its_w),
        out(its_out),
        options(&its_options),
        path(a.view.format, a.view.group, options->input_format, w->format, w->group),
        size{rows, w->shape.rows, w->shape.columns, w->format},
        blocking(plan_blocks(size, team.hardware(path.engine))),
        deferred(out.format != Format::int32 &&
                 (!team.tuning().early_write_out ||
                  (is_gated(options->activation.kind) && w->gated == Gated::none))) {}

  /// Whether results wait as float32 for a pass over whole rows.
  bool has_row_pass() const { return deferred || is_quantized(out.format); }

  Source a;
  const Weights* w;
  MutableView out;
  const MatmulOptions* options;
  Path path;
  MatmulSize size;
  Blocking blocking;
  /// Whether the epilogue stops after the bias, and the row pass does the rest.
  bool deferred;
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
