// What the two matmul collectives share: rows cut into chunks, which take turns in a ring of
// buffers, and the multiplication of one chunk.
#pragma once

#include <optional>
#include <string>

#include "cpu/source.hpp"
#include "distributed/exchange.hpp"
#include "tilefold/distributed.hpp"

namespace tilefold::detail {

class Ring {
 public:
  /// Checks `pipeline`. `a` gives the format and shape of the whole A, and `moved` those of the
  /// matrix whose columns are shared among the ranks, which is A or C.
  Ring(const char* op, const Communicator& communicator, const distributed::Pipeline& pipeline,
       const View& a, const View& moved, const PackedWeights& w, const MatmulOptions& options,
       const Context& context);

  /// Plans differ with the ranks' processors and threads. Each offers its own and takes the least.
  Index chunk_rows() const { return chunk_rows_; }
  void settle(Index chunk_rows) { chunk_rows_ = chunk_rows; }

  Index chunks() const { return divide_up(rows_, chunk_rows_); }
  Range rows(Index chunk) const { return Range{0, rows_}.chunk(chunk, chunk_rows_); }
  Index slots() const { return slots_; }
  Index slot(Index chunk) const { return chunk % slots_; }

  /// A slot's messages travel in two lanes, one each way.
  Index lanes() const { return 2 * slots_; }
  Index incoming(Index chunk) const { return 2 * slot(chunk); }
  Index outgoing(Index chunk) const { return 2 * slot(chunk) + 1; }

 private:
  Index rows_;
  Index chunk_rows_;
  Index slots_;
};

/// Equal matrices of contiguous rows in the exchange buffers: one for each slot and each peer.
/// They have no scales.
class PeerBuffers {
 public:
  PeerBuffers() = default;
  PeerBuffers(Arena& arena, const Communicator& communicator, Index slots, Format format,
              const Shape& shape);

  MutableView at(Index slot, int peer, Index rows) const;

 private:
  int rank_ = 0;
  Index peers_ = 0;
  MutableView first_;
  Index bytes_ = 0;
};

/// The scales of a view, as the elements of another, so that they can be moved like any.
template <typename Void>
BasicView<Void> scales_of(const BasicView<Void>& view) {
  const Index count = scales_per_row(view.format, view.shape.columns, view.group);
  BasicView<Void> scales(is_mx(view.format) ? Format::int8 : Format::float32,
                         {view.shape.rows, count}, view.scales);
  scales.strides = view.scale_strides;
  return scales;
}

/// These three concern elements and not scales.
Index element_bytes(const View& view);
bool is_contiguous(const View& view);
void copy_rows(const View& from, const MutableView& to);

/// Multiplies some rows of a larger matmul, whose options and Steps count from its first row.
class ChunkMultiplier {
 public:
  ChunkMultiplier(const char* op, const PackedWeights& w, const MatmulOptions& options);
  ChunkMultiplier(const ChunkMultiplier&) = delete;
  ChunkMultiplier& operator=(const ChunkMultiplier&) = delete;

  /// Finds the workspace for a chunk of this size, and so meets any error that `run` would.
  void rehearse(const Source& a, const MutableView& out, const Context& context);
  void run(const Source& a, const MutableView& out, Index first_row, const Context& context);

 private:
  void multiply(const Source& a, const MutableView& out, Range rows, const Context& context);

  const char* op_;
  const PackedWeights& w_;
  const MatmulOptions& whole_;
  MatmulOptions options_;
  std::vector<Step> steps_;
  Index first_row_ = 0;
};

/// The operands in words, for the ranks to compare.
std::string describe_operands(const View& a, const PackedWeights& w, const View& out,
                              const distributed::Pipeline& pipeline);

/// Constructing a Collective checks and allocates. It runs once every rank has got that far.
template <typename Collective>
void run_collective(const View& a, const PackedWeights& w, const MutableView& out, MPI_Comm comm,
                    const MatmulOptions& options, const distributed::Pipeline& pipeline,
                    const Context& context) {
  Communicator& communicator = Communicator::of(comm, Collective::op);
  std::optional<Collective> collective;
  const Index chunk_rows = communicator.agree(Collective::op, [&] {
    collective.emplace(communicator, a, w, out, options, pipeline, context);
    return Terms{describe_operands(a, w, out, pipeline), collective->chunk_rows()};
  });
  collective->run(chunk_rows);
}

}  // namespace tilefold::detail
