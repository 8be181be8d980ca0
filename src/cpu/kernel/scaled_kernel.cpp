// Integers with a float step for every 32 or 16 values: ggml's types, int4, NVFP4, and int8 in such
// groups. A few rows of A are multiplied as the weights are read. More rows share an expanded copy
// of a chunk in L1, on the vector tiles or on AMX. cpu/scaled_tiles.hpp describes the pieces.
#include <algorithm>
#include <bit>

#include "cpu/amx_tiles.hpp"
#include "cpu/kernel/column_walk.hpp"

namespace tilefold::detail {
namespace {

/// Multiply-adds per cycle. The vector unit, which scales each step's sums, is what limits AMX.
constexpr Index amx_scaled_rate = 160;

const ScaledTiles& tiles_for(const Kernels& kernels, const Path& path) {
  const bool is_short = path.w == Format::int8 && path.segment() == shortest_step;
  return is_short ? kernels.scaled->short_int8 : kernels.scaled->of(path.w);
}

bool may_use_amx(const Kernels& kernels, const ScaledTiles& tiles, Index rows) {
  return kernels.amx != nullptr && tiles.coding.step == mx_block && rows >= fewest_amx_rows;
}

class ScaledKernel final : public ColumnWalk {
 public:
  ScaledKernel(Arena& arena, const Team& team, const Operation& op);

  void stage(Range rows, Range k) override;

 private:
  void begin_batch() override;
  Route end_batch() override;
  void expand(const Columns& from, Index block, Index column, Streams& streams) override {
    tiles_.expand(from, *chunk_, block, column, streams);
  }
  void add_chunk(Range blocks, float* totals, Streams& streams) override;
  void multiply_directly(DirectJob& job) override;

  void stage_row(Index row, Range tile, Index height);
  void add_on_amx(Index first, Index steps, float* totals, Streams& streams);
  /// The first step of a block, counted from the first that is staged.
  Index step_at(Index block) const { return tiles_.coding.steps_in(block - plan_.blocks.begin); }
  Range tile_rows(Index index) const;
  /// The staged words of a tile from a step on.
  Word* words(Index first_row, Index height, Index step) const {
    return words_ + (first_row * steps_ + step * height) * tiles_.form.row_words();
  }

  const ScaledTiles& tiles_;
  RowReader reader_;
  bool on_amx_ = false;
  AmxConfig host_config_;
  Index tile_count_ = 0;
  /// The steps that are staged, and those of them that lie in the slice of K.
  Index steps_ = 0;
  Range used_steps_;

