#include "distributed/ring.hpp"

#include "cpu/job.hpp"
#include "distributed/chunks.hpp"
#include "formats/access.hpp"
#include "support/fail.hpp"

namespace tilefold::detail {
namespace {

/// Each slot takes a tag, of which MPI promises only 32,768.
constexpr Index deepest_ring = 1024;

std::string describe_operand(Format format, const Shape& shape, Index group) {
  return std::string(to_string(format)) + ' ' + to_string(shape) +
         (group > 0 ? " in groups of " + std::to_string(group) : "");
}

}  // namespace

Ring::Ring(const char* op, const Communicator& communicator, const distributed::Pipeline& pipeline,
           const View& a, const View& moved, const PackedWeights& w, const MatmulOptions& options,
           const Context& context)
    : rows_(a.shape.rows) {
  if (pipeline.chunks < 0) fail(op, ": chunks must be at least 0, not ", pipeline.chunks);
  if (pipeline.depth < 1) fail(op, ": depth must be at least 1, not ", pipeline.depth);
  const Index some_rows = std::max<Index>(rows_, 1);
  if (pipeline.chunks > 0) {
    chunk_rows_ = divide_up(some_rows, std::min(pipeline.chunks, some_rows));
    slots_ = divide_up(some_rows, chunk_rows_);
  } else {
    const Weights& weights = w.internals();
    const Path path(a.format, a.group, options.input_format, weights.format, weights.group);
    const Team team(op, context);
    const Index ranks = communicator.size();
    const Index row_bytes = element_bytes(moved) / some_rows / ranks * (ranks - 1);
    const TileShape tile = choose_kernel(team.kernels(), path, weights, rows_).shape;
    chunk_rows_ = plan_chunk_rows({rows_, w.shape().rows, w.shape().columns, weights.format},
                                  team.hardware(tile), ranks,
                                  double(row_bytes) * communicator.seconds_per_byte);
    slots_ = some_rows;  // another rank's plan may have more chunks
  }
  slots_ = std::min({slots_, pipeline.depth, deepest_ring});
}

PeerBuffers::PeerBuffers(Arena& arena, const Communicator& communicator, Index slots, Format format,
                         const Shape& shape)
    : rank_(communicator.rank()),
      peers_(communicator.size() - 1),
      first_(format, shape, nullptr),
      bytes_(round_up(element_bytes(first_), cache_line)) {
  first_.data = arena.take<std::byte>(slots * peers_ * bytes_);
}

MutableView PeerBuffers::at(Index slot, int peer, Index rows) const {
  MutableView view = first_.rows(0, rows);
  const Index index = slot * peers_ + peer - (peer > rank_ ? 1 : 0);
  view.data = static_cast<std::byte*>(view.data) + index * bytes_;
  return view;
}

Index element_bytes(const View& view) {
  return view.shape.rows * elements_per_row(view.format, view.shape.columns) *
         element_size(view.format);
}

bool is_contiguous(const View& view) {
  return view.strides.column == 1 &&
         view.strides.row == elements_per_row(view.format, view.shape.columns);
}

void copy_rows(const View& from, const MutableView& to) {
  const Index count = elements_per_row(from.format, from.shape.columns);
  for (Index row = 0; row < from.shape.rows && count > 0; ++row) {
    copy_items(element_address(to, row), to.strides.column, element_address(from, row),
               from.strides.column, count, element_size(from.format));
  }
}

ChunkMultiplier::ChunkMultiplier(const char* op, const PackedWeights& w,
                                 const MatmulOptions& options)
    : op_(op), w_(w), whole_(options), options_(options) {
  for (const Step& step : options.steps) {
    steps_.push_back({step.after, [this, &step](Tile tile) {
                        tile.first_row += first_row_;
                        step.apply(tile);
                      }});
  }
  options_.steps = steps_;
}

void ChunkMultiplier::rehearse(const Source& a, const MutableView& out, const Context& context) {
  multiply(a, out, {}, context);
}

void ChunkMultiplier::run(const Source& a, const MutableView& out, Index first_row,
                          const Context& context) {
  first_row_ = first_row;
  if (whole_.residual) options_.residual = whole_.residual->rows(first_row, out.shape.rows);
  multiply(a, out, {0, out.shape.rows}, context);
}

void ChunkMultiplier::multiply(const Source& a, const MutableView& out, Range rows,
                               const Context& context) {
  Team team(op_, context);
  const Operation operation(team, a, out.shape.rows, w_, out, options_);
  Job job = team.in_workspace([&](Arena& arena) { return Job(arena, team, operation, 1); });
  job.add({.rows = rows, .k = {0, w_.shape().columns}});
  job.run();
}

std::string describe_operands(const View& a, const PackedWeights& w, const View& out,
                              const distributed::Pipeline& pipeline) {
  return " on " + describe_operand(a.format, a.shape, a.group) + " and " +
         describe_operand(w.format(), w.shape(), w.group()) + " to " +
         describe_operand(out.format, out.shape, out.group) + " with chunks " +
         std::to_string(pipeline.chunks) + " and depth " + std::to_string(pipeline.depth);
}

}  // namespace tilefold::detail
