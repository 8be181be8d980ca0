// The dense kernels: MX, W8A8, and MX after an all-to-all.
#include "ascend/kernels/vector.hpp"
#include "tilefold/ascend/kernels.hpp"

namespace tilefold::ascend {
namespace detail {
namespace {

/// The operands of a dense matmul, bound to a program.
struct Dense {
  Program program;
  MatmulShape shape;
  Format out_format;
  Matrix a;
  Matrix w;
  Buffer out;

  Dense(const Chip& chip, const View& a_view, const View& w_view, const MutableView& out_view,
        const Tiling& tiling)
      : program(chip),
        shape(checked_shape(chip, a_view, w_view, tiling)),
        out_format(out_view.format) {
    if (!is_float(out_format) || out_view.shape != Shape{shape.m, shape.n}) {
      fail("out is ", out_format, " ", out_view.shape, ", and must be floats of ",
           Shape{shape.m, shape.n});
    }
    a = Matrix::input(program, "a", a_view);
    w = Matrix::input(program, "w", w_view);
    out = program.output("out", out_view);
  }
};

void write_mx(Dense& dense, int core, std::span<const OutputTile> tiles, const Tiling& tiling) {
  CubeLoop cube(dense.program.cube(core), dense.shape.format, dense.shape.k, tiling);
  for (const OutputTile& tile : tiles) {
    cube.accumulate(dense.a.rows(tile.rows), std::array{dense.w.rows(tile.columns)});
    cube.store(block(dense.out, tile.rows, tile.columns));
  }
  cube.finish();
}

void write_w8a8(Dense& dense, int core, std::span<const OutputTile> tiles, const Tiling& tiling) {
  constexpr int passes = 4;  // to float, two scales, and to the output's type
  Cluster cluster(dense.program, core, dense.shape.k, tiling);
  const auto vector = [&](int which) {
    return dense.program.vector(core * vectors_per_cube + which);
  };
  const auto buffers = [&](int which) {
    return PingPong(vector(which), "results", dense.out_format, Cluster::piece_rows(tiling),
                    tiling.columns, Pipe::vector, Pipe::mte3, 0);
  };
  std::array results = {buffers(0), buffers(1)};
  for (const OutputTile& tile : tiles) {
    const auto epilogue = [&](int which, const Sums& sums) {
      const Buffer result = results[which].acquire(sums.rows.size(), tile.columns.size());
      vector(which).compute("dequantization", result,
                            {sums.values, sums.row_scales, sums.column_scales}, passes,
                            dequantized);
      results[which].store(block(dense.out, sums.rows, tile.columns));
    };
    cluster.run_tile(dense.a, tile.rows, std::array{dense.w.rows(tile.columns)}, epilogue);
  }
  cluster.finish();
  for (PingPong& result : results) result.drain();
}

/// Each block that arrives, one chunk of rows from one rank, adds one to this cross-core flag.
constexpr int arrival_flag = 0;

/// One vector core's share of each block goes through UB and over the link. A barrier then stands
/// for the news that the whole block is there.
void write_sender(Dense& dense, int index, const Matrix& received, std::span<const Range> chunks,
                  std::span<const Range> ranks) {
  constexpr Index piece_columns = 4096;
  const Core core = dense.program.vector(index);
  const int senders = dense.program.chip().cube_cores * vectors_per_cube;
  PingPong elements(core, "elements", dense.shape.format, fractal, piece_columns, Pipe::mte2,
                    Pipe::mte3, 0);
  PingPong scales(core, "scales", scale_bytes, fractal, piece_columns / mx_block, Pipe::mte2,
                  Pipe::mte3, 2);
  for (const Range chunk : chunks) {
    for (const Range rank : ranks.subspan(1)) {
      for (const Range piece : pieces_of(chunk.share(index, senders), fractal)) {
        for (const Range along : pieces_of(rank, piece_columns)) {
          const Matrix from = dense.a.rows(piece).columns(along);
          const Matrix to = received.rows(piece).columns(along);
          core.send(to.elements, elements.load(from.elements));
          elements.release();
          core.send(to.scales, scales.load(from.scales));
          scales.release();
        }
      }
      core.cross_core_barrier(CoreKind::vector);
      core.set_cross_core_flag(Pipe::mte3, arrival_flag);
    }
  }
  elements.drain();
  scales.drain();
}

void write_receiver(Dense& dense, int core, std::span<const OutputTile> tiles, const Tiling& tiling,
                    const Matrix& received, Index chunks, std::span<const Range> ranks) {
  CubeLoop cube(dense.program.cube(core), dense.shape.format, dense.shape.k, tiling);
  const Index peers = std::ssize(ranks) - 1;
  Index arrived = 0;
  const auto await = [&](Index blocks) {
    for (; arrived < blocks; ++arrived) cube.core().wait_cross_core_flag(Pipe::mte2, arrival_flag);
  };
  for (const OutputTile& tile : tiles) {
    for (Index rank = 0; rank <= peers; ++rank) {
      // This rank's own slice never travels, so it comes from the input, and without a wait.
      if (rank > 0) await(tile.group * peers + rank);
      cube.accumulate((rank == 0 ? dense.a : received).rows(tile.rows).columns(ranks[rank]),
                      std::array{dense.w.rows(tile.columns).columns(ranks[rank])});
    }
    cube.store(block(dense.out, tile.rows, tile.columns));
  }
  await(chunks * peers);
  cube.finish();
}

}  // namespace
}  // namespace detail

Program matmul_kernel(const Chip& chip, const View& a, const View& w, const MutableView& out,
                      const Tiling& tiling) {
  using namespace detail;
  Dense dense(chip, a, w, out, tiling);
  const auto tiles = deal_tiles(chip.cube_cores, dense.shape, tiling);
  for (int core = 0; core < chip.cube_cores; ++core) {
    if (tiles[core].empty()) continue;
    (is_mx(a.format) ? write_mx : write_w8a8)(dense, core, tiles[core], tiling);
  }
  return std::move(dense.program);
}

Program all_to_all_kernel(const Chip& chip, const View& a, const View& w, const MutableView& out,
                          const Tiling& tiling, const Exchange& exchange) {
  using namespace detail;
  Dense dense(chip, a, w, out, tiling);
  const auto [format, m, n, k] = dense.shape;
  if (!is_mx(format)) fail("the all-to-all kernel takes an MX format, not ", format);
  if (tiling.resident_a) fail("the all-to-all kernel streams A, and the tiling keeps it resident");
  if (exchange.ranks < 1 || k % (exchange.ranks * depth_step) != 0) {
    fail("K is ", k, ", and must be a multiple of 64 for each of ", exchange.ranks, " ranks");
  }
  if (exchange.chunks < 0) fail("the exchange cannot have ", exchange.chunks, " chunks");

  const Index strips = exchange.chunks > 0
                           ? divide_up(divide_up(m, tiling.rows), std::min(exchange.chunks, m))
                           : divide_up(chip.cube_cores, divide_up(n, tiling.columns));
  const std::vector<Range> chunks = pieces_of({0, m}, strips * tiling.rows);
  const std::vector<Range> ranks = pieces_of({0, k}, k / exchange.ranks);
  std::vector<Index> counts(chunks.size());
  std::ranges::transform(chunks, counts.begin(), &Range::size);
  const Matrix received{dense.program.workspace("received", format, m, k),
                        dense.program.workspace("received scales", scale_bytes, m, k / mx_block)};

  const auto tiles = deal_tiles(chip.cube_cores, counts, n, tiling, Dealing::rounds);
  for (int core = 0; core < chip.cube_cores; ++core) {
    write_receiver(dense, core, tiles[core], tiling, received, std::ssize(chunks), ranks);
  }
  for (int core = 0; core < chip.cube_cores * vectors_per_cube; ++core) {
    write_sender(dense, core, received, chunks, ranks);
  }
  return std::move(dense.program);
}

}  // namespace tilefold::ascend
