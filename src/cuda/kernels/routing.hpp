// The steps of an expert layer around its two products. A slot is one choice of one token.
#pragma once

#include <cmath>

#include "cuda/kernels/integers.hpp"
#include "cuda/kernels/line.hpp"
#include "tilefold/cuda.hpp"

namespace tilefold::detail::gpu {

/// Top-k and softmax. One warp takes one token.
struct Route {
  static constexpr int threads = warp_size;

  struct Shared {
    double totals[threads];
  };

  View logits;
  RouteOptions options;
  std::int32_t* ids;
  float* weights;

  Index blocks() const { return options.top_k > 0 ? logits.shape.rows : 0; }

  template <typename Block>
  TILEFOLD_HD void operator()(Block& block, Shared& shared) const {
    const Line line(logits, block.index);
    std::int32_t* chosen = ids + block.index * options.top_k;
    std::uint64_t last = ~std::uint64_t{0};
    TILEFOLD_ROLLED
    for (Index place = 0; place < options.top_k; ++place) {
      last = next_rank(block, line, last);
      block.each([&](int thread) {
        if (thread == 0) chosen[place] = std::int32_t(~last);
      });
    }
    const auto share = [&](Index id) {
      return exp(double{line.value(id)} - line.value(chosen[0]));
    };
    block.each([&](int thread) {
      const Index count = options.normalize ? options.top_k : logits.shape.columns;
      shared.totals[thread] = 0;
      for (Index i = thread; i < count; i += threads) {
        shared.totals[thread] += share(options.normalize ? chosen[i] : i);
      }
    });
    block.each([&](int thread) {
      double total = 0;
      for (const double part : shared.totals) total += part;
      for (Index i = thread; i < options.top_k; i += threads) {
        weights[block.index * options.top_k + i] = float(share(chosen[i]) / total);
      }
    });
  }

 private:
  /// Higher for a larger logit, highest for NaN, and among equals higher for a lower id.
  TILEFOLD_HD static std::uint64_t rank(float logit, Index id) {
    const std::uint32_t size = bits_of(logit) & ~sign_bit;
    const std::uint32_t order = size > infinity_bits ? sign_bit + nan_bits
                                : logit < 0          ? sign_bit - size
                                                     : sign_bit + size;
    return std::uint64_t{order} << 32 | ~std::uint32_t(id);
  }

  /// The highest rank below `last`, found a half at a time.
  template <typename Block>
  TILEFOLD_HD std::uint64_t next_rank(Block& block, const Line& line, std::uint64_t last) const {
    const auto best = [&](int thread) {
      std::uint64_t own = 0;
      for (Index id = thread; id < logits.shape.columns; id += threads) {
        const std::uint64_t candidate = rank(line.value(id), id);
        if (candidate < last) own = greater(own, candidate);
      }
      return own;
    };
    const std::uint64_t high =
        block.max([&](int thread) { return std::uint32_t(best(thread) >> 32); });
    return high << 32 | block.max([&](int thread) {
      const std::uint64_t own = best(thread);
      return own >> 32 == high ? std::uint32_t(own) : 0;
    });
  }
};

/// -1 and the number of experts both mean that a slot is empty.
TILEFOLD_HD bool is_bad_id(Index id, Index experts) { return id < -1 || id > experts; }

/// The row of a slot that has none: an empty one, and every one if any id is bad.
TILEFOLD_HD std::int32_t no_row(bool bad) { return bad ? -2 : -1; }

/// Gives each slot a row among those of its expert. Their order there is arbitrary, and cannot
/// show, since a row's result does not depend on the other rows.
struct SortSlots {
  static constexpr int threads = 512;

  struct Shared {
    Index totals[threads];
  };

  const std::int32_t* ids;
  Index slots;
  Index top_k;
  Index experts;
  cuda::Status* status;
  /// For each expert, the end of its rows. All are zero if an id is bad.
  Index* ends;
  Index* valid_rows;
  /// The row of each slot, or `no_row`, and the token of each row.
  std::int32_t* rows;
  std::int32_t* tokens;

  static Index blocks() { return 1; }

