#include "cpu/kernel/segment_walk.hpp"

#include <algorithm>

#include "cpu/float_environment.hpp"
#include "support/fetch.hpp"

namespace tilefold::detail {
namespace {

/// With this few rows, every tile reads its weights once and in order.
constexpr Index streaming_rows = 2;

/// Folded operands have no segments of their own. `in_blocks` says whether some `precise` row is
/// not folded.
Summing summing_of(const Operation& op, Range k, bool in_blocks) {
  const Path& path = op.path;
  if (in_blocks) return {k, mx_block, mx_block};
  const bool has_units = path.a == Format::mxfp4;
  return {k, path.grouped() || has_units || !op.all_folded ? path.segment() : 0,
          has_units && path.on_integers() ? mx_block : path.a_group};
}

}  // namespace

SegmentWalk::SegmentWalk(Arena& arena, const Team& team, const Operation& op,
                         const TileShape& shape, const char* name)
    : op_(op),
      kernels_(team.kernels()),
      engine_(kernels_[op.path.engine]),
      a_(arena, team, op, engine_.form, summing_of(op, {0, op.size.k}, op.path.precise)),
      shape_(shape),
      name_(name),
      tuning_(team.tuning()) {
  const Index rows = op.blocking.block_rows;
  const Index chunk = std::min(op.blocking.expanded_chunk, divide_up(op.size.k, mx_block));
  expanded_ = arena.take<Word>(chunk * shape.expanded_words * panel_width);
  sums_ = arena.take<Word>(round_up(rows, max_tile_rows) * panel_width);
  totals_ = arena.take<float>(op.path.grouped() ? rows * panel_width : 0);
  wide_ = arena.take<const WideWord*>(divide_up(rows, shape.rows));
}

void SegmentWalk::stage(Range rows, Range k) {
  if (!a_.stage(rows, engine_.form, summing_of(op_, k, false))) {
    a_.stage(rows, engine_.form, summing_of(op_, k, true));
  }
  expands_ = !shape_.reads_packed(op_.w->format, rows.size());
  tiles_ = expands_ ? &engine_.expanded : &engine_.packed_for(op_.w->format);
  const Index limit = expands_ ? op_.blocking.expanded_chunk : op_.blocking.packed_chunk;
  chunk_count_ = k.empty() ? 0 : divide_up(blocks_of(k).size(), limit);
}

Route SegmentWalk::multiply_panel(const Weights& w, Index matrix, Index panel_index,
                                  TileConsumer consume) {
  const Panel panel = w.panel(matrix, panel_index);
  fetch_notes(w, matrix, panel_index);
  const std::span<const RowTile> tiles = a_.tiles();
  const Range rows = a_.rows();
  Route route = {name_, expands_, false};
  if (chunk_count_ == 0) {
    std::fill_n(sums_, rows.size() * panel_width, 0);
    for (const RowTile& tile : tiles) {
      consume(tile.rows.after(rows.begin),
              {sums(tile), op_.path.has_raw_sums(), tile.rows.size(), nullptr, nullptr});
    }
  }
  std::ranges::transform(tiles, wide_, &RowTile::wide);
  for (Index chunk = 0; chunk < chunk_count_; ++chunk) {
    const Piece piece = {&panel, blocks_of(a_.segments().k()).share(chunk, chunk_count_),
                         expanded_};
    begin_chunk(piece);
    Fetch fetch =
        fetch_ahead(panel, piece.blocks, rows.size() <= streaming_rows ? 0 : std::ssize(tiles));
    for (Index index = 0; index < std::ssize(tiles); ++index) {
      const RowTile& tile = tiles[index];
      route.widened |= tile.widened;
      if (is_stepwise(tile, panel)) {
        route.stepwise = true;
        add_segments(index, piece, fetch);
      } else {
        add_chunk(index, piece, fetch);
      }
      fetch = fetch.after(piece.blocks.size());
      if (chunk + 1 == chunk_count_) consume(tile.rows.after(rows.begin), finish(tile, panel));
    }
  }
  return route;
}

void SegmentWalk::begin_chunk(const Piece& piece) {
  if (expands_) engine_.expand(piece, expanded_);
}

bool SegmentWalk::is_stepwise(const RowTile& /*tile*/, const Panel& /*panel*/) const {
  return op_.path.grouped();
}

/// Panels follow each other in each strand, so the fetch runs straight on into the next one.
Fetch SegmentWalk::fetch_ahead(const Panel& panel, Range blocks, Index shares) const {
  if (!tuning_.double_buffering) return {};
  const Fetch here = Fetch::of(panel.words(blocks.begin, 0), panel.layout->block_stride());
  if (shares == 0) return {here.from + kernels_.streaming_distance, here.rate};
  return here.after(blocks.size()).shared_by(shares);
}

/// Asks for the small arrays of the coming panels, which would each stall a stream of few rows.
void SegmentWalk::fetch_notes(const Weights& w, Index matrix, Index index) const {
  if (!tuning_.double_buffering || index + 2 >= w.order.panels()) return;
  const Panel next = w.panel(matrix, index + 1);
  const std::span<const Correction> corrections = next.notes->corrections;
  fetch_lines(addresses_of(corrections.data(), std::ssize(corrections)));
  fetch_lines(addresses_of(next.side, std::min(w.layout.side_bytes, word_row_bytes)));
  fetch_lines(addresses_of(next.notes + 1));
}

void SegmentWalk::add_chunk(Index tile_index, const Piece& piece, Fetch fetch) {
  const RowTile& tile = a_.tiles()[tile_index];
  const Range all = blocks_of(a_.segments().k());
  const Index staged = piece.blocks.begin - all.begin;
  a_.fetch_next(tile, staged);
  add_piece({a_.words(tile, staged), piece, sums(tile),
             staged == 0 ? a_.starts(a_.segments().count()) + tile.rows.begin : nullptr, fetch},
            tile_index, staged);
  if (piece.blocks.end == all.end) add_corrections(tile, *piece.panel, all, 0);
}

void SegmentWalk::add_segments(Index tile_index, const Piece& piece, Fetch fetch) {
  const RowTile& tile = a_.tiles()[tile_index];
  const Segments& segments = a_.segments();
  const Range touched = segments.touching(piece.blocks);
  for (Index segment = touched.begin; segment < touched.end; ++segment) {
    const Range all = blocks_of(segments.range(segment));
    const Range blocks = all.intersect(piece.blocks);
    const Index skipped = blocks.begin - piece.blocks.begin;
    const Index staged = segments.staged(segment, blocks.begin);
    const Word* expanded = expanded_ + skipped * shape_.expanded_words * panel_width;
    const bool first = blocks.begin == all.begin;
    add_piece({a_.words(tile, staged),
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

void SegmentWalk::add_to_totals(const ScaleJob& job, const RowTile& tile, Index segment) {
  if (segment == 0) std::fill_n(totals(tile), job.rows * panel_width, 0.0F);
  kernels_.sum.add_scaled_float(job, totals(tile));
}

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
          op_.path.a_scale_follows() ? tile.scales + tile.rows.begin : nullptr};
}

}  // namespace tilefold::detail
