// Many rows of int8 or folded MXFP4 on Intel's matrix unit, where one int32 sum runs through all of
// K. The vector kernel of the same path takes whatever else comes: few rows, rows and panels that
// do not fold, and everything if the system refuses.
//
// A panel's products all come before its epilogue, so that a Step never meets the registers in use.
// No load of a register follows closely on a store to its memory, which it would have to wait for.
#include <algorithm>
#include <optional>
#include <utility>

#include "cpu/kernel/amx_rows.hpp"

namespace tilefold::detail {
namespace {

/// Multiply-adds per cycle.
constexpr Index amx_rate = 1024;

/// The operation as the kernel for few rows expects to find it.
Operation on_vectors(const Kernels& kernels, Operation op) {
  op.kernel = choose_kernel(kernels, op.path, *op.w, 1);
  return op;
}

class AmxKernel final : public PanelKernel {
 public:
  AmxKernel(Arena& arena, const Team& team, const Operation& op);

  void stage(Range rows, Range k) override;

 private:
  Route multiply_panel(const Weights& w, Index matrix, Index panel_index,
                       TileConsumer consume) override;
  bool takes(const Panel& panel);
  void add_chunk(const Panel& panel, Range steps);
  void add_wide(Range tiles, const Piece& piece);
  void finish(Range band, const Panel& panel, TileConsumer consume);
  void fetch_notes(const Panel& panel) const;

  Word* sums(const DigitTile& tile) const {
    return (tile.high ? high_sums_ : sums_) + tile.first_row * panel_width;
  }

  const Operation& op_;
  const Kernels& kernels_;
  const AmxTable& amx_;
  const Tuning& tuning_;
  Operation vector_op_;
  MatmulKernel* vector_;
  StagedDigits a_;
  Index chunk_steps_;
  Word* expanded_;
  Word* sums_;
  Word* high_sums_;
  /// For each tile, the first wide word not yet added.
  const WideWord** wide_;

