// Integers with a float step for every 32 or 16 values: ggml's types, int4, NVFP4, and int8 in such
// groups. A few rows of A are multiplied as the weights are read. More rows share an expanded copy
// of a chunk in L1, on the vector tiles or on AMX. cpu/scaled_tiles.hpp describes the pieces.
#include <algorithm>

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

/// With `padding` rows in every tile, which is AMX's form if they are 16.
RowForm form_of(const Kernels& kernels, const ScaledTiles& tiles, Index padding) {
  return {.split = kernels.scaled->split,
          .block_words = digit_words,
          .rows = tiles.rows,
          .padding = padding,
          .scaled = &tiles,
          .tile_words = tiles.coding.steps_in(tiles.form.row_words()),
          .first_block = span_blocks,
          .blocks = padding == amx_rows ? amx_scaled_steps : 1};
}

Index direct_height(const ScaledTiles& tiles, Index rows) {
  while (rows > 0 && tiles.multiply_directly[rows - 1] == nullptr) ++rows;
  return rows;
}

RowForm largest_form(const Kernels& kernels, const Operation& op) {
  const ScaledTiles& tiles = tiles_for(kernels, op.path);
  const Index rows = op.blocking.block_rows;
  return form_of(kernels, tiles,
                 may_use_amx(kernels, tiles, rows)
                     ? amx_rows
                     : direct_height(tiles, std::min(rows, tiles.direct_rows)));
}

class ScaledKernel final : public ColumnWalk {
 public:
  ScaledKernel(Arena& arena, const Team& team, const Operation& op)
      : ColumnWalk(arena, team, op, largest_form(team.kernels(), op)),
        tiles_(tiles_for(kernels_, op.path)),
        chunk_(arena.take<ExpandedChunk>(1)) {}

  void stage(Range rows, Range k) override;

 private:
  void begin_batch() override;
  Route end_batch() override;
  void expand(const Columns& from, Index block, Index column, Streams& streams) override {
    tiles_.expand(from, *chunk_, block, column, streams);
  }
  void add_chunk(Range blocks, float* totals, Streams& streams) override;
  void add_on_amx(Index block, Index steps, float* totals, Streams& streams);

  const ScaledTiles& tiles_;
  ExpandedChunk* chunk_;
  bool on_amx_ = false;
  AmxConfig host_config_;
};

void ScaledKernel::stage(Range rows, Range k) {
  const Coding& coding = tiles_.coding;
  // A direct tile would give a step beyond K the last group's scale, which may be infinite.
  const bool has_idle_step = coding.scaling == Scaling::unfused &&
                             coding.steps_of(k).end < coding.steps_in(blocks_of(k).end);
  const bool is_direct = rows.size() <= tiles_.direct_rows && !k.empty() &&
                         k == Range{0, op_.size.k} && !has_idle_step;
  // Permission changes the process, so nothing asks for it before there is work for it.
  on_amx_ =
      !k.empty() && may_use_amx(kernels_, tiles_, rows.size()) && kernels_.amx->is_permitted();
  const Index padding = on_amx_ ? amx_rows : is_direct ? direct_height(tiles_, rows.size()) : 0;
  const Index span = op_.path.a == Format::mxfp4 ? mx_block : op_.path.a_group;
  prepare(rows, form_of(kernels_, tiles_, padding), {.k = k, .scale_span = span}, chunk_blocks,
          is_direct ? tiles_.multiply_directly[padding - 1] : nullptr);
  plan_.fetching_rows = rows.size();
}

void ScaledKernel::begin_batch() {
  if (on_amx_) host_config_ = kernels_.amx->acquire_scaled();
}

Route ScaledKernel::end_batch() {
  if (on_amx_) kernels_.amx->release(host_config_);
  return {on_amx_ ? "amx" : "scaled", plan_.direct == nullptr, true};
}

void ScaledKernel::add_chunk(Range blocks, float* totals, Streams& streams) {
  const Range used = tiles_.coding.steps_of(plan_.k).after(-tiles_.coding.steps_in(blocks.begin));
  const Index steps = tiles_.coding.steps_in(blocks.size());
  // A step outside the slice of K must not count, even if its factors are NaN.
  const Index padded_steps = round_up(steps, amx_scaled_steps);
  for (const Range unused :
       {Range{0, used.begin}, Range{std::min(used.end, steps), padded_steps}}) {
    if (unused.empty()) continue;
    std::fill_n(chunk_->scales() + unused.begin * panel_width, unused.size() * panel_width, 0.0F);
    std::fill_n(chunk_->seconds() + unused.begin * panel_width, unused.size() * panel_width, 0.0F);
  }

  if (on_amx_) {
    add_on_amx(blocks.begin, padded_steps, totals, streams);
  } else {
    const Index turns = tiles_.coding.steps_in(panel_width / 2 / table_.lanes);
    const Index rate = divide_up(streams.rate, turns);
    for (const RowTile& tile : a_.tiles()) {
      streams.rate = rate * tile.height;
      a_.fetch_next(tile, blocks.begin - plan_.blocks.begin);
      tiles_.multiply[tile.height - 1]({words(tile, blocks.begin), chunk_, steps,
                                        totals + tile.rows.begin * panel_width, &streams});
    }
  }
}

void ScaledKernel::add_on_amx(Index block, Index steps, float* totals, Streams& streams) {
  const AmxTable& amx = *kernels_.amx;
  if (tiles_.coding.offset != 0) amx.remove_offset(*chunk_, steps, tiles_.coding.offset);
  const Index rows = round_up(plan_.rows.size(), amx_row_quantum);
  const Index row_rate = streams.rate;
  const auto add = [&](Index first_row, Index tiles, Index height) {
    if (tiles == 0 || height == 0) return;
    streams.rate = row_rate * height * amx_scaled_steps / 2;
    amx.scaled_tile(tiles_.coding, height)({words(a_.tiles()[first_row / amx_rows], block), chunk_,
                                            steps, totals + first_row * panel_width, &streams},
                                           tiles,
                                           amx_rows * a_.blocks().size() * tiles_.form.row_words());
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
