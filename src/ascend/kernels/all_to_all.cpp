// An all-to-all followed by a matmul. The vector cores send all the scales first, and then the rows
// in chunks, through a ring of buffers. A block is one chunk from one rank. For each tile the cube
// goes through the ranks in order, and waits only for the block that it needs next.
#include "ascend/exchange.hpp"
#include "ascend/kernels/vector.hpp"

namespace tilefold::ascend {
namespace detail {
namespace {

// Cross-core flags, after those of a Cluster.
/// Counts the blocks that have arrived.
constexpr int arrival_flag = 8;
/// Counts the chunks that a cube core has finished reading.
constexpr int vacancy_flag = 9;

/// What the cores share in global memory.
struct Traffic {
  Format format;
  Index ranks;
  std::vector<Range> chunks;
  Matrix a;
  /// `ring_depth` chunks of the other ranks' columns of `a`.
  Buffer ring;
  /// The other ranks' columns of the scales, for all the rows.
  Buffer scales;

  Index peers() const { return ranks - 1; }
  Index chunk_count() const { return std::ssize(chunks); }

  /// One of `parts` equal slices of the columns.
  static Buffer slice(const Buffer& whole, Index part, Index parts) {
    return whole.columns(whole.width / parts * part, whole.width / parts);
  }

  /// The rank's columns, as they are before they travel.
  Matrix source(Index rank) const {
    return {slice(a.elements, rank, ranks), slice(a.scales, rank, ranks)};
  }

  /// The same where the cube finds them, which for this rank, the first, is where they were. Only
  /// the rows of `chunk` are there, under the numbers that they have in `a`.
  Matrix destination(Index chunk, Index rank) const {
    if (rank == 0) return source(0);
    Buffer elements = slice(ring, rank - 1, peers());
    elements.first_row = chunk % ring_depth * chunks.front().size() - chunks[chunk].begin;
    return {elements, slice(scales, rank - 1, peers())};
  }
};

/// One vector core's share of everything that travels goes through UB and over the link. A barrier
/// then stands for the news that the whole of it is there.
class Sender {
 public:
  Sender(Program& program, int index, const Traffic& traffic)
      : core_(program.vector(index)),
        senders_(program.chip().cube_cores * vectors_per_cube),
        traffic_(traffic),
        piece_columns_(is_mx(traffic.format) ? 4096 : 256),
        elements_(core_, "elements", traffic.format, fractal, piece_columns_, Pipe::mte2,
                  Pipe::mte3, 0) {}

  void send_scales() {
    const bool mx = is_mx(traffic_.format);
    constexpr Index piece_rows = 64;
    const Index width = mx ? piece_columns_ / mx_block : 1;
    PingPong scales(core_, "scales", mx ? scale_bytes : Format::float32, piece_rows, width,
                    Pipe::mte2, Pipe::mte3, 2);
    for (Index rank = 1; rank < traffic_.ranks; ++rank) {
      send(scales, traffic_.destination(0, rank).scales, traffic_.source(rank).scales,
           {0, traffic_.a.scales.height}, piece_rows, width);
    }
    scales.drain();
  }

  /// Sends the blocks before this one that it has not sent yet.
  void send_until(Index end) {
    for (end = std::min(end, traffic_.chunk_count() * traffic_.peers()); sent_ < end; ++sent_) {
      const Index chunk = sent_ / traffic_.peers();
      const Index rank = 1 + sent_ % traffic_.peers();
      if (rank == 1 && chunk >= ring_depth) {
        core_.wait_cross_core_flag(Pipe::scalar, vacancy_flag);
        core_.cross_core_barrier(CoreKind::vector);
      }
      send(elements_, traffic_.destination(chunk, rank).elements, traffic_.source(rank).elements,
           traffic_.chunks[chunk], fractal, piece_columns_);
      core_.cross_core_barrier(CoreKind::vector);
      core_.set_cross_core_flag(Pipe::mte3, arrival_flag);
    }
  }

  void finish() {
    send_until(traffic_.chunk_count() * traffic_.peers());
    elements_.drain();
  }

 private:
  void send(PingPong& buffers, const Buffer& to, const Buffer& from, Range all_rows, Index height,
            Index width) const {
    for (const Range piece : pieces_of(all_rows.share(core_.index(), senders_), height)) {
      for (const Range along : pieces_of({0, from.width}, width)) {
        core_.send(block(to, piece, along), buffers.load(block(from, piece, along)));
        buffers.release();
      }
    }
  }

