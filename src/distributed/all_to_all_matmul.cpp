// The scales go first, all at once. Then the ring is filled, and each chunk that has arrived is
// multiplied and its slot given to the next. A is never assembled: the kernel reads each row from
// the ranks' slices, of which this rank's own lies in its input.
#include "distributed/ring.hpp"
#include "ops/check_matmul.hpp"

namespace tilefold {
namespace detail {
namespace {

class GatheringMatmul {
 public:
  static constexpr const char* op = "all_to_all_matmul";

  GatheringMatmul(Communicator& communicator, const View& x, const PackedWeights& w,
                  const MutableView& out, const MatmulOptions& options,
                  const distributed::Pipeline& pipeline, const Context& context)
      : communicator_(communicator),
        a_(check(communicator.size(), x, w, out, options)),
        x_(x),
        out_(out),
        ring_(op, communicator, pipeline, a_, a_, w, options, context),
        // Side by side, the ring's first chunk would arrive together with its last.
        exchange_(communicator, context, ring_.lanes() + 1, Delivery::in_turn),
        multiplier_(op, w, options),
        scale_rule_(options.scale_rule),
        slices_(communicator.size()) {
    x_.group = a_.group;
    communicator.in_buffers([this](Arena& arena) { lay_out(arena); });
    const Index rows = std::min(ring_.chunk_rows(), a_.shape.rows);
    multiplier_.rehearse(source(rows), out.rows(0, rows), exchange_.context());
  }

  Index chunk_rows() const { return ring_.chunk_rows(); }

  void run(Index chunk_rows) {
    ring_.settle(chunk_rows);
    exchange_.run(op, [this] { schedule(); });
  }

 private:
  void schedule() {
    Lane& scales = exchange_.lane(ring_.lanes());
    const Range all = {0, a_.shape.rows};
    scales.open("scales", all);
    swap(scales_of(x_), all, 0, scales_in_, scales, scales_out_, scales);
    for (Index chunk = 0; chunk < std::min(ring_.slots(), ring_.chunks()); ++chunk) start(chunk);
    exchange_.wait(scales);
    for (Index chunk = 0; chunk < ring_.chunks(); ++chunk) {
      exchange_.wait(exchange_.lane(ring_.incoming(chunk)));
      multiply(chunk);
      if (chunk + ring_.slots() < ring_.chunks()) start(chunk + ring_.slots());
    }
  }

  /// Returns A, without any memory.
  static View check(Index ranks, const View& x, const PackedWeights& w, const View& out,
                    const MatmulOptions& options) {
    check_input({op, "x"}, x);
    const Index width = x.shape.columns;
    if (x.shape.rank > 2 || x.shape.rows % ranks != 0) {
      fail(op, ": x must be [S, H] where the ", ranks, " ranks divide S, not ", x.shape);
    }
    if (w.shape().columns % ranks != 0 || w.shape().columns / ranks != width) {
      fail(op, ": x is ", x.shape, " and w is ", w.shape(), ", but K must be ", ranks, " times H");
    }
    Index group = 0;
    if (x.format == Format::int8) group = x.group > 0 && x.group < width ? x.group : width;
    const Index span = is_mx(x.format) ? mx_block : group;
    if (span > 0 && width % span != 0) {
      fail(op, ": x has a scale per ", span, " values, which must divide H = ", width);
    }
    if (x.format == Format::int8) group = std::max<Index>(group, 1);
    const View a(x.format, {x.shape.rows / ranks, ranks * width}, nullptr, nullptr, group);
    check_matmul_shapes(op, a, w, out, options, Grouping::none);
    check_matmul_memory(op, x, w, out, options);
    return a;
  }

  /// Contiguous rows are sent from where they lie, and need no buffers on their way out.
  void lay_out(Arena& arena) {
    const auto buffers = [&](const View& like, Index slots, Index rows) {
      return PeerBuffers(arena, communicator_, slots, like.format, {rows, like.shape.columns});
    };
    const View scales = scales_of(x_);
    scales_in_ = buffers(scales, 1, a_.shape.rows);
    scales_out_ = buffers(scales, is_contiguous(scales) ? 0 : 1, a_.shape.rows);
    elements_in_ = buffers(x_, ring_.slots(), ring_.chunk_rows());
    elements_out_ = buffers(x_, is_contiguous(x_) ? 0 : ring_.slots(), ring_.chunk_rows());
  }

  /// The rows of `x`, or of its scales, that become `rows` of a rank's A.
  View rows_for(int rank, const View& x, Range rows) const {
    return x.rows(rank * a_.shape.rows + rows.begin, rows.size());
  }

  void swap(const View& x, Range rows, Index slot, const PeerBuffers& in, Lane& incoming,
            const PeerBuffers& out, Lane& outgoing) const {
    for_each_peer(communicator_, [&](int peer) {
      const MutableView arriving = in.at(slot, peer, rows.size());
      incoming.receive(peer, arriving.data, element_bytes(arriving));
    });
    for_each_peer(communicator_, [&](int peer) {
      View leaving = rows_for(peer, x, rows);
      if (!is_contiguous(x)) {
        copy_rows(leaving, out.at(slot, peer, rows.size()));
        leaving = out.at(slot, peer, rows.size());
      }
      outgoing.send(peer, leaving.data, element_bytes(leaving));
    });
  }

  void start(Index chunk) {
    const Range rows = ring_.rows(chunk);
    Lane& incoming = exchange_.lane(ring_.incoming(chunk));
    Lane& outgoing = exchange_.lane(ring_.outgoing(chunk));
    exchange_.wait(outgoing);
    incoming.open("receive", rows);
    outgoing.open("send", rows);
    swap(x_, rows, ring_.slot(chunk), elements_in_, incoming, elements_out_, outgoing);
  }

  Source source(Index rows) const {
    return {.view = a_.rows(0, rows), .scale_rule = scale_rule_, .slices = slices_};
  }

  void multiply(Index chunk) {
    const Range rows = ring_.rows(chunk);
    slices_[communicator_.rank()] = rows_for(communicator_.rank(), x_, rows);
    for_each_peer(communicator_, [&](int peer) {
      slices_[peer] = {x_.format,
                       {rows.size(), x_.shape.columns},
                       elements_in_.at(ring_.slot(chunk), peer, rows.size()).data,
                       scales_in_.at(0, peer, rows.end).rows(rows.begin, rows.size()).data,
                       x_.group};
    });
    exchange_.work(rows.begin, [&](const Context& context) {
      multiplier_.run(source(rows.size()), out_.rows(rows.begin, rows.size()), rows.begin, context);
    });
  }

  Communicator& communicator_;
  View a_;
  View x_;
  MutableView out_;
  Ring ring_;
  Exchange exchange_;
  ChunkMultiplier multiplier_;
  ScaleRule scale_rule_;
  std::vector<View> slices_;
  PeerBuffers scales_in_;
  PeerBuffers scales_out_;
  PeerBuffers elements_in_;
  PeerBuffers elements_out_;
};

}  // namespace
}  // namespace detail

void distributed::all_to_all_matmul(const View& x, const PackedWeights& w, const MutableView& out,
                                    MPI_Comm comm, const MatmulOptions& options,
                                    const Pipeline& pipeline, const Context& context) {
  detail::run_collective<detail::GatheringMatmul>(x, w, out, comm, options, pipeline, context);
}

}  // namespace tilefold
