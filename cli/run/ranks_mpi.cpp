// `tilefold run` under mpirun. Rank 0 broadcasts orders. For each call it deals the tokens out
// evenly, as if each rank had its own, and collects the results.
#include <vector>

#include "bench/mpi/job.hpp"
#include "cli/run/ranks.hpp"
#include "support/fail.hpp"
#include "tilefold/distributed.hpp"

namespace tilefold::cli {
namespace {

struct Order {
  enum Kind : std::uint8_t { stop, load, run };

  std::int64_t kind = stop;
  std::int64_t tokens = 0;
  std::int64_t top_k = 0;
};

Order announce(Order order) {
  MPI_Bcast(&order, sizeof order, MPI_BYTE, 0, MPI_COMM_WORLD);
  return order;
}

/// The MPI type of a row, so that counts are in tokens and fit an int.
class RowType {
 public:
  RowType(std::int64_t length, MPI_Datatype element) {
    MPI_Type_contiguous(int(length), element, &type_);
    MPI_Type_commit(&type_);
  }
  RowType(const RowType&) = delete;
  RowType& operator=(const RowType&) = delete;
  ~RowType() { MPI_Type_free(&type_); }

  operator MPI_Datatype() const { return type_; }

 private:
  MPI_Datatype type_ = MPI_DATATYPE_NULL;
};

class JobRanks : public Ranks {
 public:
  JobRanks() {
    index_ = job_.rank();
    count_ = job_.ranks();
  }

  ~JobRanks() override {
    if (index_ == 0) announce({Order::stop});
  }

  void serve(const Loader& loader) override {
    for (Order order = announce({}); order.kind != Order::stop; order = announce({})) {
      try {
        if (order.kind == Order::load) {
          load_share(loader);
        } else {
          run_share(order, nullptr, {}, nullptr);
        }
      } catch (const std::exception&) {
        // Rank 0 has the same failure. If this rank exited first, mpirun would end it unheard.
        continue;
      }
    }
  }

  void load(const Loader& loader) override {
    announce({Order::load});
    load_share(loader);
  }

  void run(const View& x, const Routing& routing, const MutableView& y) override {
    if (x.shape.rows > INT32_MAX) detail::fail("too many tokens: ", x.shape.rows);
    run_share(announce({Order::run, x.shape.rows, routing.top_k}), x.data, routing, y.data);
  }

 private:
  void load_share(const Loader& loader) {
    distributed::together(MPI_COMM_WORLD, [&] { Ranks::load(loader); });
    const std::uint64_t own = std::hash<std::string>()(identity_);
    std::uint64_t first = own;
    MPI_Bcast(&first, 1, MPI_UINT64_T, 0, MPI_COMM_WORLD);
    distributed::together(MPI_COMM_WORLD, [&] {
      if (own != first) detail::fail("the ranks have different layers: rank 0 has no ", identity_);
    });
    layer_.emplace(*local_, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &packed_bytes_, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
  }

  /// The last three arguments are rank 0's alone.
  void run_share(const Order& order, const void* x, const Routing& routing, void* y) {
    const std::int64_t hidden = local_->hidden_size();
    const std::int64_t tokens = share(order.tokens).size();
    std::vector<int> counts;
    std::vector<int> firsts;
    distributed::together(MPI_COMM_WORLD, [&] {
      values_.resize(tokens * hidden);
      ids_.resize(tokens * order.top_k);
      weights_.resize(tokens * order.top_k);
      for (int rank = 0; rank < count_; ++rank) {
        const detail::Range dealt = detail::Range{0, order.tokens}.share(rank, count_);
        counts.push_back(int(dealt.size()));
        firsts.push_back(int(dealt.begin));
      }
    });
    const auto deal = [&](const void* all, void* own, MPI_Datatype row) {
      MPI_Scatterv(all, counts.data(), firsts.data(), row, own, int(tokens), row, 0,
                   MPI_COMM_WORLD);
    };
    const RowType token(hidden, MPI_FLOAT);
    deal(x, values_.data(), token);
    deal(routing.ids.data(), ids_.data(), RowType(order.top_k, MPI_INT32_T));
    deal(routing.weights.data(), weights_.data(), RowType(order.top_k, MPI_FLOAT));

    const MutableView own(values_.data(), {tokens, hidden});
    (*layer_)(own, {ids_, weights_, order.top_k}, own);
    MPI_Gatherv(own.data, int(tokens), token, y, counts.data(), firsts.data(), token, 0,
                MPI_COMM_WORLD);
  }

  bench::Job job_;
  std::optional<distributed::Experts> layer_;
  std::vector<float> values_;
  std::vector<std::int32_t> ids_;
  std::vector<float> weights_;
};

}  // namespace

std::unique_ptr<Ranks> join_mpi_job() { return std::make_unique<JobRanks>(); }

}  // namespace tilefold::cli