  Core core_;
  int senders_;
  const Traffic& traffic_;
  Index piece_columns_;
  PingPong elements_;
  Index sent_ = 0;
};

/// A cube core and its two vector cores. With int8 operands, those also scale each rank's sums, so
/// they send one chunk ahead of the one that they scale.
void write_cluster(Program& program, int index, const Traffic& traffic, const Matrix& w,
                   const Buffer& out, Format out_format, std::span<const OutputTile> tiles,
                   const Tiling& tiling) {
  const Core cube = program.cube(index);
  const Index k = w.elements.width;
  std::optional<CubeLoop> mx;
  std::optional<ScalingCluster> int8;
  if (is_mx(traffic.format)) {
    mx.emplace(cube, traffic.format, k, tiling);
  } else {
    int8.emplace(program, index, k, tiling, out_format, traffic.ranks);
  }
  std::array senders = {Sender(program, index * vectors_per_cube, traffic),
                        Sender(program, index * vectors_per_cube + 1, traffic)};
  for (Sender& sender : senders) sender.send_scales();

  Index arrived = 0;
  Index vacated = 0;
  const auto await = [&](Index blocks) {
    for (; arrived < blocks; ++arrived) cube.wait_cross_core_flag(Pipe::mte2, arrival_flag);
  };
  const auto vacate = [&](Index chunks) {
    if (traffic.peers() == 0) return;
    for (; vacated < std::min(chunks, traffic.chunk_count() - ring_depth); ++vacated) {
      cube.set_cross_core_flag(Pipe::mte2, vacancy_flag);
    }
  };
  for (const OutputTile& tile : tiles) {
    vacate(tile.group);
    const Matrix weights = w.rows(tile.columns);
    for (Index rank = 0; rank < traffic.ranks; ++rank) {
      const Index blocks = tile.group * traffic.peers() + rank;
      if (rank > 0) await(blocks);
      for (Sender& sender : senders) sender.send_until(blocks + traffic.peers());
      const Matrix a = traffic.destination(tile.group, rank);
      const Range along = Range{0, k}.chunk(rank, k / traffic.ranks);
      if (mx) mx->accumulate(a.rows(tile.rows), std::array{weights.columns(along)});
      if (int8) int8->add_term(a, tile.rows, weights.along(along), columns(out, tile.columns));
    }
    if (mx) mx->store(block(out, tile.rows, tile.columns));
  }
  vacate(traffic.chunk_count());
  await(traffic.chunk_count() * traffic.peers());
  for (Sender& sender : senders) sender.finish();
  if (mx) mx->finish();
  if (int8) int8->finish();
}

}  // namespace
}  // namespace detail

Program all_to_all_kernel(const Chip& chip, const View& a, const View& w, const MutableView& out,
                          const Tiling& tiling, const Exchange& exchange) {
  using namespace detail;
  View ungrouped = a;
  ungrouped.group = 0;
  const MatmulShape shape = checked_shape(chip, ungrouped, w, tiling);
  const auto [format, m, n, k] = shape;
  check_float_output(out, {m, n});
  if (tiling.resident_a) fail("the all-to-all kernel streams A, and the tiling keeps it resident");
  const Index depth = depth_per_rank(shape, exchange);
  if (!is_mx(format) && (a.group == 0 ? k : a.group) != depth) {
    fail("an int8 a needs a scale for each rank's columns, so its group must be ", depth);
  }
  const Index chunk_rows = rows_per_chunk(chip.cube_cores, shape, tiling, exchange);

  Program program(chip);
  // With one rank nothing travels, but a workspace cannot be empty.
  const Index peers = std::max(exchange.ranks - 1, 1);
  const Traffic traffic{
      format,
      exchange.ranks,
      pieces_of({0, m}, chunk_rows),
      Matrix::input(program, "a", a),
      program.workspace("received", format, std::min(m, ring_depth * chunk_rows), peers * depth),
      program.workspace("received scales", is_mx(format) ? scale_bytes : Format::float32, m,
                        peers * scales_per_row(format, depth))};
  const Matrix weights = Matrix::input(program, "w", w);
  const Buffer result = program.output("out", out);

  std::vector<Index> counts(traffic.chunks.size());
  std::ranges::transform(traffic.chunks, counts.begin(), &Range::size);
  const auto tiles = deal_tiles(chip.cube_cores, counts, n, tiling, Dealing::rounds);
  for (int core = 0; core < chip.cube_cores; ++core) {
    write_cluster(program, core, traffic, weights, result, out.format, tiles[core], tiling);
  }
  return program;
}

}  // namespace tilefold::ascend
