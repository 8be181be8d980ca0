// The integer kernel with Intel's matrix unit, which takes many rows where one int32 sum runs
// through all of K. The vector tiles take whatever else comes: few rows, rows and panels that do
// not fold, and everything if the system refuses.
//
// A panel's products all come before its epilogue, so that a Step never meets the registers in use.
// No load of a register follows closely on a store to its memory, which it would have to wait for.
#include <algorithm>
#include <optional>
#include <utility>

#include "cpu/amx_tiles.hpp"
#include "cpu/kernel/integer_kernel.hpp"

namespace tilefold::detail {
namespace {

/// Multiply-adds per cycle.
constexpr Index amx_rate = 1024;

class AmxKernel final : public IntegerKernel {
 public:
  AmxKernel(Arena& arena, const Team& team, const Operation& op)
      : IntegerKernel(arena, team, op),
        amx_(*kernels_.amx),
        digits_(arena, team, op, amx_.digits, {{0, op.size.k}}),
        chunk_steps_(std::min(divide_up(op.blocking.expanded_chunk, amx_step_blocks), steps())) {
    const Index tiles = divide_up(op.blocking.block_rows, amx_rows);
    weights_ = arena.take<Word>(chunk_steps_ * amx_row_words * panel_width);
    starts_ = arena.take<Word>((tiles + 1) * amx_words);
    high_sums_ = arena.take<Word>(tiles * amx_rows * panel_width);
    factors_ = arena.take<Factor>(2 * tiles);
  }

  void stage(Range rows, Range k) override {
    rows_ = rows;
    k_ = k;
    is_on_vectors_ = false;
    suits_.reset();
  }

 private:
  /// The low digits of a tile, or its high ones if it is widened.
  struct Factor {
    AmxRows rows;
    const WideWord* wide;
    /// The first of those that has not been added to this panel's sums.
    const WideWord* next_wide;
  };

  Index steps() const { return digits_.blocks().size() / amx_step_blocks; }
  Word* high_sums(const RowTile& tile) const { return high_sums_ + tile.rows.begin * panel_width; }

  /// Permission changes the process, so nothing asks for it before there is work for it.
  bool takes(const Panel& panel) {
    if (rows_.size() < fewest_amx_rows || k_.empty()) return false;
    if (op_.path.w == Format::mxfp4 && !panel.notes->folded) return false;
    if (!suits_) {
      suits_ = amx_.is_permitted() && digits_.stage(rows_, amx_.digits, {k_});
      if (*suits_) list_factors();
    }
    return *suits_;
  }

  /// The sums of high digits start from zeros, and the others from a register for each tile.
  void list_factors() {
    std::fill_n(starts_, (digits_.tiles().size() + 1) * amx_words, 0);
    for (Index row = 0; row < rows_.size(); ++row) {
      std::fill_n(starts_ + amx_words + row * amx_row_words, amx_row_words, digits_.starts(1)[row]);
    }
    factor_count_ = 0;
    for (const RowTile& tile : digits_.tiles()) {
      const Word* const start = starts_ + amx_words + tile.rows.begin * amx_row_words;
      factors_[factor_count_++] = {{tile.words, start, sums(tile)}, tile.wide, nullptr};
      if (tile.widened) factors_[factor_count_++] = {{tile.high, starts_, high_sums(tile)}, {}, {}};
    }
  }

  Route multiply_panel(const Weights& w, Index matrix, Index index, TileConsumer consume) override {
    const Panel panel = w.panel(matrix, index);
    if (!takes(panel)) {
      if (!std::exchange(is_on_vectors_, true)) SegmentWalk::stage(rows_, k_);
      return SegmentWalk::multiply_panel(w, matrix, index, consume);
    }
    fetch_notes(w, matrix, index);
    for (Factor& factor : std::span(factors_, factor_count_)) factor.next_wide = factor.wide;
    const Index chunks = divide_up(steps(), chunk_steps_);
    const AmxConfig before = amx_.acquire();
    for (Index i = 0; i < chunks; ++i) add_steps(panel, Range{0, steps()}.share(i, chunks));
    amx_.release(before);

    Route route = {.kernel = "amx", .expanded = true};
    for (const RowTile& tile : digits_.tiles()) {
      route.widened |= tile.widened;
      if (tile.widened) amx_.add_high(high_sums(tile), sums(tile));
      add_corrections(tile, panel, blocks_of(k_), 0);
      consume(tile.rows.after(rows_.begin), finish_whole(tile, panel));
    }
    return route;
  }

  /// Expands the weights of some steps into L1, and runs the factors over them two at a time. The
  /// expansion and each pair fetch an equal part of the next chunk.
  void add_steps(const Panel& panel, Range steps) {
    const Range all = blocks_of(k_);
    const Range staged = {steps.begin * amx_step_blocks, steps.end * amx_step_blocks};
    const Range blocks = all.intersect(staged.after(all.begin));
    const Index pairs = divide_up(factor_count_, 2);
    AmxJob job = {{}, {&panel, blocks, weights_}, fetch_ahead(panel, blocks, 1 + pairs)};
    const auto expand = op_.path.w == Format::mxfp4 ? amx_.expand_mxfp4 : amx_.expand_int8;
    expand(job.w, job.fetch, weights_);
    const auto add_wide = [&](Range factors) {
      for (Factor& factor : std::span(factors_ + factors.begin, factors.size())) {
        if (factor.wide == nullptr) continue;
        factor.next_wide = amx_.add_wide(factor.next_wide, staged.begin, job.w,
                                         reinterpret_cast<std::int32_t*>(factor.rows.sums));
      }
    };

    // The sparse pass stays a pair behind, where it can run while the last sums are being stored.
    Range behind;
    for (Index index = 0; index < pairs; ++index) {
      const Range pair = Range{0, factor_count_}.chunk(index, 2);
      for (Index i = 0; i < pair.size(); ++i) {
        job.a[i] = factors_[pair.begin + i].rows;
        job.a[i].digits += steps.begin * amx_words;
        if (steps.begin > 0) job.a[i].start = nullptr;
      }
      job.fetch = job.fetch.after(blocks.size());
      amx_.multiply[pair.size() - 1](job);
      add_wide(std::exchange(behind, pair));
    }
    add_wide(behind);
  }

  const AmxTable& amx_;
  StagedRows digits_;
  const Index chunk_steps_;
  Word* weights_;
  Word* starts_;
  Word* high_sums_;
  Factor* factors_;
  Index factor_count_ = 0;

  Range rows_;
  Range k_;
  // The rows are staged in either form when it is first needed.
  bool is_on_vectors_ = false;
  std::optional<bool> suits_;
};

}  // namespace

KernelChoice amx_kernel(const Path& path) {
  // The high digits of `precise` rows take about as long again.
  const Index rate = path.precise ? amx_rate / 2 : amx_rate;
  return {{2 * amx_rows, rate, digit_words, digit_words, path.w, fewest_amx_rows - 1},
          make_kernel<AmxKernel>};
}

}  // namespace tilefold::detail