  std::int16_t* isolated_;
  float* step_scales_;
  std::byte* scratch_;
  Word* words_;
  ExpandedChunk* chunk_;
};

ScaledKernel::ScaledKernel(Arena& arena, const Team& team, const Operation& op)
    : ColumnWalk(arena, team, op),
      tiles_(tiles_for(kernels_, op.path)),
      reader_(arena, kernels_, op.path, op.size.k, false) {
  const Index blocks = round_up(divide_up(op.size.k, mx_block), amx_scaled_steps);
  const Index steps = tiles_.coding.steps_in(blocks);
  const Index most = op.blocking.block_rows;
  const Index rows = most < 3 ? most : round_up(most, most < fewest_amx_rows ? 4 : amx_rows);
  isolated_ = arena.take<std::int16_t>(blocks * mx_block);
  step_scales_ = arena.take<float>(steps + max_lanes);
  scratch_ = arena.take<std::byte>((blocks + max_lanes) * mx_block);
  words_ = arena.take<Word>(rows * steps * tiles_.form.row_words());
  chunk_ = arena.take<ExpandedChunk>(1);
}

Range ScaledKernel::tile_rows(Index index) const {
  const Range all = {0, plan_.rows.size()};
  return on_amx_ ? all.chunk(index, amx_rows) : all.share(index, tile_count_);
}

void ScaledKernel::stage(Range rows, Range k) {
  const Coding& coding = tiles_.coding;
  const Range blocks = k.empty() ? Range{} : blocks_of({round_down(k.begin, span_values), k.end});
  // A direct tile would give a step beyond K the last group's scale, which may be infinite.
  const bool has_idle_step = coding.scaling == Scaling::unfused &&
                             divide_up(k.end, coding.step) < coding.steps_in(blocks.size());
  const bool is_direct = rows.size() <= tiles_.direct_rows && !k.empty() &&
                         k == Range{0, op_.size.k} && !has_idle_step;
  const Index height = is_direct ? Index(std::bit_ceil(std::size_t(rows.size())))
                                 : round_up(rows.size(), amx_row_quantum);
  plan_ = {.rows = rows,
           .k = k,
           .blocks = blocks,
           .chunk = chunk_blocks,
           .staged_bytes =
               rows.size() * coding.steps_in(1) * tiles_.form.row_words() * Index{sizeof(Word)},
           .height = height,
           .is_direct = is_direct,
           .fetching_rows = rows.size()};
  // Permission changes the process, so nothing asks for it before there is work for it.
  on_amx_ =
      !k.empty() && may_use_amx(kernels_, tiles_, rows.size()) && kernels_.amx->is_permitted();
  if (k.empty()) return;
  const Index origin = blocks.begin * mx_block;
  used_steps_ = {(k.begin - origin) / coding.step, divide_up(k.end - origin, coding.step)};
  steps_ = round_up(coding.steps_in(blocks.size()), on_amx_ ? amx_scaled_steps : 1);
  tile_count_ = divide_up(rows.size(), on_amx_ ? amx_rows : tiles_.rows);
  for (Index index = 0; index < tile_count_; ++index) {
    const Range tile = tile_rows(index);
    const Index padded = on_amx_ ? amx_rows : is_direct ? height : tile.size();
    // The rows and steps that pad a tile are multiplied too. Their terms must be zero.
    for (Index step = tile.size() < padded ? 0 : step_at(blocks.end); step < steps_; ++step) {
      std::fill(words(tile.begin, padded, step) + padded * tiles_.form.words,
                words(tile.begin, padded, step + 1), 0);
    }
    for (Index row = tile.begin; row < tile.end; ++row) stage_row(row, tile, padded);
  }
}

void ScaledKernel::stage_row(Index row, Range tile, Index height) {
  const EncodedRow encoded = reader_.integers(op_.a, op_.a.row(plan_.rows.begin + row));
  const Range k = plan_.k;
  const Index origin = plan_.blocks.begin * mx_block;
  const Index step = tiles_.coding.step;
  const std::int16_t* values = encoded.values();
  if (k != Range{0, op_.size.k}) {
    std::fill_n(isolated_, plan_.blocks.size() * mx_block, 0);
    std::copy(values + k.begin, values + k.end, isolated_ + k.begin - origin);
    values = isolated_;
  }

  const Index span = op_.path.a == Format::mxfp4 ? mx_block : op_.path.a_group;
  float* const used = step_scales_ + used_steps_.begin;
  std::fill(step_scales_, used, 0.0F);
  std::fill(used + used_steps_.size(), step_scales_ + steps_ + max_lanes, 0.0F);
  if (span == 0 || span >= op_.size.k) {
    std::fill_n(used, used_steps_.size(), encoded.scales()[0]);
  } else if (span == step) {
    std::copy_n(encoded.scales() + k.begin / span, used_steps_.size(), used);
  } else {
    Index at = origin + used_steps_.begin * step;
    for (Index i = 0, group = at / span; i < used_steps_.size(); ++i, at += step) {
      group += at == (group + 1) * span ? 1 : 0;
      used[i] = encoded.scales()[group];
    }
  }
  table_.stage(tiles_, {values, step_scales_, plan_.blocks.size(), scratch_,
                        words(tile.begin, height, 0), height, row - tile.begin});
}

void ScaledKernel::begin_batch() {
  if (on_amx_) host_config_ = kernels_.amx->acquire_scaled();
}

Route ScaledKernel::end_batch() {
  if (on_amx_) kernels_.amx->release(host_config_);
  return {on_amx_ ? "amx" : "scaled", !plan_.is_direct, true};
}

void ScaledKernel::multiply_directly(DirectJob& job) {
  job.a = job.w.blocks.begin == 0 ? words_ : words(0, plan_.height, step_at(job.w.blocks.begin));
  tiles_.multiply_directly[std::countr_zero(std::size_t(plan_.height))](job);
}

void ScaledKernel::add_chunk(Range blocks, float* totals, Streams& streams) {
  const Index first = step_at(blocks.begin);
  const Index steps = tiles_.coding.steps_in(blocks.size());
  // A step outside the slice of K must not count, even if its factors are NaN.
  const Index padded_steps = round_up(steps, amx_scaled_steps);
  for (const Range unused : {Range{0, used_steps_.begin - first},
                             Range{std::min(used_steps_.end - first, steps), padded_steps}}) {
    if (unused.empty()) continue;
    std::fill_n(chunk_->scales() + unused.begin * panel_width, unused.size() * panel_width, 0.0F);
    std::fill_n(chunk_->seconds() + unused.begin * panel_width, unused.size() * panel_width, 0.0F);
  }

  if (on_amx_) {
    add_on_amx(first, padded_steps, totals, streams);
  } else {
    const Index turns = tiles_.coding.steps_in(panel_width / 2 / table_.lanes);
    const Index rate = divide_up(streams.rate, turns);
    const Index height = plan_.rows.size() / tile_count_;
    const Index taller = plan_.rows.size() % tile_count_;
    for (Index index = 0, row = 0; index < tile_count_; ++index) {
      const Index rows = height + (index < taller ? 1 : 0);
      streams.rate = rate * rows;
      tiles_.multiply[rows - 1](
          {words(row, rows, first), chunk_, steps, totals + row * panel_width, &streams});
      row += rows;
    }
  }
}

void ScaledKernel::add_on_amx(Index first, Index steps, float* totals, Streams& streams) {
  const AmxTable& amx = *kernels_.amx;
  if (tiles_.coding.offset != 0) amx.remove_offset(*chunk_, steps, tiles_.coding.offset);
  const Index rows = round_up(plan_.rows.size(), amx_row_quantum);
  const Index row_rate = streams.rate;
  const auto add = [&](Index first_row, Index tiles, Index height) {
    if (tiles == 0 || height == 0) return;
    streams.rate = row_rate * height * amx_scaled_steps / 2;
    amx.scaled_tile(tiles_.coding, height)({words(first_row, amx_rows, first), chunk_, steps,
                                            totals + first_row * panel_width, &streams},
                                           tiles, amx_rows * steps_ * tiles_.form.row_words());
  };
  add(0, rows / amx_rows, amx_rows);
  add(round_down(rows, amx_rows), 1, rows % amx_rows);
}

}  // namespace

KernelChoice scaled_kernel(const Kernels& kernels, const Path& path, Index rows) {
  const ScaledTiles& tiles = tiles_for(kernels, path);
  const bool on_amx = may_use_amx(kernels, tiles, rows);
  return {{.rows = on_amx ? amx_rows : tiles.rows,
           .rate = on_amx ? amx_scaled_rate : tiles.rate,
           .a_words = tiles.coding.steps_in(tiles.form.row_words()),
           .expanded_words = digit_words,
           .direct_format = path.w,
           .direct_rows = tiles.direct_rows,
           .chunk = chunk_blocks,
           .takes_batches = true},
          make_kernel<ScaledKernel>};
}

}  // namespace tilefold::detail
