// Integers with a float step for each block or group: ggml's types, int8 and int4 in groups, and
// MXFP4 that does not fold. NVFP4 has an integer step instead, where int32 holds the total. It
// walks K a span at a time. A few rows read the weights as they are packed, and more share a copy
// in L1. cpu/scaled_tiles.hpp says what happens within a span.
#include <algorithm>
#include <bit>
#include <numeric>

#include "cpu/operation.hpp"
#include "cpu/scaled_tiles.hpp"

namespace tilefold::detail {
namespace {

constexpr Index span_values = span_blocks * mx_block;
constexpr std::array<float, 2 * max_tile_rows * panel_width> zero_totals{};

const ScaledTiles& tiles_for(const ScaledTable& table, const Path& path, Format stored) {
  const bool is_short = path.engine == Engine::int8 && path.segment() == shortest_step;
  return is_short ? table.short_int8 : table.of(stored);
}

Index step_of(const Operation& op) {
  if (op.path.engine != Engine::scaled) return op.path.segment();
  if (is_int4(op.path.w)) return std::gcd(op.w->group, span_values);
  return op.path.w == Format::nvfp4 ? nv_block : block_layout(op.path.w).step;
}

class ScaledKernel final : public MatmulKernel {
 public:
  ScaledKernel(Arena& arena, const Team& team, const Operation& op);

  void stage(Range rows, Range k) override;
  Route multiply(const Weights& w, Index matrix, Index panel_index, Consumer consume) override;

 private:
  Span span(Index index) const;
  Index steps_in(Range blocks) const { return divide_up(blocks.size() * mx_block, step_); }
  bool stage_for(const ScaledTiles& tiles);
  float stage_row(Index row, Word* low, Word* high);
  ScaleJob finish(Index rows, bool folded) const;

  const Operation& op_;
  const Kernels& kernels_;
  const ScaledTiles& usual_;
  /// Whether the totals are float64, and so take two floats each.
  const bool exact_;
  const bool may_fold_;
  const bool fetches_;
  RowReader reader_;
  /// The values that share both operands' scales.
  Index step_;
  /// Those that share a scale of A, or 0 for all.
  Index scale_span_;
  Index capacity_;

  /// Those that the rows are staged for.
  const ScaledTiles* tiles_ = &usual_;
  Range rows_;
  Range k_;
  /// Those of `k_`, from the start of its first step.
  Range blocks_;
  Index tile_count_ = 0;
  Index span_count_ = 0;
  /// How many blocks the fetching is ahead.
  Index ahead_ = 0;
  /// Here, so that what all the panels share is set once.
  ScaledJob job_{};
  Panel panel_{};

  // A tile's rows on their way to being interleaved, `stride_` words apart.
  Index stride_;
  std::int16_t* isolated_;
  Word* low_;
  Word* high_;

  struct RowTile {
    Range rows;
    /// A panel folds for these rows if its `largest_norm` is below this.
    float norm_limit;
  };

  RowTile* row_tiles_;
  Span* spans_;
  /// `[span][tile]`, which is the order of their use and of their words.
  StagedSpan* staged_;
  Word* words_;
  WideDigits* wide_;
  /// `[step][row]` if A has groups, and otherwise `[row]`.
  float* row_scales_;
  /// The same for float64 totals, but with ones for scales that follow the whole sum.
  double* exact_row_scales_;

