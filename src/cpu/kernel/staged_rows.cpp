#include "cpu/kernel/staged_rows.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

namespace tilefold::detail {
namespace {

/// Interleaving writes up to a vector past its end.
constexpr Index spill = max_lanes;

/// Folded operands have no segments of their own. `in_blocks` says whether some `precise` row is
/// not folded.
Index segment_size(const Operation& op, bool in_blocks) {
  const Path& path = op.path;
  if (in_blocks) return mx_block;
  return path.grouped() || path.a == Format::mxfp4 || !op.all_folded ? path.segment() : 0;
}

Index scale_span_of(const Path& path, bool in_blocks) {
  return in_blocks || (path.a == Format::mxfp4 && path.on_integers()) ? mx_block : path.a_group;
}

}  // namespace

StagedRows::StagedRows(Arena& arena, const Team& team, const Operation& op)
    : op_(op),
      kernels_(team.kernels()),
      engine_(kernels_[op.path.engine]),
      reader_(arena, kernels_, op.path, op.size.k, op.mostly_folded),
      segments_({0, op.size.k}, segment_size(op, op.path.precise)),
      capacity_(op.blocking.block_rows),
      scale_span_(scale_span_of(op.path, op.path.precise)),
      keeps_values_(op.path.on_integers() && (op.has_corrections || engine_.wide_limit > 0)) {
  const TileShape& shape = engine_.shape;
  const Index blocks = segments_.staged_blocks();
  const Index height = std::min(shape.rows, capacity_);
  const Index tiles = divide_up(capacity_, shape.rows);
  const Index chunks = blocks / std::min(op.blocking.packed_chunk, op.blocking.expanded_chunk) + 1;
  const auto unless = [](bool unused, Index count) { return unused ? 0 : count; };

  stride_ = bank_aware_stride(blocks * std::max(shape.a_words, value_words) + spill, team.tuning());
  isolated_ = arena.take<Word>(blocks * mx_block);
  row_words_ = arena.take<Word>(height * stride_);
  row_high_ = arena.take<Word>(unless(!op.path.on_integers(), height * stride_));
  row_values_ = arena.take<Word>(unless(!keeps_values_, height * stride_));
  high_ = arena.take<Word>(height * blocks * engine_.wide_words + spill);
  tiles_ = arena.take<RowTile>(tiles);
  chunks_ = arena.take<Chunk>(chunks);
  starts_ = arena.take<std::int32_t>(capacity_ *
                                     (1 + unless(engine_.weight_offset == 0, segments_.count())));
  scales_ = arena.take<float>(capacity_ * (1 + unless(scale_span_ == 0, segments_.count())));
  words_ = arena.take<Word>(capacity_ * blocks * shape.a_words + chunks * 2 * spill);
  values_ = arena.take<Word>(unless(!keeps_values_, capacity_ * blocks * value_words + spill));
  wide_ = arena.take<WideWord>(capacity_ * blocks * engine_.wide_words + tiles);
}

void StagedRows::stage(Range rows, Range k) {
  if (!try_to_stage(rows, k, false)) try_to_stage(rows, k, true);
}

/// Gives up at a `precise` row that is not folded, unless it stages `in_blocks`.
bool StagedRows::try_to_stage(Range rows, Range k, bool in_blocks) {
  const TileShape& shape = engine_.shape;
  segments_ = Segments(k, segment_size(op_, in_blocks));
  scale_span_ = scale_span_of(op_.path, in_blocks);
  expands_ = !op_.kernel.shape.reads_packed(op_.w->format, rows.size());
  tile_count_ = divide_up(rows.size(), shape.rows);
  cut_chunks(rows.size());
  const Index blocks = segments_.staged_blocks();
  WideWord* wide = wide_;
  for (Index index = 0; index < tile_count_; ++index) {
    RowTile& tile = tiles_[index] = {Range{0, rows.size()}.share(index, tile_count_), true, 0,
                                     nullptr, nullptr};
    const Index height = tile.rows.size();
    bool is_wide = false;
    for (Index row = tile.rows.begin; row < tile.rows.end; ++row) {
      is_wide |= stage_row(op_.a.row(rows.begin + row), row, tile);
    }
    if (op_.path.precise && !tile.folded && !in_blocks) return false;
    for (const Chunk& chunk : chunks()) {
      kernels_.stage.interleave(row_words_ + chunk.staged.begin * shape.a_words, stride_, height,
                                chunk.staged.size() * shape.a_words,
                                words(chunk, tile, chunk.staged.begin));
    }
    if (is_wide) {
      kernels_.stage.interleave(row_high_, stride_, height, blocks * engine_.wide_words, high_);
      WideWord* const end =
          kernels_.stage.list_wide(high_, height, blocks * engine_.wide_words, wide);
      *end = last_wide_word;
      tile.widened = (end - wide) * engine_.wide_limit > height * blocks * digit_words;
      if (!tile.widened) tile.wide = std::exchange(wide, end + 1);
    }
    if (keeps_values_ && (op_.has_corrections || tile.widened)) {
      Word* values = values_ + tile.rows.begin * blocks * value_words;
      kernels_.stage.interleave(row_values_, stride_, height, blocks * value_words, values);
      tile.values = values;
    }
  }
  return true;
}

void StagedRows::cut_chunks(Index rows) {
  const Range k = segments_.k();
  const Range all = blocks_of(k);
  const Index limit = expands_ ? op_.blocking.expanded_chunk : op_.blocking.packed_chunk;
  chunk_count_ = k.empty() ? 0 : divide_up(all.size(), limit);
  Index offset = 0;
  for (Index index = 0; index < chunk_count_; ++index) {
    const Range blocks = all.share(index, chunk_count_);
    const Range within = k.intersect({blocks.begin * mx_block, blocks.end * mx_block});
    const Range segments = {segments_.at(within.begin), segments_.at(within.end - 1) + 1};
    const Range staged = {segments_.staged(segments.begin, blocks.begin),
                          segments_.staged(segments.end - 1, blocks.end - 1) + 1};
    chunks_[index] = {blocks, segments, staged, offset};
    offset += round_up(rows * staged.size() * engine_.shape.a_words + spill, spill);
  }
}

/// Returns whether the row has wide words.
bool StagedRows::stage_row(Index source_row, Index row, RowTile& tile) {
  const Index blocks = segments_.staged_blocks();
  const Index offset = (row - tile.rows.begin) * stride_;
  if (!op_.path.on_integers()) {
    const RowReader::Floats floats = reader_.floats(op_.a, source_row);
    const std::span slice(floats.values + segments_.k().begin, segments_.k().size());
    // NaN makes every result NaN in the tiles as well.
    const bool extreme =
        floats.extreme && std::ranges::none_of(slice, [](float x) { return std::isnan(x); });
    tile.extreme_rows |= std::uint32_t{extreme} << (row - tile.rows.begin);
    keep_scales(floats.scales, row);
    starts_[row] = 0;
    return engine_.stage(isolate_segments(floats.values), blocks, row_words_ + offset, nullptr);
  }
  const EncodedRow encoded = reader_.integers(op_.a, source_row);
  const std::int16_t* values = isolate_segments(encoded.values());
  tile.folded = tile.folded && encoded.folded();
  op_.path.precise ? keep_precise_scales(encoded, row) : keep_scales(encoded.scales(), row);
  keep_starts(values, row);
  if (keeps_values_) {
    std::memcpy(row_values_ + offset, values, blocks * value_words * sizeof(Word));
  }
  return engine_.stage(values, blocks, row_words_ + offset, row_high_ + offset);
}

/// The staged blocks of a row.
template <typename T>
const T* StagedRows::isolate_segments(const T* values) {
  const Range k = segments_.k();
  if (segments_.aligned() && k == Range{0, op_.size.k}) return values;
  auto* isolated = reinterpret_cast<T*>(isolated_);
  std::fill_n(isolated, segments_.staged_blocks() * mx_block, T{0});
  for (Index segment = 0; segment < segments_.count(); ++segment) {
    const Range range = segments_.range(segment);
    const Index block = segments_.staged(segment, range.begin / mx_block);
    std::copy(values + range.begin, values + range.end,
              isolated + block * mx_block + range.begin % mx_block);
  }
  return isolated;
}

void StagedRows::keep_scales(const float* scales, Index row) {
  if (scale_span_ == 0) {
    scales_[row] = scales == nullptr ? 1.0F : scales[0];
    return;
  }
  const Index count = segments_.count();
  const Index first = segments_.k().begin / scale_span_;
  const bool one_each = op_.path.segment() == scale_span_;
  for (Index segment = 0; segment < count; ++segment) {
    const Index index = one_each ? first + segment : segments_.range(segment).begin / scale_span_;
    scales_[segment * capacity_ + row] = scales[index];
  }
  scales_[count * capacity_ + row] = count == 0 ? 1.0F : scales[first];
}

/// The row's own scale follows the whole sum, so the blocks of a folded row count once each.
void StagedRows::keep_precise_scales(const EncodedRow& encoded, Index row) {
  const Index count = scale_span_ == 0 ? 0 : segments_.count();
  const float* const blocks = encoded.scales() + 1 + segments_.k().begin / mx_block;
  for (Index segment = 0; segment < count; ++segment) {
    scales_[segment * capacity_ + row] = encoded.folded() ? 1 : blocks[segment];
  }
  scales_[count * capacity_ + row] = encoded.scales()[0];
}

void StagedRows::keep_starts(const std::int16_t* values, Index row) {
  if (engine_.weight_offset == 0) {
    starts_[row] = 0;
    return;
  }
  Word total = 0;
  const Index count = segments_.count();
  for (Index segment = 0; segment < count; ++segment) {
    const Range blocks = blocks_of(segments_.range(segment));
    const Word sum = kernels_.stage.sum(values + segments_.staged(segment, blocks.begin) * mx_block,
                                        blocks.size());
    const Word start = sum * Word(-engine_.weight_offset);
    starts_[segment * capacity_ + row] = std::int32_t(start);
    total += start;
  }
  starts_[count * capacity_ + row] = std::int32_t(total);
}

}  // namespace tilefold::detail
