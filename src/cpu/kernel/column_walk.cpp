#include "cpu/kernel/column_walk.hpp"

#include <algorithm>
#include <cstring>

#include "support/fetch.hpp"

namespace tilefold::detail {
namespace {

/// Expanding a chunk takes about as long as multiplying it by this many rows.
constexpr Index expanding_rows = 3;
/// Lanes that lie a multiple of this apart share one or two sets of L1.
constexpr Index aliasing_bytes = 2048;
/// About as far as the direct tiles fetch ahead.
constexpr Index lane_start_bytes = 512;
/// The most rows that pad a panel's totals.
constexpr Index most_padding = 15;

std::uintptr_t address_of(const void* memory) { return reinterpret_cast<std::uintptr_t>(memory); }

Index bytes_of(Format format, Index values) {
  return elements_per_row(format, values) * element_size(format);
}

}  // namespace

ColumnWalk::ColumnWalk(Arena& arena, const Team& team, const Operation& op, const RowForm& form)
    : op_(op),
      kernels_(team.kernels()),
      table_(*kernels_.scaled),
      a_(arena, team, op, form, {{0, op.size.k}}),
      fetches_(team.tuning().double_buffering),
      avoids_aliasing_(team.tuning().bank_aware_buffers),
      unit_blocks_(is_scaled(op.w->format) ? span_blocks : 1),
      unit_bytes_(bytes_of(op.w->format, unit_blocks_ * mx_block)),
      row_bytes_(bytes_of(op.w->format, op.size.k)) {
  const Blocking& blocking = op.blocking;
  const Index floats = (blocking.batch_rows + most_padding * blocking.batch_panels) * panel_width;
  const Index line_rows = std::min(blocking.block_rows, max_tile_rows);
  totals_ = arena.take<float>(floats);
  lines_ = arena.take<float>(line_rows * blocking.batch_panels * panel_width + max_lanes);
  tile_ = arena.take<float>(line_rows * panel_width);
  copies_ = arena.take<std::byte>(max_lanes * unit_bytes_);
}

void ColumnWalk::prepare(Range rows, const RowForm& form, const Summing& summing, Index chunk,
                         DirectTile direct) {
  a_.stage(rows, form, summing);
  const Range k = summing.k;
  plan_ = {.rows = rows,
           .k = k,
           .blocks = k.empty() ? Range{} : Range{a_.blocks().begin, blocks_of(k).end},
           .chunk = chunk,
           .staged_bytes = rows.size() * form.tile_words * Index{sizeof(Word)},
           .height = round_up(rows.size(), std::max<Index>(form.padding, 1)),
           .direct = direct};
}

void ColumnWalk::cut_runs(const Weights& w, Range panels) {
  const PanelColumns first = w.order.columns(panels.begin);
  const PanelColumns last = w.order.columns(panels.end - 1);
  const Index passes = panels.size() * panel_width / table_.lanes;
  const Index pitch = w.rows.strides.row * element_size(w.format);
  run_count_ = 0;
  next_batch_ = panels.size() * (w.order.paired ? half_panel : panel_width);
  if (w.order.paired) {
    add_run({first.low.begin, last.low.end}, passes / 2, pitch);
    add_run({first.high.begin, last.high.end}, passes / 2, pitch);
  } else {
    add_run({first.low.begin, std::max(last.low.end, last.high.end)}, passes, pitch);
  }
}

/// If the lanes would meet in the same sets of a cache, the last rows get a pass of their own,
/// which leaves the others an odd number of rows apart.
void ColumnWalk::add_run(Range rows, Index passes, Index pitch) {
  const Index first_pass =
      run_count_ == 0 ? 0 : runs_[run_count_ - 1].first_pass + runs_[run_count_ - 1].passes;
  const bool splits = avoids_aliasing_ && passes % 2 == 0 &&
                      passes * (pitch % aliasing_bytes) % aliasing_bytes == 0;
  const Index most = splits ? passes - 1 : passes;
  const Index middle = rows.begin + most * table_.lanes;
  runs_[run_count_++] = {{rows.begin, std::min(middle, rows.end)}, first_pass, most};
  if (splits) runs_[run_count_++] = {{middle, rows.end}, first_pass + most, 1};
}

ColumnWalk::Pass ColumnWalk::pass(const View& rows, Index index) const {
  const Run& run = *std::ranges::find_if(
      runs_, [=](const Run& it) { return index < it.first_pass + it.passes; });
  const Index first = run.rows.begin + index - run.first_pass;
  const Index last = first + (table_.lanes - 1) * run.passes;
  const Index pitch = rows.strides.row * element_size(rows.format);
  if (first >= run.rows.end) return {nullptr, 0, 0, 0};
  const std::byte* const bytes = element_address(rows, first);
  if (last >= run.rows.end) {
    const Index lanes = divide_up(run.rows.end - first, run.passes);
    return {bytes, lanes == 1 ? 0 : run.passes * pitch, lanes, 0};
  }
  // A reader ignores what follows a short last span, if only that memory is the tensor's. Floats
  // that followed a short last block would be multiplied.
  const bool is_followed = unit_blocks_ > 1 && pitch == row_bytes_ &&
                           (rows.shape.rows - 1 - last) * pitch >= unit_bytes_;
  const Index whole = op_.size.k / mx_block & -unit_blocks_;
  return {bytes, run.passes * pitch, table_.lanes, is_followed ? plan_.blocks.end : whole};
}

/// Calls `use` with pieces that make up `blocks`: what can be read in place, and then copies of the
/// rest with zeros around them.
template <typename Use>
void ColumnWalk::for_each_piece(const Pass& pass, Range blocks, const Use& use) const {
  const auto offset = [this](Index block) {
    return (unit_blocks_ == 1 ? block : block / span_blocks) * unit_bytes_;
  };
  Index block = std::clamp(pass.safe_blocks, blocks.begin, blocks.end);
  if (block > blocks.begin) {
    use(Columns{pass.bytes + offset(blocks.begin), pass.stride, nullptr, {blocks.begin, block}});
  }
  for (; block < blocks.end; block += unit_blocks_) {
    std::fill_n(copies_, table_.lanes * unit_bytes_, std::byte{});
    for (Index lane = 0; lane < pass.lanes; ++lane) {
      std::memcpy(copies_ + lane * unit_bytes_, pass.bytes + lane * pass.stride + offset(block),
                  std::min(unit_bytes_, row_bytes_ - offset(block)));
    }
    use(Columns{copies_, unit_bytes_, nullptr, blocks.intersect({block, block + unit_blocks_})});
  }
}

/// The blocks of K that all the panels go through before any takes the next ones, so that those of
/// the staged rows stay in L2.
Index ColumnWalk::k_block() const {
  const Index chunks = divide_up(plan_.blocks.size(), plan_.chunk);
  const Index fitting = host_caches().l2 / 2 / (plan_.chunk * plan_.staged_bytes);
  return divide_up(chunks, divide_up(chunks, std::max<Index>(fitting, 2))) * plan_.chunk;
}

/// With the rate at which each stream is read, for one block of one panel.
Streams ColumnWalk::streams(const Weights& w) const {
  if (!fetches_) return {};
  if (!w.is_in_rows()) {
    return {0, w.layout.strand_bytes, strands, w.layout.block_bytes * Streams::unit};
  }
  return {0, 0, table_.lanes,
          panel_width / table_.lanes * unit_bytes_ * Streams::unit / unit_blocks_};
}

Route ColumnWalk::multiply(const Weights& w, Index matrix, Range panels, Consumer consume) {
  panel_count_ = panels.size();
  panel_floats_ = plan_.height * panel_width;
  std::fill_n(totals_, panel_count_ * panel_floats_, 0.0F);
  const View rows = w.rows.matrix(matrix);
  if (w.is_in_rows()) cut_runs(w, panels);

  begin_batch();
  if (plan_.direct != nullptr) {
    walk_directly(w, matrix, panels);
  } else if (!plan_.blocks.empty()) {
    const Streams all = streams(w);
    const Index size = k_block();
    for (Index index = 0; index * size < plan_.blocks.size(); ++index) {
      for (Index panel = 0; panel < panel_count_; ++panel) {
        const Range blocks = plan_.blocks.chunk(index, size);
        if (w.is_in_rows()) {
          multiply_rows(rows, panel, blocks, all);
        } else {
          multiply_panel(w.panel(matrix, panels.begin + panel), panel, blocks, all);
        }
      }
    }
  }
  const Route route = end_batch();

  if (w.is_in_rows()) {
    finish_rows(rows, w.order, panels, consume);
  } else {
    finish_panels(w, matrix, panels, consume);
  }
  return route;
}

/// A pass over short rows takes only a few hundred cycles, so those that can be read in place share
/// one job, and change as little of it as they can.
void ColumnWalk::walk_directly(const Weights& w, Index matrix, Range panels) {
  Streams ahead = streams(w);
  const RowTile& tile = a_.tiles().front();
  if (!w.is_in_rows()) {
    for (Index index = 0; index < panel_count_; ++index) {
      const Panel panel = w.panel(matrix, panels.begin + index);
      ahead.next = address_of(panel.bytes) + kernels_.streaming_distance;
      plan_.direct(
          {{nullptr, 0, &panel, plan_.blocks}, tile.words, tile.height, totals(index), &ahead});
    }
    return;
  }
  const View rows = w.rows.matrix(matrix);
  const Index pitch = rows.strides.row * element_size(rows.format);
  const auto totals_of = [this](Index index) {
    const auto column = std::size_t(index * table_.lanes);
    return totals(Index(column / panel_width)) + column % panel_width;
  };
  // A tile fetches ahead of itself, so nothing would ask early for the start of its lanes.
  const Pass start = pass(rows, 0);
  for (Index at = 0; fetches_ && at < lane_start_bytes; at += cache_line) {
    for (Index lane = 0; lane < start.lanes; ++lane) {
      const Index line = Index(address_of(start.bytes)) + lane * start.stride + at;
      fetch_lines({line, line + 1});
    }
  }
  for (const Run& run : std::span(runs_).first(run_count_)) {
    const Index end = run.first_pass + run.passes;
    Index safe = end;
    while (safe > run.first_pass && pass(rows, safe - 1).safe_blocks < plan_.blocks.end) --safe;
    const Pass first = pass(rows, run.first_pass);
    DirectJob job = {
        {nullptr, first.stride, nullptr, plan_.blocks}, tile.words, tile.height, nullptr, &ahead};
    for (Index index = run.first_pass; index < safe; ++index) {
      job.w.bytes = first.bytes + (index - run.first_pass) * pitch;
      job.totals = totals_of(index);
      plan_.direct(job);
    }
    for (Index index = safe; index < end; ++index) {
      for_each_piece(pass(rows, index), plan_.blocks, [&](const Columns& columns) {
        plan_.direct(
            {columns, words(tile, columns.blocks.begin), tile.height, totals_of(index), &ahead});
      });
    }
  }
}

/// Takes as many passes as fill a panel. Meanwhile the rows of the next ones are fetched in the
/// order of their addresses, which is what the processor's own prefetcher can follow.
void ColumnWalk::multiply_rows(const View& rows, Index panel, Range blocks, Streams streams) {
  const Index vectors = panel_width / table_.lanes;
  std::array<Pass, panel_width / 4> passes;
  for (Index v = 0; v < vectors; ++v) passes[v] = pass(rows, panel * vectors + v);

  const bool is_last = panel + 1 == panel_count_;
  const Pass next = pass(rows, is_last ? 0 : (panel + 1) * vectors);
  const Index pitch = rows.strides.row * element_size(rows.format);
  const Index length = divide_up(blocks.size(), unit_blocks_) * unit_bytes_;
  std::uintptr_t origin =
      address_of(next.bytes) + (is_last ? blocks.end : blocks.begin) / unit_blocks_ * unit_bytes_;
  if (is_last && blocks.end == plan_.blocks.end) {
    // The worker's next batch most likely follows this one.
    origin = address_of(next.bytes) + std::uintptr_t(next_batch_) * std::uintptr_t(pitch);
    if (runs_[run_count_ - 1].rows.end >= rows.shape.rows) streams.count = 0;
  }
  streams.stride = next.stride;

  const Index row_rate = divide_up(streams.rate, expanding_rows + plan_.fetching_rows);
  for (Index index = 0; index * plan_.chunk < blocks.size(); ++index) {
    const Range chunk = blocks.chunk(index, plan_.chunk);
    const Index done = (chunk.begin - blocks.begin) / unit_blocks_ * unit_bytes_ * vectors;
    streams.next = origin + std::uintptr_t(done / length) * std::uintptr_t(pitch) + done % length;
    streams.owed = streams.turn = 0;
    streams.rate = divide_up(expanding_rows * row_rate, vectors);
    for (Index v = 0; v < vectors; ++v) {
      for_each_piece(passes[v], chunk, [&](const Columns& columns) {
        expand(columns, columns.blocks.begin - chunk.begin, v * table_.lanes, streams);
      });
    }
    streams.rate = row_rate;
    add_chunk(chunk, totals(panel), streams);
  }
}

/// Panels follow each other in the strands, so the fetching runs straight on into the next one.
void ColumnWalk::multiply_panel(const Panel& panel, Index index, Range blocks, Streams streams) {
  const PanelLayout& layout = *panel.layout;
  const Index row_rate = divide_up(streams.rate, expanding_rows + plan_.fetching_rows);
  for (Index i = 0; i * plan_.chunk < blocks.size(); ++i) {
    const Range chunk = blocks.chunk(i, plan_.chunk);
    streams.next =
        address_of(panel.bytes) + (chunk.end < blocks.end
                                       ? chunk.end * layout.block_bytes
                                       : layout.panel_bytes + blocks.begin * layout.block_bytes);
    streams.owed = streams.turn = 0;
    streams.rate = expanding_rows * row_rate;
    expand({nullptr, 0, &panel, chunk}, 0, 0, streams);
    streams.rate = row_rate;
    add_chunk(chunk, totals(index), streams);
  }
}

void ColumnWalk::finish_rows(const View& rows, const ColumnOrder& order, Range panels,
                             Consumer consume) {
  const Index width = panel_count_ * panel_width;
  const Index step = order.paired ? half_panel : panel_width;
  const Index high = order.paired ? width / 2 : half_panel;
  const bool has_scales = rows.extras != nullptr && op_.path.w_scale_follows() && !plan_.k.empty();
  std::array<float, panel_width> scales;
  for (Index first = 0; first < plan_.rows.size(); first += max_tile_rows) {
    const Index count = std::min(max_tile_rows, plan_.rows.size() - first);
    for (Index row = 0; row < count; ++row) {
      const Index at = (first + row) * panel_width;
      for (const Run& run : std::span(runs_).first(run_count_)) {
        table_.untangle(totals_ + at, panel_floats_, run.first_pass, run.passes,
                        lines_ + row * width + run.first_pass * table_.lanes);
      }
    }
    const Range tile = {plan_.rows.begin + first, plan_.rows.begin + first + count};
    for (Index panel = 0; panel < panel_count_; ++panel) {
      for (Index row = 0; row < count; ++row) {
        const float* const from = lines_ + row * width + panel * step;
        std::memcpy(tile_ + row * panel_width, from, half_panel * sizeof(float));
        std::memcpy(tile_ + row * panel_width + half_panel, from + high,
                    half_panel * sizeof(float));
      }
      for (Index column = 0; has_scales && column < panel_width; ++column) {
        const Index row = order.columns(panels.begin + panel).row_of(column);
        scales[column] = row < 0 ? 0 : read<float>(extra_address(rows, row));
      }
      consume(panels.begin + panel, tile,
              {tile_, false, count, has_scales ? scales.data() : nullptr, nullptr});
    }
  }
}

void ColumnWalk::finish_panels(const Weights& w, Index matrix, Range panels, Consumer consume) {
  const bool has_scales = op_.path.w_scale_follows() && !plan_.k.empty();
  for (Index panel = 0; panel < panel_count_; ++panel) {
    const float* const scales = w.panel(matrix, panels.begin + panel).scales();
    for (Index first = 0; first < plan_.rows.size(); first += max_tile_rows) {
      const Index count = std::min(max_tile_rows, plan_.rows.size() - first);
      // Adding to zeros gives all totals that are zero the same sign.
      std::fill_n(tile_, count * panel_width, 0.0F);
      kernels_.row.add_scaled(tile_, totals(panel) + first * panel_width, 1, count * panel_width);
      consume(panels.begin + panel, {plan_.rows.begin + first, plan_.rows.begin + first + count},
              {tile_, false, count, has_scales ? scales : nullptr, nullptr});
    }
  }
}

}  // namespace tilefold::detail
