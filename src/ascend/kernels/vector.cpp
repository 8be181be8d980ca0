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

}  // namespace tilefold::ascend::detail
