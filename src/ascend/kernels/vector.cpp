#include "ascend/kernels/vector.hpp"

namespace tilefold::ascend::detail {

PingPong::PingPong(Core core, const std::string& name, Format format, Index height, Index width,
                   Pipe producer, Pipe consumer, int first_event, Line line)
    : core_(core), producer_(producer), consumer_(consumer), first_event_(first_event) {
  for (Buffer& buffer : buffers_) {
    buffer = core.allocate(name, Memory::ub, format, height, width, Bank::lower, line);
  }
}

Buffer PingPong::acquire(Index height, Index width, Line line) {
  if (!ring_) ring_ = Ring(core_, producer_, consumer_, 2, first_event_, line);
  current_ = buffers_[ring_->acquire(line)].corner(height, width);
  return current_;
}

Buffer PingPong::load(std::span<const Buffer> parts, Line line) {
  const Index height = parts.front().height;
  const Buffer stack = acquire(height * std::ssize(parts), parts.front().width, line);
  for (Index i = 0; i < std::ssize(parts); ++i) {
    core_.copy(stack.rows(i * height, height), parts[i], {}, line);
  }
  if (ring_) ring_->hand_over(line);
  return stack;
}

void PingPong::store(const Buffer& to, Line line) {
  if (ring_) ring_->hand_over(line);
  core_.copy(to, current_, {}, line);
  release(line);
}

void PingPong::release(Line line) const {
  if (ring_) ring_->release(line);
}

void PingPong::drain(Line line) {
  if (ring_) ring_->drain(line);
  ring_.reset();
}

float dequantized(std::span<const Values> sums, Index row, Index column) {
  return static_cast<float>(sums[0].at(row, column)) * static_cast<float>(sums[2].at(column, 0)) *
         static_cast<float>(sums[1].at(row, 0));
}

double zero(std::span<const Values> /*inputs*/, Index /*row*/, Index /*column*/) { return 0; }

Index Cluster::piece_rows(const Tiling& tiling) {
  constexpr Index piece_values = 8192;
  return std::clamp<Index>(piece_values / tiling.columns, 1, tiling.rows / vectors_per_cube);
}

Cluster::Cluster(Program& program, int index, Index k, const Tiling& tiling)
    : tiling_(tiling),
      cube_(program.cube(index), Format::int8, k, tiling),
      ring_(program.workspace("ring", Format::int32, tiling.workspace_stages * tiling.rows,
                              tiling.columns)) {
  for (int which = 0; which < vectors_per_cube; ++which) {
    const Core core = program.vector(index * vectors_per_cube + which);
    readers_.push_back(
        {core,
         {core, "sums", Format::int32, piece_rows(tiling), tiling.columns, Pipe::mte2, Pipe::vector,
          0},
         {core, "row scales", Format::float32, tiling.rows, 1, Pipe::mte2, Pipe::vector, 2},
         {core, "column scales", Format::float32, tiling.columns, 1, Pipe::mte2, Pipe::vector, 4}});
  }
}

void Cluster::run_tile(const Matrix& a, Range rows, std::span<const Matrix> b,
                       const Epilogue& epilogue) {
  const Buffer stage = ring_.rows(stored_flag(tiles_) * tiling_.rows, rows.size())
                           .columns(0, b.front().elements.height * std::ssize(b));
  cube_.accumulate(a.rows(rows), b);
  if (tiles_ >= tiling_.workspace_stages) {
    cube_.core().wait_cross_core_flag(Pipe::fixpipe, consumed_flag(tiles_));
  }
  cube_.store(stage);
  cube_.core().set_cross_core_flag(Pipe::fixpipe, stored_flag(tiles_));

  std::vector<Buffer> b_scales;
  for (const Matrix& part : b) b_scales.push_back(part.scales);
  for (int which = 0; which < vectors_per_cube; ++which) {
    Reader& reader = readers_[which];
    const Range mine = share(rows, which);
    const Buffer row_scales = reader.row_scales.load(a.rows(mine).scales);
    const Buffer column_scales = reader.column_scales.load(b_scales);
    reader.core.wait_cross_core_flag(Pipe::mte2, stored_flag(tiles_));
    for (const Range piece : pieces_of(mine, piece_rows(tiling_))) {
      const Buffer values = reader.sums.load(stage.rows(piece.begin - rows.begin, piece.size()));
      epilogue(which, {piece, values, row_scales.rows(piece.begin - mine.begin, piece.size()),
                       column_scales});
      reader.sums.release();
    }
    reader.core.set_cross_core_flag(Pipe::mte2, consumed_flag(tiles_));
    reader.row_scales.release();
    reader.column_scales.release();
  }
  ++tiles_;
}

void Cluster::finish() {
  cube_.finish();
  for (Index tile = std::max<Index>(0, tiles_ - tiling_.workspace_stages); tile < tiles_; ++tile) {
    cube_.core().wait_cross_core_flag(Pipe::fixpipe, consumed_flag(tile));
  }
  for (Reader& reader : readers_) {
    reader.sums.drain();
    reader.row_scales.drain();
    reader.column_scales.drain();
  }
}

ScalingCluster::ScalingCluster(Program& program, int index, Index k, const Tiling& tiling,
                               Format out_format, Index terms)
    : cluster_(program, index, k, tiling),
      // With several terms, the results leave half of their room to the totals.
      piece_rows_(divide_up(Cluster::piece_rows(tiling), terms > 1 ? 2 : 1)),
      terms_(terms) {
  for (int which = 0; which < vectors_per_cube; ++which) {
    const Core core = program.vector(index * vectors_per_cube + which);
    scalers_.push_back(
        {core,
         {core, "results", out_format, piece_rows_, tiling.columns, Pipe::vector, Pipe::mte3, 0},
         terms == 1 ? Buffer()
                    : core.allocate("totals", Memory::ub, Format::float32,
                                    tiling.rows / vectors_per_cube, tiling.columns)});
  }
}

void ScalingCluster::add_term(const Matrix& a, Range rows, const Matrix& w, const Buffer& out) {
  constexpr int passes = 4;  // to float, two scales, and an addition or the output's type
  const Index term = added_++ % terms_;
  const auto plus_total = [](std::span<const Values> inputs, Index row, Index column) {
    return static_cast<float>(inputs[3].at(row, column)) + dequantized(inputs, row, column);
  };
  cluster_.run_tile(a, rows, {&w, 1}, [&](int which, const Sums& sums) {
    Scaler& it = scalers_[which];
    for (const Range piece : pieces_of({0, sums.rows.size()}, piece_rows_)) {
      const Index first_row = sums.rows.begin + piece.begin;
      const Buffer values = detail::rows(sums.values, piece);
      const Buffer scales = detail::rows(sums.row_scales, piece);
      const Buffer total =
          it.totals.rows(first_row - Cluster::share(rows, which).begin, piece.size())
              .columns(0, out.width);
      const bool is_last = term + 1 == terms_;
      const Buffer result = is_last ? it.results.acquire(piece.size(), out.width) : total;
      if (terms_ > 1) it.core.pipe_barrier(Pipe::vector);
      if (term == 0) {
        it.core.compute("dequantization", result, {values, scales, sums.column_scales}, passes,
                        dequantized);
      } else {
        it.core.compute("dequantization", result, {values, scales, sums.column_scales, total},
                        passes, plus_total);
      }
      if (is_last) it.results.store(out.rows(first_row, piece.size()));
    }
  });
}

void ScalingCluster::store_zeros(Range rows, const Buffer& out) {
  for (int which = 0; which < vectors_per_cube; ++which) {
    Scaler& it = scalers_[which];
    for (const Range piece : pieces_of(Cluster::share(rows, which), piece_rows_)) {
      it.core.compute("reset", it.results.acquire(piece.size(), out.width), {}, 1, zero);
      it.results.store(detail::rows(out, piece));
    }
  }
}

void ScalingCluster::finish() {
  cluster_.finish();
  for (Scaler& it : scalers_) it.results.drain();
}

}  // namespace tilefold::ascend::detail
