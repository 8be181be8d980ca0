// Float tiles on a chunk of weights that has been decoded into L1: the scaled formats when the
// activations are not integers, and borrowed bfloat16 on AMX. AMX takes any number of rows, because
// it rounds in its own way and a row must give the same bits in any batch.
#include <algorithm>
#include <cstring>

#include "cpu/amx_tiles.hpp"
#include "cpu/float_environment.hpp"
#include "cpu/kernel/column_walk.hpp"

namespace tilefold::detail {
namespace {

/// Multiply-adds per cycle.
constexpr Index amx_bfloat16_rate = 400;

bool may_use_amx(const Kernels& kernels, const Path& path) {
  return kernels.amx != nullptr && path.borrowed_engine() == Engine::bfloat16 &&
         kernels[Engine::bfloat16].shape.a_words == amx_row_words;
}

class DecodedKernel final : public ColumnWalk {
 public:
  DecodedKernel(Arena& arena, const Team& team, const Operation& op)
      : ColumnWalk(arena, team, op),
        is_narrow_(op.path.borrowed_engine() == Engine::bfloat16),
        engine_(kernels_[op.path.borrowed_engine()]),
        block_words_(engine_.shape.a_words),
        tiles_(is_scaled(op.path.w) ? &table_.of(op.path.w) : nullptr),
        reader_(arena, kernels_, op.path, op.size.k, false) {
    const Index values = round_up(op.size.k, mx_block);
    const Index rows = op.blocking.block_rows;
    stride_ = bank_aware_stride(values + max_lanes, team.tuning());
    floats_ = arena.take<float>(values);
    row_words_ = arena.take<Word>(std::min(rows, max_tile_rows) * stride_);
    words_ = arena.take<Word>(round_up(rows, is_narrow_ ? amx_rows : 1) * values + max_lanes);
    chunk_ = arena.take<ExpandedChunk>(tiles_ == nullptr ? 0 : 1);
    decoded_ = arena.take<Word>(span_values * panel_width);
  }

  void stage(Range rows, Range k) override {
    const Index start = round_down(k.begin, tiles_ == nullptr ? mx_block : span_values);
    plan_ = {.rows = rows,
             .k = k,
             .blocks = k.empty() ? Range{} : blocks_of({start, k.end}),
             .chunk = span_blocks,
             .staged_bytes = rows.size() * block_words_ * Index{sizeof(Word)},
             .height = rows.size()};
    on_amx_ = !k.empty() && may_use_amx(kernels_, op_.path) && kernels_.amx->is_permitted();
    plan_.is_direct = on_amx_ && rows.size() <= engine_.shape.rows && k == Range{0, op_.size.k};
    if (on_amx_ && !plan_.is_direct) return stage_for_amx();
    tile_count_ = k.empty() ? 0 : divide_up(rows.size(), engine_.shape.rows);
    for (Index index = 0; index < tile_count_; ++index) {
      const Range tile = Range{0, rows.size()}.share(index, tile_count_);
      for (Index i = 0; i < tile.size(); ++i) {
        engine_.stage(row_values(rows.begin + tile.begin + i), plan_.blocks.size(),
                      row_words_ + i * stride_, nullptr);
      }
      kernels_.stage.interleave(row_words_, stride_, tile.size(),
                                plan_.blocks.size() * block_words_,
                                words(tile, plan_.blocks.begin));
    }
  }

 private:
  /// Each block of 16 rows fills one register.
  void stage_for_amx() {
    const Index rows = plan_.rows.size();
    const Index blocks = plan_.blocks.size();
    plan_.height = round_up(rows, amx_rows);
    plan_.fetching_rows = divide_up(rows, amx_rows);
    for (Index row = 0; row < plan_.height; ++row) {
      if (row < rows) {
        engine_.stage(row_values(plan_.rows.begin + row), blocks, row_words_, nullptr);
      } else if (row == rows) {
        std::fill_n(row_words_, blocks * amx_row_words, 0);
      }
      Word* const first =
          words_ + row / amx_rows * blocks * amx_words + row % amx_rows * amx_row_words;
      for (Index block = 0; block < blocks; ++block) {
        std::memcpy(first + block * amx_words, row_words_ + block * amx_row_words,
                    amx_row_words * sizeof(Word));
      }
    }
  }

