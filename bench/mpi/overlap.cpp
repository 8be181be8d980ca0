#include "bench/mpi/overlap.hpp"

#include <algorithm>
#include <cstring>

#include "bench/suites/operands.hpp"
#include "support/fail.hpp"
#include "tilefold/distributed.hpp"

namespace tilefold::bench {
namespace {

using std::int64_t;

/// MPI_Alltoall between `[ranks][rows][width]` and `[rows][ranks][width]`, in bytes.
class Transpose {
 public:
  Transpose(int64_t ranks, int64_t rows, int64_t width)
      : ranks_(ranks), rows_(rows), width_(width) {
    if (rows * width > INT32_MAX) detail::fail("MPI_Alltoall cannot move blocks past 2 GiB");
    blocks_.resize(ranks * rows * width);
  }

  int64_t sent_bytes() const { return (ranks_ - 1) * rows_ * width_; }

  void to_rows(const void* blocks, void* rows) {
    exchange(blocks, blocks_.data());
    for_each_piece([&](int64_t in_rows, std::byte* piece) {
      std::memcpy(static_cast<std::byte*>(rows) + in_rows, piece, width_);
    });
  }

  void to_blocks(const void* rows, void* blocks) {
    for_each_piece([&](int64_t in_rows, std::byte* piece) {
      std::memcpy(piece, static_cast<const std::byte*>(rows) + in_rows, width_);
    });
    exchange(blocks_.data(), blocks);
  }

 private:
  void exchange(const void* from, void* to) const {
    const int bytes = int(rows_ * width_);
    MPI_Alltoall(from, bytes, MPI_BYTE, to, bytes, MPI_BYTE, MPI_COMM_WORLD);
  }

  template <typename Copy>
  void for_each_piece(const Copy& copy) {
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t rank = 0; rank < ranks_; ++rank) {
        copy((row * ranks_ + rank) * width_, &blocks_[(rank * rows_ + row) * width_]);
      }
    }
  }

  int64_t ranks_;
  int64_t rows_;
  int64_t width_;
  std::vector<std::byte> blocks_;
};

/// The operands of one case, and the two ways to its result.
class Contest {
 public:
  Contest(const Job& job, const OverlapCase& its_case)
      : gathers_(its_case.collective == Collective::all_to_all_matmul) {
    const auto [m, n, k] = its_case.shape;
    const int64_t ranks = job.ranks();
    const Format format = its_case.format;
    const Data data{.seed = std::uint64_t(2 + job.rank())};
    w_ = pack(generate(format, {n, k}, {.scale = weight_scale}));
    product_ = Tensor(Format::bfloat16, {m, n});
    if (gathers_) {
      const int64_t width = k / ranks;
      x_ = generate(format, {ranks * m, width}, data);
      a_ = Tensor(format, {m, k}, format == Format::int8 ? width : 0);
      elements_.emplace(ranks, m, elements_per_row(format, width) * element_size(format));
      if (is_quantized(format)) {
        scales_.emplace(ranks, m, scales_per_row(format, width) * scale_size(format));
      }
      out_ = Tensor(Format::bfloat16, {m, n});
    } else {
      a_ = generate(format, {m, k}, data);
      elements_.emplace(ranks, m, n / ranks * element_size(Format::bfloat16));
      y_ = Tensor(Format::bfloat16, {ranks * m, n / ranks});
      out_ = y_;
    }
  }

  int64_t sent_bytes() const {
    return elements_->sent_bytes() + (scales_ ? scales_->sent_bytes() : 0);
  }

  void exchange() {
    if (!gathers_) return elements_->to_blocks(product_.view().data, y_.view().data);
    if (scales_) scales_->to_rows(x_.view().scales, a_.view().scales);
    elements_->to_rows(x_.view().data, a_.view().data);
  }

  void multiply() { matmul(a_, *w_, product_); }

  void serial() {
    if (gathers_) exchange();
    multiply();
    if (!gathers_) exchange();
  }

  void pipelined(int64_t chunks, const Context& context = {}) {
    const auto operation =
        gathers_ ? distributed::all_to_all_matmul : distributed::matmul_all_to_all;
    operation(gathers_ ? x_ : a_, *w_, out_, MPI_COMM_WORLD, {}, {chunks}, context);
  }

  void check(int64_t chunks) {
    std::memset(out_.view().data, 0xFF, out_.size_bytes());
    pipelined(chunks);
    const Tensor& expected = gathers_ ? product_ : y_;
    distributed::together(MPI_COMM_WORLD, [&] {
      const Fault fault = bits_differ(expected, out_);
      if (fault) throw std::runtime_error("wrong result: " + *fault);
    });
  }

 private:
  bool gathers_;
  std::optional<PackedWeights> w_;
  Tensor x_;
  Tensor a_;
  Tensor product_;
  Tensor y_;
  Tensor out_;
  std::optional<Transpose> elements_;
  std::optional<Transpose> scales_;
};

}  // namespace

Overlap measure_overlap(const Job& job, const OverlapCase& its_case) {
  std::optional<Contest> contest;
  distributed::together(MPI_COMM_WORLD, [&] { contest.emplace(job, its_case); });
  Overlap result;
  result.bytes = contest->sent_bytes();
  // The operator goes first, since it is the one that refuses sizes that the ranks do not divide.
  const auto count_chunks = [&result](const TraceEvent& event) {
    if (std::string_view(event.phase) == "receive") ++result.planned_chunks;
  };
  contest->pipelined(0, {.trace = count_chunks});

  contest->serial();
  std::vector<std::function<void()>> calls = {
      [&] { contest->exchange(); }, [&] { contest->multiply(); }, [&] { contest->serial(); }};
  for (const int64_t chunks : its_case.chunks) {
    contest->check(chunks);
    calls.emplace_back([&contest, chunks] { contest->pipelined(chunks); });
  }
  const std::vector<Timing> timings = job.race(calls, its_case.seconds);
  result.exchange = timings[0];
  result.matmul = timings[1];
  result.serial = timings[2];
  result.pipelined.assign(timings.begin() + 3, timings.end());
  if (its_case.trace) {
    const bool gathers = its_case.collective == Collective::all_to_all_matmul;
    const std::string name = gathers ? "all_to_all_matmul, " : "matmul_all_to_all, ";
    result.traces = job.trace(name + label(its_case.shape), [&](const Context& context) {
      contest->pipelined(its_case.chunks.front(), context);
    });
  }
  return result;
}

}  // namespace tilefold::bench
