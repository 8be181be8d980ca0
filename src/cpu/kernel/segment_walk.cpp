#include "cpu/kernel/segment_walk.hpp"

#include <algorithm>

#include "cpu/float_environment.hpp"

namespace tilefold::detail {
namespace {

/// With this few rows, every tile reads its weights once and in order.
constexpr Index streaming_rows = 2;

}  // namespace

SegmentWalk::SegmentWalk(Arena& arena, const Team& team, const Operation& op, const char* name)
    : op_(op),
      kernels_(team.kernels()),
      engine_(kernels_[op.path.engine]),
      a_(arena, team, op),
      name_(name),
      tuning_(team.tuning()) {
  const Index rows = op.blocking.block_rows;
  const Index chunk = std::min(op.blocking.expanded_chunk, divide_up(op.size.k, mx_block));
  expanded_ = arena.take<Word>(chunk * engine_.shape.expanded_words * panel_width);
  sums_ = arena.take<Word>(rows * panel_width);
  wide_ = arena.take<const WideWord*>(divide_up(rows, engine_.shape.rows));
}

void SegmentWalk::stage(Range rows, Range k) {
  a_.stage(rows, k);
  rows_ = rows;
  tiles_ = a_.expands() ? &engine_.expanded : &engine_.packed_for(op_.w->format);
}

Route SegmentWalk::multiply_panel(const Weights& w, Index matrix, Index panel_index,
                                  TileConsumer consume) {
  const Panel panel = w.panel(matrix, panel_index);
  fetch_notes(w, matrix, panel_index);
  const std::span<const RowTile> tiles = a_.tiles();
  const auto rows_of = [this](const RowTile& tile) {
    return Range{rows_.begin + tile.rows.begin, rows_.begin + tile.rows.end};
  };
  Route route = {name_, a_.expands(), false};
  if (a_.chunks().empty()) {
    std::fill_n(sums_, rows_.size() * panel_width, 0);
    for (const RowTile& tile : tiles) {
      consume(rows_of(tile),
              {sums(tile), op_.path.has_raw_sums(), tile.rows.size(), nullptr, nullptr});
    }
  }
  std::ranges::transform(tiles, wide_, &RowTile::wide);
  for (const Chunk& chunk : a_.chunks()) {
    const Piece piece = {&panel, chunk.blocks, expanded_};
    begin_chunk(piece);
    Fetch fetch = fetch_ahead(panel, chunk.blocks);
    for (Index index = 0; index < std::ssize(tiles); ++index) {
      const RowTile& tile = tiles[index];
      route.widened |= tile.widened;
      if (is_stepwise(tile, panel)) {
        route.stepwise = true;
        add_segments(chunk, index, piece, fetch);
      } else {
        add_chunk(chunk, index, piece, fetch);
      }
      fetch = fetch.after(chunk.blocks.size());
      if (&chunk == &a_.chunks().back()) consume(rows_of(tile), finish(tile, panel));
    }
  }
  return route;
}

void SegmentWalk::begin_chunk(const Piece& piece) {
  if (a_.expands()) engine_.expand(piece, expanded_);
}

bool SegmentWalk::is_stepwise(const RowTile& /*tile*/, const Panel& /*panel*/) const {
  return op_.path.grouped();
}

/// Panels follow each other in each strand, so the fetch runs straight on into the next one. Each
/// tile fetches an equal part of the next chunk, unless there is only the latency to cover.
Fetch SegmentWalk::fetch_ahead(const Panel& panel, Range blocks) const {
  if (!tuning_.double_buffering) return {};
  const Fetch here = Fetch::of(panel.words(blocks.begin, 0), panel.layout->block_stride());
  if (rows_.size() <= streaming_rows) return {here.from + kernels_.streaming_distance, here.rate};
  return here.after(blocks.size()).shared_by(std::ssize(a_.tiles()));
}

/// Asks for the small arrays of the coming panels, which would each stall a stream of few rows.
void SegmentWalk::fetch_notes(const Weights& w, Index matrix, Index index) const {
  if (!tuning_.double_buffering || index + 2 >= w.order.panels()) return;
  const Panel next = w.panel(matrix, index + 1);
  const std::span<const Correction> corrections = next.notes->corrections;
  constexpr std::size_t per_line = cache_line / sizeof(Correction);
  for (std::size_t i = 0; i < corrections.size(); i += per_line)
    __builtin_prefetch(&corrections[i]);
  for (Index i = 0; i < std::min(w.layout.side_bytes, word_row_bytes); i += cache_line)
    __builtin_prefetch(next.side + i);
  __builtin_prefetch(next.notes + 1);
  __builtin_prefetch(&next.notes[1].corrections + 1);
  asm volatile("");  // or GCC drops the call, because a prefetch has no effect that it knows of
}

void SegmentWalk::add_chunk(const Chunk& chunk, Index tile_index, const Piece& piece, Fetch fetch) {
  const RowTile& tile = a_.tiles()[tile_index];
  const Range all = blocks_of(a_.segments().k());
  const bool first = chunk.blocks.begin == all.begin;
  add_piece({a_.words(chunk, tile, chunk.staged.begin), piece, sums(tile),
             first ? a_.starts(a_.segments().count()) + tile.rows.begin : nullptr, fetch},
            tile_index, chunk.staged.begin);
  if (chunk.blocks.end == all.end) add_corrections(tile, *piece.panel, all, 0);
}

void SegmentWalk::add_segments(const Chunk& chunk, Index tile_index, const Piece& piece,
                               Fetch fetch) {
  const RowTile& tile = a_.tiles()[tile_index];
  const Segments& segments = a_.segments();
  for (Index segment = chunk.segments.begin; segment < chunk.segments.end; ++segment) {
    const Range all = blocks_of(segments.range(segment));
    const Range blocks = all.intersect(chunk.blocks);
    const Index skipped = blocks.begin - chunk.blocks.begin;
    const Index staged = segments.staged(segment, blocks.begin);
    const Word* expanded = expanded_ + skipped * engine_.shape.expanded_words * panel_width;
    const bool first = blocks.begin == all.begin;
    add_piece({a_.words(chunk, tile, staged),
               {piece.panel, blocks, expanded},
               sums(tile),
               first ? a_.starts(segment) + tile.rows.begin : nullptr,
               fetch.after(skipped)},
              tile_index, staged);
    if (blocks.end != all.end) continue;
    add_corrections(tile, *piece.panel, all, segments.staged(segment, all.begin));
    end_segment(tile, piece, segment);
  }
}

void SegmentWalk::add_piece(const TileJob& job, Index tile_index, Index staged) {
  const RowTile& tile = a_.tiles()[tile_index];
  const Index rows = tile.rows.size();
  if (tile.widened) {
    TileJob widened = job;
    widened.a = tile.values + staged * value_words * rows;
    return engine_.widened.multiply[rows - 1](widened);
  }
  const SubnormalsAsZero flushing(op_.path.engine == Engine::bfloat16);
  tiles_->multiply[rows - 1](job);
  if (const WideWord*& wide = wide_[tile_index]; wide != nullptr) {
    wide = tiles_->add_wide(wide, staged, job.w, static_cast<std::int32_t*>(job.sums));
  }
}

/// `staged` is the copy of the first of `blocks`.
void SegmentWalk::add_corrections(const RowTile& tile, const Panel& panel, Range blocks,
                                  Index staged) {
  if (tile.values == nullptr || panel.notes->corrections.empty()) return;
  const std::span<const Correction> corrections = panel.corrections(blocks);
  kernels_.sum.add_corrections(corrections.data(), std::ssize(corrections),
                               (blocks.begin - staged) * mx_block, tile.values, tile.rows.size(),
                               reinterpret_cast<std::int32_t*>(sums(tile)));
}

const float* SegmentWalk::column_scales(const Panel& panel, Index segment) const {
  const Index group = op_.path.w_group;
  const Index first = group > 0 ? a_.segments().range(segment).begin / group * panel_width : 0;
  return panel.scales() + first;
}

ScaleJob SegmentWalk::result(const RowTile& tile, const Panel& panel, const void* totals,
                             bool integers) const {
  return {totals, integers, tile.rows.size(), op_.path.w_scale_follows() ? panel.scales() : nullptr,
          op_.path.a_scale_follows() ? row_scales(tile, a_.segments().count()) : nullptr};
}

}  // namespace tilefold::detail