  void add_on_amx(Range blocks, float* totals, Streams& streams) const {
    const Index tile_words = plan_.blocks.size() * amx_words;
    const Index tiles = plan_.height / amx_rows;
    const Index rate = streams.rate;
    for (Index tile = 0; tile < tiles; tile += 2) {
      const Index count = std::min<Index>(tiles - tile, 2);
      streams.rate = rate * count;
      kernels_.amx->multiply_bfloat16[count - 1](
          {words_ + tile * tile_words + (blocks.begin - plan_.blocks.begin) * amx_words, tile_words,
           decoded_, blocks.size(), totals + tile * amx_rows * panel_width, &streams});
    }
  }

  Word* words(Range tile, Index block) const {
    const Index before =
        tile.begin * plan_.blocks.size() + (block - plan_.blocks.begin) * tile.size();
    return words_ + before * block_words_;
  }

  const float* row_values(Index row) {
    return reader_.slice(op_.a, op_.a.row(row), plan_.k, plan_.blocks.begin * mx_block, floats_);
  }

  void expand(const Columns& from, Index block, Index column, Streams& streams) override {
    if (tiles_ != nullptr) return tiles_->expand(from, *chunk_, block, column, streams);
    table_.copy_pairs(from, decoded_ + block * block_words_ * panel_width + column, streams);
  }

  /// A weight outside the slice of K must not count, even if it is NaN.
  void clear_weights(Range k) {
    for (Index i = k.begin; i < k.end; ++i) {
      const Word kept = block_words_ == mx_block ? 0 : i % 2 == 0 ? 0xffff0000U : 0xffffU;
      for (Word& word :
           std::span(decoded_ + i * block_words_ / mx_block * panel_width, panel_width)) {
        word &= kept;
      }
    }
  }

  void add_chunk(Range blocks, float* totals, Streams& streams) override {
    if (tiles_ != nullptr) {
      table_.decode(*tiles_, *chunk_, blocks.size(), reinterpret_cast<float*>(decoded_));
    }
    const Index origin = blocks.begin * mx_block;
    clear_weights({0, plan_.k.begin - origin});
    clear_weights({plan_.k.end - origin, blocks.size() * mx_block});
    if (on_amx_) return add_on_amx(blocks, totals, streams);
    const Panel unused = {&op_.w->layout, nullptr, nullptr, nullptr};
    const SubnormalsAsZero flushing(is_narrow_);
    for (Index index = 0; index < tile_count_; ++index) {
      const Range tile = Range{0, plan_.rows.size()}.share(index, tile_count_);
      engine_.expanded.multiply[tile.size() - 1]({words(tile, blocks.begin),
                                                  {&unused, blocks, decoded_},
                                                  totals + tile.begin * panel_width,
                                                  nullptr,
                                                  {}});
    }
  }

  void multiply_directly(DirectJob& job) override {
    job.a = words({0, plan_.rows.size()}, job.w.blocks.begin);
    kernels_.amx->multiply_exchanged(job, plan_.rows.size());
  }

  void begin_batch() override {
    if (!on_amx_) return;
    const AmxTable& amx = *kernels_.amx;
    host_config_ = plan_.is_direct ? amx.acquire_exchanged(plan_.rows.size()) : amx.acquire();
  }

  Route end_batch() override {
    if (on_amx_) kernels_.amx->release(host_config_);
    return {on_amx_ ? "amx" : is_narrow_ ? "bfloat16" : "float32", !plan_.is_direct, false};
  }

  const bool is_narrow_;
  const EngineKernels& engine_;
  /// The words that 32 values of either operand take.
  const Index block_words_;
  /// Null if the weights are floats.
  const ScaledTiles* tiles_;
  RowReader reader_;
  Index tile_count_ = 0;
  bool on_amx_ = false;
  AmxConfig host_config_;

  float* floats_;
  /// A tile's rows on their way to being interleaved, `stride_` words apart.
  Index stride_;
  Word* row_words_;
  Word* words_;
  ExpandedChunk* chunk_;
  Word* decoded_;
};

}  // namespace

KernelChoice decoded_kernel(const Kernels& kernels, const Path& path) {
  const EngineKernels& engine = kernels[path.borrowed_engine()];
  if (!is_scaled(path.w) && !may_use_amx(kernels, path)) return lengthwise_kernel(kernels, path);
  TileShape shape = engine.shape;
  if (may_use_amx(kernels, path)) {
    shape.rows = 2 * amx_rows;
    shape.rate = amx_bfloat16_rate;
  }
  shape.direct_rows = 0;
  shape.chunk = span_blocks;
  shape.takes_batches = true;
  return {shape, make_kernel<DecodedKernel>};
}

}  // namespace tilefold::detail
