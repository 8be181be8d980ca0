#include "cpu/kernel/staged_rows.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "cpu/scaled_tiles.hpp"

namespace tilefold::detail {
namespace {

/// Interleaving writes up to a vector past its end, and the scaled form reads as many blocks past
/// it.
constexpr Index spill = max_lanes;

}  // namespace

StagedRows::StagedRows(Arena& arena, const Team& team, const Operation& op, const RowForm& form,
                       const Summing& summing)
    : op_(op),
      kernels_(team.kernels()),
      reader_(arena, kernels_, op.path, op.size.k, op.mostly_folded),
      capacity_(round_up(op.blocking.block_rows, std::max<Index>(form.padding, 1))),
      keeps_values_(op.path.on_integers() && form.scaled == nullptr &&
                    (op.has_corrections || (form.wide_limit > 1 && form.dense == Dense::values))) {
  adopt(form, summing);
  const Index blocks = blocks_.size();
  const Index height = std::min(std::max(form.rows, form.padding), capacity_);
  const Index tiles = divide_up(capacity_, form.rows);
  const Index high_words = op.path.on_integers() ? blocks * form.wide_words : 0;
  const Index segments = segments_.count();
  const auto only = [](bool is_used, Index count) { return is_used ? count : 0; };

  const Index longest = std::max({form.block_words, form.wide_words, value_words});
  stride_ = bank_aware_stride((blocks + spill) * longest, team.tuning());
  isolated_ = arena.take<Word>(blocks * mx_block);
  row_words_ = arena.take<Word>(height * stride_);
  row_high_ = arena.take<Word>(only(op.path.on_integers(), height * stride_));
  row_values_ = arena.take<Word>(only(keeps_values_, height * stride_));
  row_scales_ = arena.take<float>(only(form.scaled != nullptr, height * stride_));
  tiles_ = arena.take<RowTile>(tiles);
  starts_ = arena.take<std::int32_t>(capacity_ * (1 + only(form.weight_offset != 0, segments)));
  scales_ = arena.take<float>(capacity_ * (1 + only(has_segment_scales(), segments)));
  words_ = arena.take<Word>(capacity_ * blocks * form.tile_words + spill);
  const bool keeps_high = form.dense == Dense::digits && (op.path.precise || is_mx(op.path.a));
  high_ = arena.take<Word>((keeps_high ? capacity_ : height) * high_words + spill);
  values_ = arena.take<Word>(only(keeps_values_, capacity_ * blocks * value_words + spill));
  wide_ = arena.take<WideWord>(capacity_ * high_words / form.wide_limit + tiles);
}

void StagedRows::adopt(const RowForm& form, const Summing& summing) {
  form_ = form;
  summing_ = summing;
  segments_ = Segments(summing.k, summing.segment);
  const Index first = summing.k.begin / mx_block;
  const Index begin = round_down(first, form.first_block);
  const Index count = summing.k.empty() ? 0 : first - begin + segments_.staged_blocks();
  blocks_ = {begin, begin + round_up(count, form.blocks)};
}

bool StagedRows::stage(Range rows, const RowForm& form, const Summing& summing) {
  adopt(form, summing);
  rows_ = rows;
  wide_end_ = wide_;
  high_end_ = high_;
  const Range all = {0, rows.size()};
  tile_count_ = divide_up(all.size(), form.padding > 0 ? form.padding : form.rows);
  for (Index index = 0; index < tile_count_; ++index) {
    const Range own =
        form.padding > 0 ? all.chunk(index, form.padding) : all.share(index, tile_count_);
    tiles_[index] = {own, std::max(form.padding, own.size()),
                     words_ + own.begin * blocks_.size() * form.tile_words,
                     scales(segments_.count())};
    if (!blocks_.empty() && !stage_tile(tiles_[index])) return false;
  }
  return true;
}

bool StagedRows::stage_tile(RowTile& tile) {
  bool is_wide = false;
  for (Index row = tile.rows.begin; row < tile.rows.end; ++row) {
    if (op_.path.on_integers()) {
      is_wide |= split_integers(row, tile);
    } else {
      split_floats(row, tile);
    }
  }
  if (!tile.folded && summing_.scale_span == 0) return false;
  arrange(tile);
  if (is_wide) list_wide(tile);
  if (keeps_values_ && (op_.has_corrections || (tile.widened && tile.high == nullptr))) {
    const Index count = blocks_.size() * value_words;
    Word* const values = values_ + tile.rows.begin * count;
    kernels_.stage.interleave({row_values_, stride_, tile.rows.size(), count}, tile.rows.size(), 1,
                              values);
    tile.values = values;
  }
  return true;
}

/// Returns whether the row has wide words.
bool StagedRows::split_integers(Index row, RowTile& tile) {
  const Index offset = (row - tile.rows.begin) * stride_;
  const EncodedRow encoded = reader_.integers(op_.a, op_.a.row(rows_.begin + row));
  const std::int16_t* values = isolate(encoded.values());
  tile.folded = tile.folded && encoded.folded();
  if (form_.scaled != nullptr) {
    keep_step_scales(encoded.scales(), row_scales_ + offset);
  } else {
    op_.path.precise ? keep_precise_scales(encoded, row) : keep_scales(encoded.scales(), row);
    keep_starts(values, row);
  }
  if (keeps_values_) {
    std::memcpy(row_values_ + offset, values, blocks_.size() * value_words * sizeof(Word));
  }
  return form_.split(values, blocks_.size(), row_words_ + offset, row_high_ + offset);
}

void StagedRows::split_floats(Index row, RowTile& tile) {
  const RowReader::Floats floats =
      reader_.floats(op_.a, op_.a.row(rows_.begin + row), summing_.takes_values);
  const std::span slice(floats.values + summing_.k.begin, summing_.k.size());
  // NaN makes every result NaN in the tiles as well.
  const bool extreme =
      floats.extreme && std::ranges::none_of(slice, [](float x) { return std::isnan(x); });
  tile.extreme_rows |= std::uint32_t{extreme} << (row - tile.rows.begin);
  keep_scales(floats.scales, row);
  starts_[row] = 0;
  form_.split(isolate(floats.values), blocks_.size(),
              row_words_ + (row - tile.rows.begin) * stride_, nullptr);
}

void StagedRows::arrange(const RowTile& tile) {
  const SplitRows rows = {row_words_, stride_, tile.rows.size(),
                          blocks_.size() * form_.block_words};
  if (form_.scaled != nullptr) {
    kernels_.scaled->arrange(*form_.scaled, rows, row_scales_, tile.height, tile.words);
  } else {
    kernels_.stage.interleave(rows, tile.height, form_.run, tile.words);
  }
}

void StagedRows::list_wide(RowTile& tile) {
  const Index count = blocks_.size() * form_.wide_words;
  Word* const high = high_end_;
  kernels_.stage.interleave({row_high_, stride_, tile.rows.size(), count}, tile.height, form_.run,
                            high);
  const Index most = tile.height * count / form_.wide_limit;
  WideWord* const end =
      kernels_.stage.list_wide(high, tile.height, form_.run, count, {wide_end_, std::size_t(most)});
  tile.widened = end == nullptr;
  if (!tile.widened) {
    *end = last_wide_word;
    tile.wide = std::exchange(wide_end_, end + 1);
  } else if (form_.dense == Dense::digits) {
    tile.high = std::exchange(high_end_, high + tile.height * count);
  }
}

/// The staged blocks of a row.
template <typename T>
const T* StagedRows::isolate(const T* values) {
  const Range all = {0, op_.size.k};
  if (segments_.aligned() && summing_.k == all && blocks_ == blocks_of(all)) return values;
  auto* isolated = reinterpret_cast<T*>(isolated_);
  std::fill_n(isolated, blocks_.size() * mx_block, T{0});
  const Index lead = summing_.k.begin / mx_block - blocks_.begin;
  for (Index segment = 0; segment < segments_.count(); ++segment) {
    const Range range = segments_.range(segment);
    const Index block = lead + segments_.staged(segment, range.begin / mx_block);
    std::copy(values + range.begin, values + range.end,
              isolated + block * mx_block + range.begin % mx_block);
  }
  return isolated;
}

void StagedRows::keep_scales(const float* scales, Index row) {
  const Index span = summing_.scale_span;
  if (span == 0) {
    scales_[row] = scales == nullptr ? 1.0F : scales[0];
    return;
  }
  const Index count = segments_.count();
  const Index first = summing_.k.begin / span;
  const bool one_each = summing_.segment == span;
  for (Index segment = 0; segment < count; ++segment) {
    const Index index = one_each ? first + segment : segments_.range(segment).begin / span;
    scales_[segment * capacity_ + row] = scales[index];
  }
  scales_[count * capacity_ + row] = scales[first];
}

/// The row's own scale follows the whole sum, so the blocks of a folded row count once each.
void StagedRows::keep_precise_scales(const EncodedRow& encoded, Index row) {
  const Index count = has_segment_scales() ? segments_.count() : 0;
  const float* const blocks = encoded.scales() + 1 + summing_.k.begin / mx_block;
  for (Index segment = 0; segment < count; ++segment) {
    scales_[segment * capacity_ + row] = encoded.folded() ? 1 : blocks[segment];
  }
  scales_[count * capacity_ + row] = encoded.scales()[0];
}

/// One for each staged step, and zero for those outside the slice of K.
void StagedRows::keep_step_scales(const float* scales, float* to) const {
  const Coding& coding = form_.scaled->coding;
  const Index span = summing_.scale_span;
  const Index origin = coding.steps_in(blocks_.begin);
  const Range used = coding.steps_of(summing_.k);
  float* const first = to + (used.begin - origin);
  std::fill(to, first, 0.0F);
  std::fill(first + used.size(), to + coding.steps_in(blocks_.size()) + max_lanes, 0.0F);
  if (span == 0 || span >= op_.size.k) {
    std::fill_n(first, used.size(), scales[0]);
  } else if (span == coding.step) {
    std::copy_n(scales + used.begin, used.size(), first);
  } else {
    Index at = used.begin * coding.step;
    for (Index i = 0, group = at / span; i < used.size(); ++i, at += coding.step) {
      group += at == (group + 1) * span ? 1 : 0;
      first[i] = scales[group];
    }
  }
}

void StagedRows::keep_starts(const std::int16_t* values, Index row) {
  if (form_.weight_offset == 0) {
    starts_[row] = 0;
    return;
  }
  Word total = 0;
  const Index count = segments_.count();
  for (Index segment = 0; segment < count; ++segment) {
    const Range blocks = blocks_of(segments_.range(segment));
    const Word sum = kernels_.stage.sum(values + segments_.staged(segment, blocks.begin) * mx_block,
                                        blocks.size());
    const Word start = sum * Word(-form_.weight_offset);
    starts_[segment * capacity_ + row] = std::int32_t(start);
    total += start;
  }
  starts_[count * capacity_ + row] = std::int32_t(total);
}

}  // namespace tilefold::detail
