#include "cpu/epilogue.hpp"

#include <algorithm>
#include <limits>

#include "formats/access.hpp"
#include "support/fetch.hpp"

namespace tilefold::detail {
namespace {

/// Calls `visit(columns, offset)` for each run of a panel's columns that are neighbours in the
/// output, with the place of its first one in the panel.
template <typename Visit>
void for_each_run(const PanelColumns& columns, const Visit& visit) {
  if (columns.is_contiguous()) {
    visit(Range{columns.low.begin, std::max(columns.low.end, columns.high.end)}, 0);
  } else {
    visit(columns.low, 0);
    visit(columns.high, half_panel);
  }
}

bool has_int32_bias(const MatmulOptions& options) {
  return options.bias && options.bias->format == Format::int32;
}

}  // namespace

Index WaitingRows::stride_for(const Operation& op, const Tuning& tuning) {
  return bank_aware_stride(round_up(op.deferred ? op.size.n : op.out.shape.columns, mx_block),
                           tuning);
}

Epilogue::Epilogue(Arena& arena, const Team& team, const Operation& op)
    : op_(op),
      options_(*op.options),
      kernels_(team.kernels()),
      is_plain_(is_float(op.out.format) && op.out.strides.column == 1 && !op.deferred &&
                !op.w->order.paired && options_.activation.kind == ActivationKind::none &&
                !options_.residual && options_.steps.empty() && !has_int32_bias(options_)),
      codec_(arena, kernels_, is_quantized(op.out.format) ? op.out.shape.columns : 0,
             op.out.format),
      values_(arena.take<float>(max_tile_rows * panel_width + max_lanes)),
      bias_(arena.take<Word>(panel_width)),
      gates_(arena.take<float>(
          op.up == nullptr ? 0 : (op.blocking.batch_rows + max_tile_rows) * panel_width)) {}

void Epilogue::begin_part(const Part& part, const WaitingRows& waiting) {
  part_ = part;
  out_ = op_.out.matrix(part.out_matrix);
  waiting_ = waiting;
}

void Epilogue::fetch_output(Range rows, Range panels) const {
  if (!is_plain_ || rows.size() > 1) return;
  const Index first = panels.begin * panel_width;
  const Index count = std::min(panels.size() * panel_width, op_.w->shape.rows - first);
  fetch_lines(
      addresses_of(element_address(out_, rows.begin, first), count * element_size(out_.format)),
      true);
}

void Epilogue::begin_panel(Index panel, bool up, Index first_row) {
  columns_ = op_.w->order.columns(panel);
  if (up) columns_ = columns_.shifted(op_.w->shape.rows);
  up_ = up;
  first_row_ = first_row;
  if (!options_.bias && out_.format != Format::int32) return;
  std::fill_n(bias_, panel_width, 0);
  if (!options_.bias) return;
  const Index row = options_.bias->shape.rows > 1 ? part_.group : 0;
  for_each_run(columns_, [&](Range columns, Index offset) {
    const View bias = options_.bias->columns(columns.begin, columns.size());
    if (bias.format == Format::int32) return copy_elements(bias, row, bias_ + offset);
    load_floats(kernels_, bias, row, reinterpret_cast<float*>(bias_ + offset));
  });
}

void Epilogue::apply(Index first_row, const ScaleJob& sums) {
  const Range rows = {first_row, first_row + sums.rows};
  if (out_.format == Format::int32)
    return store_raw_sums(rows, static_cast<const std::int32_t*>(sums.sums));
  if (is_plain_ && columns_.high.end == columns_.low.begin + panel_width) {
    return kernels_.epilogue.write(out_.format, sums, float_bias(),
                                   element_address(out_, rows.begin, columns_.low.begin),
                                   row_bytes(rows));
  }
  scale_and_add_bias(rows, sums);
  if (op_.deferred) {
    for_each_run(columns_, [&](Range columns, Index offset) {
      store(rows, columns, values_ + offset, true);
    });
  } else if (op_.up != nullptr && is_gated(options_.activation.kind)) {
    meet_gate(rows);
  } else {
    activate_and_store(rows, columns_);
  }
}

/// Makes of a panel of the gate and one of the up the two that Gated::halves would have had.
void Epilogue::meet_gate(Range rows) {
  float* const gates = gates_ + (rows.begin - first_row_) * panel_width;
  float* const ups = gates_ + op_.blocking.batch_rows * panel_width;
  std::copy_n(values_, rows.size() * panel_width, up_ ? ups : gates);
  if (!up_) return;
  const PanelColumns columns = columns_.shifted(-op_.w->shape.rows);
  for (const auto& [run, offset] : {std::pair(columns.low, Index{0}), {columns.high, half_panel}}) {
    if (run.empty()) continue;
    for (Index i = 0; i < rows.size() * panel_width; i += panel_width) {
      std::memcpy(values_ + i, gates + i + offset, half_panel * sizeof(float));
      std::memcpy(values_ + i + half_panel, ups + i + offset, half_panel * sizeof(float));
    }
    activate_and_store(rows, {run, {}});
  }
}

void Epilogue::store_raw_sums(Range rows, const std::int32_t* sums) {
  using Limits = std::numeric_limits<std::int32_t>;
  for (Index row = rows.begin; row < rows.end; ++row, sums += panel_width) {
    std::array<std::int32_t, panel_width> results;
    for (Index i = 0; i < panel_width; ++i) {
      results[i] = std::clamp<std::int64_t>(std::int64_t{sums[i]} + std::int32_t(bias_[i]),
                                            Limits::min(), Limits::max());
    }
    for_each_run(columns_, [&](Range columns, Index offset) {
      copy_items(element_address(out_, row, columns.begin), out_.strides.column, &results[offset],
                 1, columns.size(), sizeof(std::int32_t));
    });
  }
}

void Epilogue::scale_and_add_bias(Range rows, ScaleJob sums) {
  const float* bias = float_bias();
  if (has_int32_bias(options_)) {
    const auto* integers = static_cast<const std::int32_t*>(sums.sums);
    for (Index i = 0; i < rows.size() * panel_width; ++i) {
      values_[i] =
          static_cast<float>(std::int64_t{integers[i]} + std::int32_t(bias_[i % panel_width]));
    }
    sums.sums = values_;
    sums.integers = false;
    bias = nullptr;
  }
  const auto dequantize = kernels_.epilogue.dequantize;
  if (options_.steps.empty()) return dequantize(sums, bias, values_);
  dequantize({sums.sums, sums.integers, sums.rows, nullptr, nullptr}, nullptr, values_);
  run_steps(Stage::sum, rows, columns_);
  dequantize({values_, false, sums.rows, sums.column_scales, sums.row_scales}, nullptr, values_);
  run_steps(Stage::scale, rows, columns_);
  dequantize({values_, false, sums.rows, nullptr, nullptr}, bias, values_);
  run_steps(Stage::bias, rows, columns_);
}

void Epilogue::activate_and_store(Range rows, PanelColumns columns) {
  if (is_gated(options_.activation.kind)) {
    if (op_.gated == Gated::interleaved) {
      kernels_.epilogue.separate(values_, rows.size());
      columns.low = {columns.low.begin / 2, std::max(columns.low.end, columns.high.end) / 2};
    }
    columns.high = {};
  }
  if (options_.activation.kind != ActivationKind::none) {
    kernels_.epilogue.activate(options_.activation, values_, rows.size());
  }
  run_steps(Stage::activation, rows, columns);
  if (options_.residual) {
    for_each_run(columns,
                 [&](Range run, Index offset) { add_residual(rows, run, values_ + offset); });
  }
  run_steps(Stage::residual, rows, columns);
  for_each_run(columns, [&](Range run, Index offset) {
    store(rows, run, values_ + offset, is_quantized(out_.format));
  });
}

void Epilogue::add_residual(Range rows, Range columns, float* values) {
  const View residual =
      options_.residual->matrix(part_.out_matrix).columns(columns.begin, columns.size());
  for (Index row = rows.begin; row < rows.end; ++row, values += panel_width) {
    std::array<float, panel_width> floats;
    load_floats(kernels_, residual, row, floats.data());
    kernels_.row.add_scaled(values, floats.data(), 1.0F, columns.size());
  }
}

/// Writes to the waiting rows if `waits`, and otherwise to the output.
void Epilogue::store(Range rows, Range columns, const float* values, bool waits) const {
  if (waits) {
    kernels_.epilogue.store(Format::float32, values, rows.size(), columns.size(),
                            reinterpret_cast<std::byte*>(waiting_.row(rows.begin) + columns.begin),
                            waiting_.stride * Index{sizeof(float)});
  } else if (out_.strides.column == 1) {
    kernels_.epilogue.store(out_.format, values, rows.size(), columns.size(),
                            element_address(out_, rows.begin, columns.begin), row_bytes(rows));
  } else {
    for (Index row = rows.begin; row < rows.end; ++row, values += panel_width) {
      store_floats(kernels_, values, out_.columns(columns.begin, columns.size()), row);
    }
  }
}

void Epilogue::run_steps(Stage stage, Range rows, const PanelColumns& columns) {
  for (const Step& step : options_.steps) {
    if (step.after != stage) continue;
    for_each_run(columns, [&](Range run, Index offset) {
      step.apply({values_ + offset, panel_width, rows.size(), run.size(), rows.begin, run.begin,
                  part_.group});
    });
  }
}

/// Results overwrite the waiting rows from the left, and never overtake what is still to be read.
void Epilogue::resume_deferred(Range rows) {
  const ColumnOrder order = {op_.size.n,
                             is_gated(options_.activation.kind) && op_.gated != Gated::interleaved};
  std::fill_n(values_, rows.size() * panel_width, 0.0F);
  for (Index panel = 0; panel < order.panels(); ++panel) {
    const PanelColumns columns = order.columns(panel);
    for_each_run(columns, [&](Range run, Index offset) {
      for (Index row = 0; row < rows.size(); ++row) {
        std::copy_n(waiting_.row(rows.begin + row) + run.begin, run.size(),
                    values_ + row * panel_width + offset);
      }
    });
    activate_and_store(rows, columns);
  }
}

void Epilogue::row_pass(Range rows) {
  const Index columns = out_.shape.columns;
  for (Index index = 0; index < divide_up(rows.size(), max_tile_rows); ++index) {
    const Range few = rows.chunk(index, max_tile_rows);
    if (op_.deferred) resume_deferred(few);
    if (!is_quantized(out_.format)) continue;
    for (Index row = few.begin; row < few.end; ++row) {
      float* values = waiting_.row(row);
      std::fill(values + columns, values + round_up(columns, mx_block), 0.0F);
      codec_.write({values}, out_, row, options_.scale_rule,
                   Fetch::of(values + waiting_.stride, mx_block * sizeof(float)));
    }
  }
}

}  // namespace tilefold::detail
