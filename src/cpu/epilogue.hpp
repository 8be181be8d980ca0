// The chain of steps on a finished tile, and the pass over whole rows that some outputs need.
#pragma once

#include "cpu/operation.hpp"

namespace tilefold::detail {

/// Rows of float32 that wait for the row pass. `first_row` is the row of the output at `values`.
struct WaitingRows {
  float* values = nullptr;
  Index stride = 0;
  Index first_row = 0;

  float* row(Index index) const { return values + (index - first_row) * stride; }
  /// The `stride` for an operation's rows.
  static Index stride_for(const Operation& op, const Tuning& tuning);
};

class Epilogue {
 public:
  Epilogue(Arena& arena, const Team& team, const Operation& op);

  /// `waiting` is used if the operation has a row pass.
  void begin_part(const Part& part, const WaitingRows& waiting);
  /// A single row is finished in one burst after each batch, which would wait for every line.
  void fetch_output(Range rows, Range panels) const;
  /// Of joined weights, a batch of the gate's panels comes first and then the same ones of `up`.
  /// Meanwhile row r of this panel waits at place `r - first_row` among those of the batch.
  void begin_panel(Index panel, bool up, Index first_row);
  void apply(Index first_row, const ScaleJob& sums);

  /// Finishes rows whose panels have all been applied.
  void row_pass(Range rows);

 private:
  const float* float_bias() const {
    return options_.bias ? reinterpret_cast<const float*>(bias_) : nullptr;
  }
  /// The stride of a single row may be anything.
  Index row_bytes(Range rows) const {
    return rows.size() == 1 ? 0 : out_.strides.row * element_size(out_.format);
  }
  void store_raw_sums(Range rows, const std::int32_t* sums);
  void scale_and_add_bias(Range rows, ScaleJob sums);
  void meet_gate(Range rows);
  void activate_and_store(Range rows, PanelColumns columns);
  void add_residual(Range rows, Range columns, float* values);
  void store(Range rows, Range columns, const float* values, bool waits) const;
  void run_steps(Stage stage, Range rows, const PanelColumns& columns);
  void resume_deferred(Range rows);

  const Operation& op_;
  const MatmulOptions& options_;
  const Kernels& kernels_;
  /// Whether scaled sums and their bias can go straight to the output.
  const bool is_plain_;
  RowCodec codec_;
  /// `[rows][32]`
  float* values_;
  /// Float32 or int32 in the order of the panel.
  Word* bias_;
  /// If gate and up are joined for a gated activation: the rows of a batch of the gate's panels,
  /// which wait for the up's, and room for a tile of those.
  float* gates_;
  Part part_;
  MutableView out_;
  WaitingRows waiting_;
  PanelColumns columns_;
  bool up_ = false;
  Index first_row_ = 0;
};

}  // namespace tilefold::detail
