// Each chunk of C is computed, cut by columns and sent, and the next is computed while it travels.
// Rows arrive straight in a contiguous output, and otherwise by way of the ring.
#include "distributed/ring.hpp"
#include "ops/check_matmul.hpp"

namespace tilefold {
namespace detail {
namespace {

class ScatteringMatmul {
 public:
  static constexpr const char* op = "matmul_all_to_all";

  ScatteringMatmul(Communicator& communicator, const View& a, const PackedWeights& w,
                   const MutableView& out, const MatmulOptions& options,
                   const distributed::Pipeline& pipeline, const Context& context)
      : communicator_(communicator),
        c_(check(communicator.size(), a, w, out, options)),
        a_(a),
        out_(out),
        ring_(op, communicator, pipeline, a, c_, w, options, context),
        exchange_(communicator, context, ring_.lanes()),
        multiplier_(op, w, options),
        scale_rule_(options.scale_rule) {
    communicator.in_buffers([this](Arena& arena) { lay_out(arena); });
    const Index rows = std::min(ring_.chunk_rows(), a.shape.rows);
    multiplier_.rehearse({a.rows(0, rows), scale_rule_}, c_.rows(0, rows), exchange_.context());
  }

  Index chunk_rows() const { return ring_.chunk_rows(); }

  void run(Index chunk_rows) {
    ring_.settle(chunk_rows);
    exchange_.run(op, [this] { schedule(); });
  }

 private:
  void schedule() {
    for (Index chunk = 0; chunk < ring_.chunks() + ring_.slots(); ++chunk) {
      if (chunk >= ring_.slots()) collect(chunk - ring_.slots());
      if (chunk >= ring_.chunks()) continue;
      expect(chunk);
      multiply_and_send(chunk);
    }
  }

  /// Returns C, without any memory.
  static MutableView check(Index ranks, const View& a, const PackedWeights& w, const View& out,
                           const MatmulOptions& options) {
    check_layout({op, "a"}, a);
    check_layout({op, "out"}, out);
    check_floats({op, "out"}, out);
    const Index n = w.shape().rows / (is_gated(options.activation.kind) ? 2 : 1);
    const MutableView c(out.format, {a.shape.rows, n}, nullptr);
    check_matmul_shapes(op, a, w, c, options, Grouping::none);
    if (n % ranks != 0) fail(op, ": the ", ranks, " ranks must divide the columns of ", c.shape);
    if (a.shape.rows > max_extent / ranks) fail(op, ": a has too many rows: ", a.shape);
    check_same_shape({op, "out"}, out.shape, {ranks * a.shape.rows, n / ranks});
    check_matmul_memory(op, a, w, out, options);
    check_apart({op, "out"}, out, a, w, options, false);
    return c;
  }

  void lay_out(Arena& arena) {
    const Shape piece = {ring_.chunk_rows(), out_.shape.columns};
    c_.data = arena.take<std::byte>(element_bytes(c_.rows(0, piece.rows)));
    leaving_ = {arena, communicator_, ring_.slots(), out_.format, piece};
    arriving_ = {arena, communicator_, is_contiguous(out_) ? 0 : ring_.slots(), out_.format, piece};
  }

  MutableView rows_from(int rank, Range rows) const {
    return out_.rows(rank * a_.shape.rows + rows.begin, rows.size());
  }

  void expect(Index chunk) {
    const Range rows = ring_.rows(chunk);
    Lane& incoming = exchange_.lane(ring_.incoming(chunk));
    incoming.open("receive", rows);
    for_each_peer(communicator_, [&](int peer) {
      const MutableView place = is_contiguous(out_)
                                    ? rows_from(peer, rows)
                                    : arriving_.at(ring_.slot(chunk), peer, rows.size());
      incoming.receive(peer, place.data, element_bytes(place));
    });
  }

  void multiply_and_send(Index chunk) {
    const Range rows = ring_.rows(chunk);
    const MutableView c = c_.rows(0, rows.size());
    exchange_.work(rows.begin, [&](const Context& context) {
      multiplier_.run({a_.rows(rows.begin, rows.size()), scale_rule_}, c, rows.begin, context);
    });
    const Index width = out_.shape.columns;
    Lane& outgoing = exchange_.lane(ring_.outgoing(chunk));
    exchange_.wait(outgoing);
    outgoing.open("send", rows);
    for_each_peer(communicator_, [&](int peer) {
      const MutableView piece = leaving_.at(ring_.slot(chunk), peer, rows.size());
      copy_rows(c.columns(peer * width, width), piece);
      outgoing.send(peer, piece.data, element_bytes(piece));
    });
    const int own = communicator_.rank();
    copy_rows(c.columns(own * width, width), rows_from(own, rows));
  }

  void collect(Index chunk) {
    const Range rows = ring_.rows(chunk);
    exchange_.wait(exchange_.lane(ring_.incoming(chunk)));
    if (is_contiguous(out_)) return;
    for_each_peer(communicator_, [&](int peer) {
      copy_rows(arriving_.at(ring_.slot(chunk), peer, rows.size()), rows_from(peer, rows));
    });
  }

  Communicator& communicator_;
  /// Its memory holds one chunk.
  MutableView c_;
  View a_;
  MutableView out_;
  Ring ring_;
  Exchange exchange_;
  ChunkMultiplier multiplier_;
  ScaleRule scale_rule_;
  PeerBuffers leaving_;
  PeerBuffers arriving_;
};

}  // namespace
}  // namespace detail

void distributed::matmul_all_to_all(const View& a, const PackedWeights& w, const MutableView& out,
                                    MPI_Comm comm, const MatmulOptions& options,
                                    const Pipeline& pipeline, const Context& context) {
  detail::run_collective<detail::ScatteringMatmul>(a, w, out, comm, options, pipeline, context);
}

}  // namespace tilefold