  template <typename Block>
  TILEFOLD_HD void operator()(Block& block, Shared& shared) const {
    block.each([&](int thread) {
      for (Index expert = thread; expert < experts; expert += threads) ends[expert] = 0;
    });
    const bool bad = block.max([&](int thread) { return count(thread); }) != 0;
    const Index share = divide_up(experts, threads);
    block.each([&](int thread) {
      const Range own = Range{0, experts}.chunk(thread, share);
      shared.totals[thread] = 0;
      for (Index i = own.begin; i < own.end && !bad; ++i) shared.totals[thread] += ends[i];
    });
    // Counts become beginnings, which the tickets below advance to the ends.
    block.each([&](int thread) {
      const Range own = Range{0, experts}.chunk(thread, share);
      if (own.empty()) return;
      Index begin = 0;
      for (int i = 0; i < thread; ++i) begin += shared.totals[i];
      for (Index i = own.begin; i < own.end; ++i) {
        const Index size = bad ? 0 : ends[i];
        ends[i] = begin;
        begin += size;
      }
    });
    block.each([&](int thread) {
      for (Index slot = thread; slot < slots; slot += threads) {
        rows[slot] = !bad && is_expert(ids[slot]) ? take_ticket(ends + ids[slot]) : no_row(bad);
        if (rows[slot] >= 0) tokens[rows[slot]] = std::int32_t(slot) / std::int32_t(top_k);
      }
    });
    block.each([&](int thread) {
      if (thread != 0) return;
      *valid_rows = experts > 0 ? ends[experts - 1] : 0;
      if (bad) *status = cuda::Status::bad_expert_id;
    });
  }

 private:
  TILEFOLD_HD bool is_expert(Index id) const { return 0 <= id && id < experts; }

  /// Returns 1 if it meets a bad id.
  TILEFOLD_HD std::uint32_t count(int thread) const {
    bool bad = false;
    for (Index slot = thread; slot < slots; slot += threads) {
      if (is_expert(ids[slot])) take_ticket(ends + ids[slot]);
      bad |= is_bad_id(ids[slot], experts);
    }
    return bad ? 1 : 0;
  }
};

/// The weighted sum of each token's results, in slot order.
struct CombineSlots {
  static constexpr int threads = 128;
  static constexpr Index width = 4 * threads;
  using Shared = NoSharedMemory;

  /// float32.
  Rows results;
  const std::int32_t* rows;
  const float* weights;
  Index top_k;
  MutableView out;

  TILEFOLD_HD Index pieces() const { return divide_up(out.shape.columns, width); }
  Index blocks() const { return out.shape.rows * pieces(); }

  template <typename Block>
  TILEFOLD_HD void operator()(Block& block, Shared&) const {
    block.each([&](int thread) {
      combine(block.index / pieces(), block.index % pieces() * width + 4 * thread);
    });
  }

  /// Four columns of one token.
  TILEFOLD_HD void combine(Index token, Index column) const {
    constexpr int batch = 4;  // whose loads are in flight together
    const Index count = out.shape.columns - column;
    if (count <= 0) return;
    const Index end = (token + 1) * top_k;
    Quad sum{};
    TILEFOLD_ROLLED
    for (Index first = token * top_k; first < end; first += batch) {
      std::int32_t its_rows[batch];
      float shares[batch];
      Quad terms[batch];
      TILEFOLD_UNROLLED
      for (int j = 0; j < batch; ++j) {
        its_rows[j] = first + j < end ? rows[first + j] : -1;
        shares[j] = weights[lesser(first + j, end - 1)];
      }
      TILEFOLD_UNROLLED
      for (int j = 0; j < batch; ++j) {
        terms[j] = its_rows[j] >= 0 ? results.get<Quad>(its_rows[j], column / 4) : Quad{};
      }
      TILEFOLD_UNROLLED
      for (int i = 0; i < 4 * batch; ++i) {
        if (its_rows[i / 4] >= 0) sum[i % 4] += shares[i / 4] * terms[i / 4][i % 4];
      }
    }
    const bool bad = top_k > 0 && rows[end - 1] == no_row(true);
    MutableLine(out, token).put(column, count, bad ? nan_quad() : sum);
  }
};

}  // namespace tilefold::detail::gpu