  ExpandedSpan* expanded_;
  Word* sums_;
  float* totals_;
};

ScaledKernel::ScaledKernel(Arena& arena, const Team& team, const Operation& op)
    : op_(op),
      kernels_(team.kernels()),
      usual_(tiles_for(*kernels_.scaled, op.path, op.w->stored)),
      exact_(op.path.exact_mx() || op.path.w == Format::nvfp4),
      may_fold_(op.path.w == Format::nvfp4),
      fetches_(team.tuning().double_buffering),
      reader_(arena, team.kernels(), op.path, op.size.k, false),
      step_(step_of(op)),
      scale_span_(op.path.a == Format::mxfp4 ? mx_block : std::min(op.path.a_group, max_k)),
      capacity_(op.blocking.block_rows) {
  const Range all = blocks_of({0, op.size.k});
  const Index height = std::min(tiles_->shape.rows, capacity_);
  const Index tiles = divide_up(capacity_, tiles_->shape.rows);
  const Index spans = divide_up(all.end, span_blocks);
  stride_ = bank_aware_stride(all.end * tiles_->wide_words + max_lanes, team.tuning());
  isolated_ = arena.take<std::int16_t>(all.end * mx_block);
  low_ = arena.take<Word>(height * stride_);
  high_ = arena.take<Word>(height * stride_);
  row_tiles_ = arena.take<RowTile>(tiles);
  spans_ = arena.take<Span>(spans);
  staged_ = arena.take<StagedSpan>(spans * tiles);
  words_ =
      arena.take<Word>(capacity_ * all.end * tiles_->shape.a_words + spans * tiles * max_lanes);
  wide_ = arena.take<WideDigits>(capacity_ * all.end * tiles_->wide_words + spans * tiles);
  const Index row_scales = capacity_ * (scale_span_ > 0 ? steps_in(all) + 1 : 1);
  row_scales_ = arena.take<float>(row_scales);
  exact_row_scales_ = arena.take<double>(exact_ ? row_scales : 0);
  // On every instruction set alike, so that a workspace for the fastest serves the portable one.
  job_.expanded = expanded_ = arena.take<ExpandedSpan>(capacity_ > 1 ? 1 : 0);
  sums_ = arena.take<Word>(steps_in({0, span_blocks}) * height * panel_width);
  totals_ = arena.take<float>(capacity_ * panel_width << int{exact_});
  job_.panel = &panel_;
  job_.sums = sums_;
  job_.row_scale_stride = scale_span_ > 0 ? capacity_ : 0;
  job_.strand_bytes = op.w->layout.strand_bytes;
}

Span ScaledKernel::span(Index index) const {
  const Index first = round_down(blocks_.begin, span_blocks) + index * span_blocks;
  const Range blocks = blocks_.intersect({first, first + span_blocks});
  const Index origin = blocks.begin * mx_block;
  const Range k = k_.intersect({origin, blocks.end * mx_block});
  return {blocks,
          {(k.begin - origin) / step_, divide_up(k.end - origin, step_)},
          std::countr_zero(std::uint64_t(divide_up(step_, mx_block)))};
}

void ScaledKernel::stage(Range rows, Range k) {
  rows_ = rows;
  k_ = k;
  blocks_ = blocks_of({round_down(k.begin, step_), k.end});
  tile_count_ = divide_up(rows.size(), tiles_->shape.rows);
  span_count_ = k.empty() ? 0 : divide_up(blocks_.end, span_blocks) - blocks_.begin / span_blocks;
  for (Index index = 0; index < span_count_; ++index) spans_[index] = span(index);
  // Several tiles each fetch an equal part of the next span.
  ahead_ = tile_count_ == 1 ? kernels_.streaming_distance / op_.w->layout.block_bytes : span_blocks;
  if (fetches_) {
    job_.strand_fetch.rate = divide_up(op_.w->layout.block_stride(), tile_count_);
    job_.side_fetch.rate = divide_up(op_.w->layout.side_rate, tile_count_);
  }
  if (!stage_for(usual_)) stage_for(tiles_for(*kernels_.scaled->widened, op_.path, op_.w->stored));
}

/// Gives up if the rows have too many wide words for these tiles.
bool ScaledKernel::stage_for(const ScaledTiles& tiles) {
  tiles_ = &tiles;
  WideDigits* wide = wide_;
  for (Index tile = 0; tile < tile_count_; ++tile) {
    const Range mine = Range{0, rows_.size()}.share(tile, tile_count_);
    float norm = 1;
    for (Index i = 0; i < mine.size() && !k_.empty(); ++i) {
      norm = std::max(norm, stage_row(mine.begin + i, low_ + i * stride_, high_ + i * stride_));
    }
    // A sum is at most the product of the two lengths. The margin covers their rounding.
    row_tiles_[tile] = {mine, may_fold_ ? 0.99F * 0x1p62F / norm : 0};
    for (Index index = 0; index < span_count_; ++index) {
      const Range blocks = spans_[index].blocks;
      const Index before = blocks.begin - blocks_.begin;
      const Index turn = index * tile_count_ + tile;
      // Staging writes up to a vector past its end.
      Word* const words =
          words_ + turn * max_lanes +
          (before * rows_.size() + mine.begin * blocks.size()) * tiles_->shape.a_words;
      staged_[turn] = {words, wide};
      wide = tiles_->stage(low_ + before * digit_words, high_ + before * tiles_->wide_words,
                           stride_, mine.size(), spans_[index], words, wide);
    }
    const Index listed = wide - wide_ - (tile + 1) * span_count_;
    if (listed * tiles.wide_limit > rows_.size() * blocks_.size() * digit_words) return false;
  }
  return true;
}

/// Returns the square of the row's length, if the tiles may fold.
float ScaledKernel::stage_row(Index row, Word* low, Word* high) {
  const EncodedRow encoded = reader_.integers(op_.a, op_.a.row(rows_.begin + row));
  const Index origin = blocks_.begin * mx_block;
  const std::int16_t* values = encoded.values();
  if (k_ != Range{0, op_.size.k}) {
    std::fill_n(isolated_, blocks_.size() * mx_block, 0);
    std::copy(values + k_.begin, values + k_.end, isolated_ + k_.begin - origin);
    values = isolated_;
  }
  tiles_->split(values, blocks_.size(), low, high);
  const Index end = scale_span_ > 0 ? k_.end : origin + 1;
  for (Index k = origin, i = row; k < end; k += step_, i += capacity_) {
    row_scales_[i] = encoded.scales()[scale_span_ > 0 ? Word(k) / Word(scale_span_) : 0];
    if (exact_) exact_row_scales_[i] = op_.path.a_scale_follows() ? 1 : row_scales_[i];
  }
  return may_fold_ ? kernels_.stage.sum_of_squares(values, blocks_.size()) : 0;
}

/// The results of the job that has just taken the last span.
ScaleJob ScaledKernel::finish(Index rows, bool folded) const {
  float* const results = exact_ ? reinterpret_cast<float*>(sums_) : job_.totals;
  if (folded) {
    const float* const units = panel_.scales() + panel_width;
    kernels_.epilogue.dequantize({job_.totals, true, rows, units, nullptr}, nullptr, results);
  } else if (exact_) {
    kernels_.sum.round_to_float(reinterpret_cast<double*>(job_.totals), rows, results);
  }
  return {results, false, rows, op_.path.w_scale_follows() ? panel_.scales() : nullptr,
          op_.path.a_scale_follows() ? job_.row_scales : nullptr};
}

Route ScaledKernel::multiply(const Weights& w, Index matrix, Index panel_index, Consumer consume) {
  const Panel& panel = panel_ = w.panel(matrix, panel_index);
  const bool expands = rows_.size() > tiles_->shape.direct_rows;
  const auto by_height = expands ? &TilesByHeight::expanded : &TilesByHeight::packed;
  const auto rows_of = [this](Range tile) {
    return Range{rows_.begin + tile.begin, rows_.begin + tile.end};
  };
  const std::span row_tiles(row_tiles_, tile_count_);
  if (span_count_ == 0) {
    for (const RowTile& tile : row_tiles) {
      consume(rows_of(tile.rows), {zero_totals.data(), false, tile.rows.size(), nullptr, nullptr});
    }
  }
  Route route = {"scaled", expands, false};
  route.widened = tiles_ != &usual_;
  // Panels follow each other in the strands and in the side data, so the fetches run straight on
  // into the next one.
  const Fetch strands = Fetch::of(panel.bytes, w.layout.block_stride()).after(ahead_);
  const Fetch side = Fetch::of(panel.side, w.layout.side_rate).after(ahead_);

  ScaledJob& job = job_;
  Index first_scale = 0;
  const StagedSpan* staged = staged_;
  for (Index index = 0; index < span_count_; ++index) {
    const Span& span = spans_[index];
    job.span = span;
    if (fetches_) {
      job.strand_fetch.from = strands.after(span.blocks.begin).from;
      job.side_fetch.from = side.after(span.blocks.begin).from;
    }
    if (expands) tiles_->expand(panel, span, *expanded_);
    for (const auto& [tile, norm_limit] : row_tiles) {
      const bool folds = may_fold_ && panel.notes->largest_norm < norm_limit;
      route.stepwise |= !folds;
      job.a = *staged++;
      job.row_scales = row_scales_ + first_scale + tile.begin;
      if (exact_) job.exact_row_scales = exact_row_scales_ + first_scale + tile.begin;
      job.totals = totals_ + (tile.begin * panel_width << int{exact_});
      job.before = index == 0 ? zero_totals.data() : job.totals;
      ((folds ? tiles_->folded : tiles_->stepwise).*by_height)[tile.size() - 1](job);
      job.strand_fetch.from += span.blocks.size() * job.strand_fetch.rate;
      job.side_fetch.from += span.blocks.size() * job.side_fetch.rate;
      if (index == span_count_ - 1) consume(rows_of(tile), finish(tile.size(), folds));
    }
    first_scale += span.steps.end * job.row_scale_stride;
  }
  return route;
}

}  // namespace

bool is_scaled_step(Index values) { return values >= shortest_step && span_values % values == 0; }

KernelChoice scaled_kernel(const Kernels& kernels, const Path& path, Format stored) {
  KernelChoice choice = {tiles_for(*kernels.scaled, path, stored).shape, make_kernel<ScaledKernel>};
  choice.shape.direct_format = path.w;
  return choice;
}

}  // namespace tilefold::detail
