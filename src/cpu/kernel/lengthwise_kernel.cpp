// Float weights that lie in rows, multiplied where they lie. Each result is a vector of sums that
// runs through all of K in order, so it does not depend on how the rows and K are cut.
#include <algorithm>
#include <cstring>

#include "cpu/float_environment.hpp"
#include "cpu/kernel/staged_rows.hpp"

namespace tilefold::detail {
namespace {

/// So many blocks of a tile's rows of A stay in L1 while a panel goes by.
constexpr Index lengthwise_chunk = 24;

RowForm form_of(const EngineKernels& engine) {
  RowForm form = engine.form;
  form.rows = lengthwise_rows;
  form.run = engine.lengthwise.lanes;
  return form;
}

class LengthwiseKernel final : public PanelKernel {
 public:
  LengthwiseKernel(Arena& arena, const Team& team, const Operation& op)
      : op_(op),
        kernels_(team.kernels()),
        engine_(kernels_[op.path.borrowed_engine()]),
        tiles_(engine_.lengthwise),
        fetches_(team.tuning().double_buffering),
        read_as_(op.path.w == Format::f8_e4m3 ? Format::float32 : op.path.w),
        form_(form_of(engine_)),
        a_(arena, team, op, form_, {{0, op.size.k}}) {
    const Index rows = op.blocking.block_rows;
    sums_ = arena.take<float>(rows * panel_width * tiles_.lanes);
    copy_floats_ = (read_as_ == op.path.w ? 1 : lengthwise_chunk) * mx_block + max_lanes;
    copies_ = arena.take<float>(panel_width * copy_floats_);
  }

  void stage(Range rows, Range k) override {
    k_ = k;
    a_.stage(rows, form_, {.k = k, .takes_values = true});
  }

 private:
  using Rows = std::array<const std::byte*, panel_width>;

  Route multiply_panel(const Weights& w, Index matrix, Index panel, TileConsumer consume) override {
    if (!k_.empty()) add_panel(w, matrix, panel);
    std::array<float, max_tile_rows * panel_width> totals;
    for (Index first = 0; first < a_.rows().size(); first += max_tile_rows) {
      const Index count = std::min(max_tile_rows, a_.rows().size() - first);
      if (k_.empty()) {
        totals.fill(0);
      } else {
        tiles_.add_lanes(sums(first), count * panel_width, totals.data());
      }
      consume({a_.rows().begin + first, a_.rows().begin + first + count},
              {totals.data(), false, count, nullptr, nullptr});
    }
    return {is_narrow() ? "bfloat16" : "float32", read_as_ != op_.path.w, false};
  }

  bool is_narrow() const { return op_.path.borrowed_engine() == Engine::bfloat16; }

  void add_panel(const Weights& w, Index matrix, Index panel) {
    const SubnormalsAsZero flushing(is_narrow());
    const Rows rows = rows_of(w, matrix, panel);
    const Rows next = rows_of(w, matrix, std::min(panel + 1, w.order.panels() - 1));
    for (Index block = a_.blocks().begin; block < a_.blocks().end;) {
      const Range chunk = chunk_at(block);
      block = chunk.end;
      add_chunk(chunk, rows,
                block < a_.blocks().end ? moved(rows, block) : moved(next, a_.blocks().begin));
    }
  }

  /// A column that pads the panel repeats the first.
  static Rows rows_of(const Weights& w, Index matrix, Index panel) {
    const View view = w.rows.matrix(matrix);
    const PanelColumns columns = w.order.columns(panel);
    Rows rows;
    for (Index i = 0; i < panel_width; ++i) {
      rows[i] = element_address(view, std::max(columns.row_of(i), columns.low.begin));
    }
    return rows;
  }

  Rows moved(Rows rows, Index blocks) const {
    for (const std::byte*& row : rows) row += blocks * mx_block * element_size(op_.path.w);
    return rows;
  }

  /// A block that the slice of K does not fill is a chunk of its own. A single tile takes all the
  /// others at once, and so reads each row from end to end.
  Range chunk_at(Index block) const {
    const Index whole = block * mx_block < k_.begin ? 0 : k_.end / mx_block - block;
    const bool is_cut = a_.rows().size() > lengthwise_rows || read_as_ != op_.path.w;
    const Index pieces = is_cut ? divide_up(whole, lengthwise_chunk) : 1;
    return {block, block + (whole == 0 ? 1 : divide_up(whole, pieces))};
  }

  /// Where the tiles find a chunk. What lies outside the slice of K must not be read.
  Rows readable(const Rows& rows, Range chunk) {
    const Range all = {chunk.begin * mx_block, chunk.end * mx_block};
    const Range k = all.intersect(k_);
    if (k == all && read_as_ == op_.path.w) return moved(rows, chunk.begin);
    const Index size = element_size(read_as_);
    Rows copies;
    for (Index i = 0; i < panel_width; ++i) {
      auto* const copy = reinterpret_cast<std::byte*>(copies_ + i * copy_floats_);
      if (k != all) std::fill_n(copy, all.size() * size, std::byte{});
      const std::byte* const from = rows[i] + k.begin * element_size(op_.path.w);
      std::byte* const to = copy + (k.begin - all.begin) * size;
      if (read_as_ == op_.path.w) {
        std::memcpy(to, from, k.size() * size);
      } else {
        kernels_.row.load(op_.path.w, from, k.size(), reinterpret_cast<float*>(to));
      }
      copies[i] = copy;
    }
    return copies;
  }

  /// Several tiles share the fetching of the next chunk. For one, the processor does it better.
  void add_chunk(Range chunk, const Rows& rows, const Rows& next) {
    const Rows w = readable(rows, chunk);
    const auto& by_height = read_as_ == Format::bfloat16  ? tiles_.bfloat16
                            : read_as_ == Format::float16 ? tiles_.float16
                                                          : tiles_.float32;
    const Index count = std::ssize(a_.tiles());
    for (Index index = 0; index < count; ++index) {
      const RowTile& tile = a_.tiles()[index];
      const Range ahead = Range{0, fetches_ && count > 1 ? panel_width : 0}.share(index, count);
      by_height[tile.height - 1]({a_.words(tile, chunk.begin - a_.blocks().begin), w.data(),
                                  chunk.size(), sums(tile.rows.begin),
                                  chunk.begin > a_.blocks().begin,
                                  std::span(next).subspan(ahead.begin, ahead.size())});
    }
  }

  float* sums(Index row) const { return sums_ + row * panel_width * tiles_.lanes; }

  const Operation& op_;
  const Kernels& kernels_;
  const EngineKernels& engine_;
  const LengthwiseTiles& tiles_;
  const bool fetches_;
  /// FP8 is slow to decode, so the tiles share a copy of it.
  const Format read_as_;
  const RowForm form_;
  StagedRows a_;
  Range k_;

  float* sums_;
  Index copy_floats_;
  float* copies_;
};

}  // namespace

KernelChoice lengthwise_kernel(const Kernels& kernels, const Path& path) {
  TileShape shape = kernels[path.borrowed_engine()].shape;
  shape.rows = lengthwise_rows;
  shape.direct_format = path.w;
  shape.chunk = lengthwise_chunk;
  return {shape, make_kernel<LengthwiseKernel>};
}

}  // namespace tilefold::detail
