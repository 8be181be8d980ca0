// Float tiles on a chunk of weights that has been decoded into L1: the scaled formats when the
// activations are not integers, and borrowed bfloat16 on AMX. AMX takes any number of rows, because
// it rounds in its own way and a row must give the same bits in any batch.
#include <algorithm>

#include "cpu/amx_tiles.hpp"
#include "cpu/float_environment.hpp"
#include "cpu/kernel/column_walk.hpp"

namespace tilefold::detail {
namespace {

/// Multiply-adds per cycle.
constexpr Index amx_bfloat16_rate = 400;

/// The weights are decoded in spans or copied in blocks. On AMX, a block of 16 rows fills a
/// register.
RowForm form_of(const Kernels& kernels, const Path& path, bool fills_registers) {
  RowForm form = kernels[path.borrowed_engine()].form;
  form.first_block = is_scaled(path.w) ? span_blocks : 1;
  if (fills_registers) {
    form.padding = amx_rows;
    form.run = amx_row_words;
  }
  return form;
}

class DecodedKernel final : public ColumnWalk {
 public:
  DecodedKernel(Arena& arena, const Team& team, const Operation& op)
      : ColumnWalk(arena, team, op, form_of(team.kernels(), op.path, !is_scaled(op.path.w))),
        engine_(kernels_[op.path.borrowed_engine()]),
        block_words_(engine_.shape.a_words),
        tiles_(is_scaled(op.path.w) ? &table_.of(op.path.w) : nullptr),
        chunk_(arena.take<ExpandedChunk>(tiles_ == nullptr ? 0 : 1)),
        decoded_(arena.take<Word>(span_values * panel_width)) {}

  void stage(Range rows, Range k) override {
    on_amx_ = !k.empty() && tiles_ == nullptr && kernels_.amx->is_permitted();
    const bool is_direct = on_amx_ &&
                           rows.size() <= std::min(engine_.shape.rows, fewest_amx_rows - 1) &&
                           k == Range{0, op_.size.k};
    prepare(rows, form_of(kernels_, op_.path, on_amx_ && !is_direct),
            {.k = k, .takes_values = true}, span_blocks,
            is_direct ? kernels_.amx->multiply_exchanged : nullptr);
    if (on_amx_) plan_.fetching_rows = std::ssize(a_.tiles());
  }

 private:
  void add_on_amx(Range blocks, float* totals, Streams& streams) const {
    const std::span<const RowTile> tiles = a_.tiles();
    const Index rate = streams.rate;
    for (Index index = 0; index < std::ssize(tiles); index += 2) {
      const Index count = std::min<Index>(std::ssize(tiles) - index, 2);
      streams.rate = rate * count;
      kernels_.amx->multiply_bfloat16[count - 1](
          {words(tiles[index], blocks.begin), plan_.blocks.size() * amx_words, decoded_,
           blocks.size(), totals + index * amx_rows * panel_width, &streams});
    }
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
    const SubnormalsAsZero flushing(tiles_ == nullptr);
    for (const RowTile& tile : a_.tiles()) {
      engine_.expanded.multiply[tile.height - 1]({words(tile, blocks.begin),
                                                  {&unused, blocks, decoded_},
                                                  totals + tile.rows.begin * panel_width,
                                                  nullptr,
                                                  {}});
    }
  }

  void begin_batch() override {
    if (!on_amx_) return;
    const AmxTable& amx = *kernels_.amx;
    host_config_ =
        plan_.direct != nullptr ? amx.acquire_exchanged(plan_.rows.size()) : amx.acquire();
  }

  Route end_batch() override {
    if (on_amx_) kernels_.amx->release(host_config_);
    return {on_amx_             ? "amx"
            : tiles_ == nullptr ? "bfloat16"
                                : "float32",
            plan_.direct == nullptr, false};
  }

  const EngineKernels& engine_;
  /// The words that 32 values of either operand take.
  const Index block_words_;
  /// Null if the weights are floats.
  const ScaledTiles* tiles_;
  ExpandedChunk* chunk_;
  Word* decoded_;
  bool on_amx_ = false;
  AmxConfig host_config_;
};

}  // namespace

KernelChoice decoded_kernel(const Kernels& kernels, const Path& path) {
  TileShape shape = kernels[path.borrowed_engine()].shape;
  if (!is_scaled(path.w)) {
    shape.rows = 2 * amx_rows;
    shape.rate = amx_bfloat16_rate;
  }
  shape.direct_rows = 0;
  shape.chunk = span_blocks;
  shape.takes_batches = true;
  return {shape, make_kernel<DecodedKernel>};
}

}  // namespace tilefold::detail
