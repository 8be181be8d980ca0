#include "cpu/kernel/amx_rows.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/kernel/staged_rows.hpp"

namespace tilefold::detail {
namespace {

/// A second tile takes 32 cycles a step or more, which is what the sparse pass takes for this many
/// words. Normally distributed activations have about seven.
constexpr Index sparse_words_per_step = 10;

}  // namespace

StagedDigits::StagedDigits(Arena& arena, const Team& team, const Operation& op)
    : op_(op),
      kernels_(team.kernels()),
      reader_(arena, kernels_, op.path, op.size.k, op.mostly_folded),
      band_rows_(kernels_[op.path.engine].shape.rows),
      blocks_(blocks_of({0, op.size.k})),
      stride_(bank_aware_stride(blocks_.size() * value_words + max_lanes, team.tuning())) {
  const Index rows = op.blocking.block_rows;
  const Index low_tiles = divide_up(rows, amx_rows);
  const Index high_tiles = op.path.precise || is_mx(op.path.a) ? low_tiles : 0;
  isolated_ = arena.take<std::int16_t>(blocks_.size() * mx_block);
  band_values_ = arena.take<Word>(op.has_corrections ? band_rows_ * stride_ : 0);
  tiles_ = arena.take<DigitTile>(low_tiles + high_tiles);
  // High digits are written to the next free tile, even if they are all zero.
  words_ =
      arena.take<Word>((low_tiles + std::max<Index>(high_tiles, 1)) * (1 + steps()) * amx_words);
  values_ =
      arena.take<Word>(op.has_corrections ? rows * blocks_.size() * value_words + max_lanes : 0);
  wide_ = arena.take<WideWord>(high_tiles * (steps() * sparse_words_per_step + 1));
  scales_ = arena.take<float>(rows);
}

bool StagedDigits::stage(Range rows, Range k) {
  row_count_ = rows.size();
  blocks_ = blocks_of(k);
  tile_count_ = next_band_ = 0;
  wide_end_ = wide_;
  for (Index index = 0; index < divide_up(row_count_, amx_rows); ++index) {
    const Range tile = Range{0, row_count_}.chunk(index, amx_rows);
    Word* const low = words_of(tile_count_);
    Word* const high = words_of(tile_count_ + 1);
    Index wide_words = 0;
    for (Index row = tile.begin; row < tile.end; ++row) {
      const EncodedRow encoded = reader_.integers(op_.a, op_.a.row(rows.begin + row));
      if (!encoded.folded()) return false;
      const std::int16_t* values = isolate(encoded.values(), k);
      const Index place = (row - tile.begin) * amx_row_words;
      const Word sum = kernels_.stage.sum(values, blocks_.size());
      std::fill_n(low + place, amx_row_words, sum * Word(-weight_offset));
      wide_words += kernels_.amx->stage(values, blocks_.size(), low + amx_words + place,
                                        high + amx_words + place);
      scales_[row] = encoded.scales()[0];
      if (op_.has_corrections) keep_values(values, row);
    }
    tiles_[tile_count_++] = {tile.begin, false, low, nullptr};
    if (wide_words > 0) place_high_digits(tile.size(), wide_words);
  }
  return true;
}

/// For the last tile, whose high digits lie in the next free one.
void StagedDigits::place_high_digits(Index rows, Index wide_words) {
  DigitTile& low = tiles_[tile_count_ - 1];
  Word* const high = words_of(tile_count_);
  if (wide_words > steps() * sparse_words_per_step) {
    std::fill_n(high, amx_words, 0);
    tiles_[tile_count_++] = {low.first_row, true, high, nullptr};
    return;
  }
  low.wide = wide_end_;
  wide_end_ = kernels_.amx->list_wide(high + amx_words, rows, steps(), wide_end_);
  *wide_end_++ = last_wide_word;
}

/// The blocks of a row that `k` touches, with zeros outside it.
const std::int16_t* StagedDigits::isolate(const std::int16_t* values, Range k) {
  if (k == Range{0, op_.size.k}) return values;
  std::fill_n(isolated_, blocks_.size() * mx_block, 0);
  std::copy(values + k.begin, values + k.end, isolated_ + k.begin % mx_block);
  return isolated_;
}

void StagedDigits::keep_values(const std::int16_t* row_values, Index row) {
  const Range rows = band(next_band_);
  const Index words = blocks_.size() * value_words;
  std::memcpy(band_values_ + (row - rows.begin) * stride_, row_values, words * sizeof(Word));
  if (row + 1 < rows.end) return;
  kernels_.stage.interleave(band_values_, stride_, rows.size(), words, values(rows));
  ++next_band_;
}

Word* StagedDigits::values(Range band) const {
  return values_ + band.begin * blocks_.size() * value_words;
}

}  // namespace tilefold::detail
