#include "cpu/block/block.hpp"

#include <algorithm>
#include <numeric>

namespace tilefold::detail {
namespace {

/// With this few rows, every tile reads its weights once and in order. It then fetches just this
/// many bytes ahead in each strand, which measured faster than a whole chunk.
constexpr Index streaming_rows = 2;
constexpr Index streaming_distance = 512;

constexpr auto ones = [] {
  std::array<float, panel_width> values{};
  values.fill(1.0F);
  return values;
}();

}  // namespace

Block::Block(Arena& arena, const Team& team, const Operation& op)
    : op_(op),
      tuning_(team.tuning()),
      kernels_(team.kernels()),
      engine_(kernels_[op.path.engine]),
      a_(arena, team, op) {
  const Index rows = op.blocking.block_rows;
  const Index chunk = std::min(op.blocking.expanded_chunk, divide_up(op.size.k, mx_block));
  const Index exact_rows = op.path.on_integers() ? 0 : std::min(rows, engine_.shape.rows) + 1;
  expanded_ = arena.take<Word>(chunk * engine_.shape.expanded_words * panel_width);
  sums_ = arena.take<Word>(rows * panel_width);
  wide_ = arena.take<const WideWord*>(divide_up(rows, engine_.shape.rows));
  totals_ = arena.take<double>(op.path.segment() > 0 ? rows * panel_width : 0);
  const Index longest = std::max(op.blocking.expanded_chunk, op.blocking.packed_chunk);
  const Index scaled = op.path.engine == Engine::mxfp4 ? divide_up(op.size.k, mx_block) : 0;
  block_scales_ = arena.take<float>(std::min(longest, scaled) * panel_width);
  exact_ = arena.take<double>(exact_rows * op.size.k);
}

void Block::stage(Range rows, Range k) {
  if (tuning_.resident_a && rows == rows_ && k == a_.segments().k()) return;
  a_.stage(rows, k);
  rows_ = rows;
  tiles_ = a_.expands() ? &engine_.expanded : &engine_.packed;
}

void Block::multiply(Index matrix, Index panel_index, Consumer consume) {
  const Panel panel = op_.w->panel(matrix, panel_index);
  fetch_notes(matrix, panel_index);
  const std::span<const RowTile> tiles = a_.tiles();
  const auto hand_over = [&](const RowTile& tile) {
    consume({rows_.begin + tile.rows.begin, rows_.begin + tile.rows.end}, finish(tile, panel));
  };
  if (a_.chunks().empty()) std::ranges::for_each(tiles, hand_over);
  std::ranges::transform(tiles, wide_, &RowTile::wide);
  for (const Chunk& chunk : a_.chunks()) {
    const Piece piece = {&panel, chunk.blocks, expanded_};
    if (a_.expands()) engine_.expand(piece, expanded_);
    if (has_block_scales(panel)) kernels_.sum.decode_scales(piece, block_scales_);
    Fetch fetch = fetch_ahead(panel, chunk.blocks);
    for (Index index = 0; index < std::ssize(tiles); ++index) {
      add_chunk(chunk, index, piece, fetch);
      fetch = fetch.after(chunk.blocks.size());
      if (&chunk == &a_.chunks().back()) hand_over(tiles[index]);
    }
  }
}

/// Whether each segment has its own sums and scales. If not, one sum runs through all of K.
bool Block::is_stepwise(const RowTile& tile, const Panel& panel) const {
  return op_.path.grouped() || !tile.folded || has_block_scales(panel);
}

bool Block::has_block_scales(const Panel& panel) const {
  return op_.path.engine == Engine::mxfp4 && !panel.notes->folded;
}

/// Panels follow each other in each strand, so the fetch runs straight on into the next one. Each
/// tile fetches an equal part of the next chunk, unless there is only the latency to cover.
Fetch Block::fetch_ahead(const Panel& panel, Range blocks) const {
  if (!tuning_.double_buffering) return {};
  const Fetch here = Fetch::of(panel.words(blocks.begin, 0), panel.layout->block_stride());
  if (rows_.size() <= streaming_rows) return {here.from + streaming_distance, here.rate};
  return here.after(blocks.size()).shared_by(std::ssize(a_.tiles()));
}

/// Asks for the small arrays of the coming panels, which would each stall a stream of few rows.
void Block::fetch_notes(Index matrix, Index index) const {
  if (!tuning_.double_buffering || index + 2 >= op_.w->order.panels()) return;
  const Panel next = op_.w->panel(matrix, index + 1);
  const std::span<const Correction> corrections = next.notes->corrections;
  constexpr std::size_t per_line = cache_line / sizeof(Correction);
  for (std::size_t i = 0; i < corrections.size(); i += per_line)
    __builtin_prefetch(&corrections[i]);
  for (Index i = 0; i <= std::min(op_.w->scale_count, panel_width); i += half_panel)
    __builtin_prefetch(next.scales + i);
  __builtin_prefetch(next.notes + 1);
  __builtin_prefetch(&next.notes[1].corrections + 1);
  asm volatile("");  // or GCC drops the call, because a prefetch has no effect that it knows of
}

void Block::add_chunk(const Chunk& chunk, Index tile_index, const Piece& piece, Fetch fetch) {
  const RowTile& tile = a_.tiles()[tile_index];
  const Segments& segments = a_.segments();
  const Panel& panel = *piece.panel;
  if (!is_stepwise(tile, panel)) {
    const Range all = blocks_of(segments.k());
    const bool first = chunk.blocks.begin == all.begin;
    add_piece({a_.words(chunk, tile, chunk.staged.begin), piece, sums(tile),
               first ? a_.starts(segments.count()) + tile.rows.begin : nullptr, fetch},
              tile_index, chunk.staged.begin);
    if (chunk.blocks.end == all.end) add_corrections(tile, panel, all, 0);
    return;
  }
  for (Index segment = chunk.segments.begin; segment < chunk.segments.end; ++segment) {
    const Range all = blocks_of(segments.range(segment));
    const Range blocks = all.intersect(chunk.blocks);
    const Index skipped = blocks.begin - chunk.blocks.begin;
    const Index staged = segments.staged(segment, blocks.begin);
    const Word* expanded = expanded_ + skipped * engine_.shape.expanded_words * panel_width;
    const bool first = blocks.begin == all.begin;
    add_piece({a_.words(chunk, tile, staged),
               {&panel, blocks, expanded},
               sums(tile),
               first ? a_.starts(segment) + tile.rows.begin : nullptr,
               fetch.after(skipped)},
              tile_index, staged);
    if (blocks.end != all.end) continue;
    add_corrections(tile, panel, all, segments.staged(segment, all.begin));
    add_to_total(tile, segment,
                 has_block_scales(panel) ? block_scales_ + skipped * panel_width
                                         : column_scales(panel, segment));
  }
}

void Block::add_piece(const TileJob& job, Index tile_index, Index staged) {
  tiles_->multiply[a_.tiles()[tile_index].rows.size() - 1](job);
  if (const WideWord*& wide = wide_[tile_index]; wide != nullptr) {
    wide = tiles_->add_wide(wide, staged, job.w, static_cast<std::int32_t*>(job.sums));
  }
}

/// `staged` is the copy of the first of `blocks`.
void Block::add_corrections(const RowTile& tile, const Panel& panel, Range blocks, Index staged) {
  if (tile.values == nullptr || panel.notes->corrections.empty()) return;
  const std::span<const Correction> corrections = panel.corrections(blocks);
  kernels_.sum.add_corrections(corrections.data(), std::ssize(corrections),
                               (blocks.begin - staged) * mx_block, tile.values, tile.rows.size(),
                               reinterpret_cast<std::int32_t*>(sums(tile)));
}

/// The scales of int8 weights in a segment, or the units of folded ones.
const float* Block::column_scales(const Panel& panel, Index segment) const {
  const Index group = op_.path.w_group;
  return panel.scales + (group > 0 ? a_.segments().range(segment).begin / group * panel_width : 0);
}

void Block::add_to_total(const RowTile& tile, Index segment, const float* weight_scales) {
  const Path& path = op_.path;
  ScaleJob job = {sums(tile), path.on_integers(), tile.rows.size(), weight_scales,
                  a_.scales(segment) + tile.rows.begin};
  // On a float path, expanding the weights has applied any MX scales.
  if (path.w_scale_follows() || !(path.on_integers() || path.w == Format::int8)) {
    job.column_scales = ones.data();
  }
  if (segment == 0) std::fill_n(total<double>(tile), job.rows * panel_width, 0.0);
  if (path.a_scale_follows()) job.row_scales = ones.data();
  if (path.exact_mx()) {
    kernels_.sum.add_scaled_double(job, total<double>(tile));
  } else {
    kernels_.sum.add_scaled_float(job, total<float>(tile));
  }
}

ScaleJob Block::finish(const RowTile& tile, const Panel& panel) {
  const Path& path = op_.path;
  const Index rows = tile.rows.size();
  const Index count = a_.segments().count();
  const float* row_scales = a_.scales(count) + tile.rows.begin;
  auto* floats = reinterpret_cast<float*>(sums(tile));
  ScaleJob result = {floats, false, rows, path.w_scale_follows() ? panel.scales : nullptr,
                     path.a_scale_follows() ? row_scales : nullptr};
  if (count == 0) {
    std::fill_n(floats, rows * panel_width, 0.0F);
    return {floats, path.has_raw_sums(), rows, nullptr, nullptr};
  }
  if (is_stepwise(tile, panel)) {
    if (path.exact_mx()) {
      kernels_.sum.round_to_float(total<double>(tile), rows, floats);
    } else {
      result.sums = floats = total<float>(tile);
    }
  } else if (path.exact_mx()) {
    const ScaleJob units = {floats, true, rows, is_mx(path.w) ? panel.scales : nullptr,
                            is_mx(path.a) ? row_scales : nullptr};
    kernels_.epilogue.dequantize(units, nullptr, floats);
  } else {
    result.integers = path.on_integers();
  }
  if (!path.on_integers() && (tile.extreme_rows != 0 || panel.notes->extreme_columns != 0)) {
    redo_extremes(tile, panel, floats);
  }
  return result;
}

/// Computes in float64 the few results that the float tiles may have got wrong.
void Block::redo_extremes(const RowTile& tile, const Panel& panel, float* sums) {
  const Segments& segments = a_.segments();
  const Index k = op_.size.k;
  const Index rows = tile.rows.size();
  double* const w = exact_ + rows * k;
  for (Index row = 0; row < rows; ++row) {
    a_.reader().exact_values(op_.a, op_.a.row(rows_.begin + tile.rows.begin + row),
                             exact_ + row * k);
  }
  for (Index column = 0; column < panel_width; ++column) {
    const std::uint32_t redone =
        (panel.notes->extreme_columns >> column & 1) != 0 ? ~0U : tile.extreme_rows;
    if (redone != 0) unpack_column(panel, column, segments.k().end, w);
    for (Index row = 0; row < rows; ++row) {
      if ((redone >> row & 1) == 0) continue;
      double total = 0;
      for (Index segment = 0; segment < segments.count(); ++segment) {
        const Range range = segments.range(segment);
        double sum =
            std::inner_product(w + range.begin, w + range.end, exact_ + row * k + range.begin, 0.0);
        if (op_.path.w_group > 0) sum *= column_scales(panel, segment)[column];
        if (op_.path.a_group > 0) sum *= a_.scales(segment)[tile.rows.begin + row];
        total += sum;
      }
      sums[row * panel_width + column] = static_cast<float>(total);
    }
  }
}

}  // namespace tilefold::detail