  Range rows_;
  Range k_;
  // Either kernel stages the rows when it first needs them. This one then knows if they suit it.
  bool vector_staged_ = false;
  std::optional<bool> suits_;
};

AmxKernel::AmxKernel(Arena& arena, const Team& team, const Operation& op)
    : op_(op),
      kernels_(team.kernels()),
      amx_(*kernels_.amx),
      tuning_(team.tuning()),
      vector_op_(on_vectors(kernels_, op)),
      vector_(vector_op_.kernel.make(arena, team, vector_op_)),
      a_(arena, team, op),
      chunk_steps_(std::min(divide_up(op.blocking.expanded_chunk, amx_step_blocks), a_.steps())) {
  const Index tiles = divide_up(op.blocking.block_rows, amx_rows);
  expanded_ = arena.take<Word>(chunk_steps_ * amx_row_words * panel_width);
  sums_ = arena.take<Word>(tiles * amx_rows * panel_width);
  high_sums_ = arena.take<Word>(tiles * amx_rows * panel_width);
  wide_ = arena.take<const WideWord*>(2 * tiles);
}

void AmxKernel::stage(Range rows, Range k) {
  rows_ = rows;
  k_ = k;
  vector_staged_ = false;
  suits_.reset();
}

/// Permission changes the process, so nothing asks for it before there is work for it.
bool AmxKernel::takes(const Panel& panel) {
  if (rows_.size() < fewest_amx_rows || k_.empty()) return false;
  if (op_.path.w == Format::mxfp4 && !panel.notes->folded) return false;
  if (!suits_) suits_ = amx_.is_permitted() && a_.stage(rows_, k_);
  return *suits_;
}

Route AmxKernel::multiply_panel(const Weights& w, Index matrix, Index panel_index,
                                TileConsumer consume) {
  const Panel panel = w.panel(matrix, panel_index);
  if (!takes(panel)) {
    if (!std::exchange(vector_staged_, true)) vector_->stage(rows_, k_);
    return vector_->multiply(w, matrix, {panel_index, panel_index + 1},
                             [&](Index, Range rows, const ScaleJob& sums) { consume(rows, sums); });
  }
  fetch_notes(panel);
  std::ranges::transform(a_.tiles(), wide_, &DigitTile::wide);
  const Index chunks = divide_up(a_.steps(), chunk_steps_);
  const AmxConfig before = amx_.acquire();
  for (Index index = 0; index < chunks; ++index) {
    add_chunk(panel, Range{0, a_.steps()}.share(index, chunks));
  }
  amx_.release(before);

  Route route = {.kernel = "amx", .expanded = true};
  for (const DigitTile& tile : a_.tiles()) {
    route.widened |= tile.high;
    if (tile.high) amx_.add_high(sums(tile), sums_ + tile.first_row * panel_width);
  }
  for (Index index = 0; index < a_.bands(); ++index) finish(a_.band(index), panel, consume);
  return route;
}

/// Asks for the small arrays that `finish` will read.
void AmxKernel::fetch_notes(const Panel& panel) const {
  if (!tuning_.double_buffering) return;
  const std::span<const Correction> corrections = panel.notes->corrections;
  for (std::size_t i = 0; i < corrections.size(); i += cache_line / sizeof(Correction)) {
    __builtin_prefetch(&corrections[i]);
  }
  for (Index i = 0; i < word_row_bytes; i += cache_line) __builtin_prefetch(panel.side + i);
  asm volatile("");  // or GCC drops the call, because a prefetch has no effect that it knows of
}

/// Expands the weights of some steps into L1, and runs the tiles over them two at a time. The
/// expansion and each pair fetch an equal part of the next chunk.
void AmxKernel::add_chunk(const Panel& panel, Range steps) {
  const std::span<const DigitTile> tiles = a_.tiles();
  const Range all = blocks_of(k_);
  const Range blocks = all.intersect(
      {all.begin + steps.begin * amx_step_blocks, all.begin + steps.end * amx_step_blocks});
  const Index pairs = divide_up(std::ssize(tiles), 2);
  AmxJob job = {{}, {&panel, blocks, expanded_}, {}};
  if (tuning_.double_buffering) {
    job.fetch = Fetch::of(panel.words(blocks.begin, 0), panel.layout->block_stride())
                    .after(blocks.size())
                    .shared_by(1 + pairs);
  }
  (op_.path.w == Format::mxfp4 ? amx_.expand_mxfp4 : amx_.expand_int8)(job.w, job.fetch, expanded_);

  // The sparse pass stays a pair behind, where it can run while the last sums are being stored.
  Range behind;
  for (Index index = 0; index < pairs; ++index) {
    const Range pair = Range{0, std::ssize(tiles)}.chunk(index, 2);
    for (Index i = 0; i < pair.size(); ++i) {
      const DigitTile& tile = tiles[pair.begin + i];
      job.a[i] = {tile.words + (1 + steps.begin) * amx_words,
                  steps.begin == 0 ? tile.words : nullptr, sums(tile)};
    }
    job.fetch = job.fetch.after(blocks.size());
    amx_.multiply[pair.size() - 1](job);
    add_wide(std::exchange(behind, pair), job.w);
  }
  add_wide(behind, job.w);
}

void AmxKernel::add_wide(Range tiles, const Piece& piece) {
  const Index first = piece.blocks.begin - blocks_of(k_).begin;
  for (Index index = tiles.begin; index < tiles.end; ++index) {
    if (wide_[index] == nullptr) continue;
    wide_[index] = amx_.add_wide(wide_[index], first, piece,
                                 reinterpret_cast<std::int32_t*>(sums(a_.tiles()[index])));
  }
}

/// The units of folded operands apply first, and the scales of int8 are left to the epilogue.
void AmxKernel::finish(Range band, const Panel& panel, TileConsumer consume) {
  const Path& path = op_.path;
  Word* const totals = sums_ + band.begin * panel_width;
  const Range blocks = blocks_of(k_);
  if (const std::span<const Correction> list = panel.corrections(blocks); !list.empty()) {
    kernels_.sum.add_corrections(list.data(), std::ssize(list), blocks.begin * mx_block,
                                 a_.values(band), band.size(),
                                 reinterpret_cast<std::int32_t*>(totals));
  }
  const auto scaled_by = [&](Format format, bool integers) {
    return ScaleJob{totals, integers, band.size(), path.w == format ? panel.scales() : nullptr,
                    path.a == format ? a_.scales() + band.begin : nullptr};
  };
  if (path.exact_mx()) {
    kernels_.epilogue.dequantize(scaled_by(Format::mxfp4, true), nullptr,
                                 reinterpret_cast<float*>(totals));
  }
  consume({rows_.begin + band.begin, rows_.begin + band.end},
          scaled_by(Format::int8, !path.exact_mx()));
}

}  // namespace

bool suits_amx(const Kernels& kernels, const Path& path, Index rows) {
  const auto has_one_unit = [](Format f) { return f == Format::int8 || f == Format::mxfp4; };
  return kernels.amx != nullptr && rows >= fewest_amx_rows && has_one_unit(path.a) &&
         has_one_unit(path.w) && !path.grouped();
}

KernelChoice amx_kernel(const Path& path) {
  // The high digits of `precise` rows take about as long again.
  const Index rate = path.precise ? amx_rate / 2 : amx_rate;
  return {{2 * amx_rows, rate, digit_words, digit_words, path.w, fewest_amx_rows - 1},
          make_kernel<AmxKernel>};
}

}  // namespace tilefold::detail
