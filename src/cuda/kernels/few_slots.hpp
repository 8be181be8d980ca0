// An expert layer at a few tokens takes little longer than its launches do. These kernels put the
// sort beside the first quantizer, and the weighted sum behind the second product.
#pragma once

#include "cuda/kernels/convert.hpp"
#include "cuda/kernels/narrow_product.hpp"
#include "cuda/kernels/routing.hpp"

namespace tilefold::detail::gpu {

/// Block 0 does the work of SortSlots and ListTiles, with a thread for each slot, in shared memory.
/// Each other block quantizes a token.
struct SortAndConvert {
  static constexpr int threads = ConvertRows::threads;
  static constexpr Index max_slots = threads;

  struct Shared {
    ConvertRows::Shared convert;
    std::int32_t ids[max_slots];
    /// Of each slot: the tile that starts with it, which has no rows if none does.
    RowTile starts[max_slots];
  };

  ConvertRows convert;
  /// Its `ends` are not written.
  SortSlots sort;
  int height;
  RowTile* tiles;
  Index* tile_count;
  /// Those of MultiplyAndCombine, which are set to zero.
  Index* arrivals;
  Index arrival_count;

  Index blocks() const { return 1 + convert.blocks(); }

  template <typename Block>
  TILEFOLD_HD void operator()(Block& block, Shared& shared) const {
    if (block.index > 0) {
      Block of_token{block.index - 1};
      return convert(of_token, shared.convert);
    }
    const std::uint32_t bad = block.max([&](int thread) {
      for (Index i = thread; i < arrival_count; i += threads) arrivals[i] = 0;
      shared.ids[thread] = thread < slots() ? sort.ids[thread] : -1;
      return is_bad_id(shared.ids[thread], sort.experts) ? 1U : 0U;
    });
    block.each([&](int thread) {
      if (thread < slots()) place(thread, bad != 0, shared);
    });
    block.each([&](int thread) {
      if (thread < slots()) list(thread, shared);
      if (thread != 0 || bad == 0 || sort.status == nullptr) return;
      *sort.status = cuda::Status::bad_expert_id;
    });
  }

 private:
  TILEFOLD_HD int slots() const { return int(sort.slots); }

  TILEFOLD_HD void place(int slot, bool bad, Shared& shared) const {
    const std::int32_t id = shared.ids[slot];
    int of_lower_experts = 0;
    int before = 0;
    int from_here = 0;
    for (int other = 0; other < slots(); ++other) {
      const std::int32_t its = shared.ids[other];
      of_lower_experts += 0 <= its && its < id ? 1 : 0;
      before += its == id && other < slot ? 1 : 0;
      from_here += its == id && other >= slot ? 1 : 0;
    }
    const bool used = !bad && 0 <= id && id < sort.experts;
    const int row = used ? of_lower_experts + before : -1;
    sort.rows[slot] = row;
    if (used) sort.tokens[row] = slot / int(sort.top_k);
    shared.starts[slot] = {row, used && before % height == 0 ? lesser(height, from_here) : 0, id};
  }

  TILEFOLD_HD void list(int slot, const Shared& shared) const {
    const RowTile own = shared.starts[slot];
    int index = 0;
    int count = 0;
    int covered = 0;
    for (int other = 0; other < slots(); ++other) {
      const RowTile& its = shared.starts[other];
      index += its.rows > 0 && its.first_row < own.first_row ? 1 : 0;
      count += its.rows > 0 ? 1 : 0;
      covered += its.rows;
    }
    if (own.rows > 0) tiles[index] = own;
    if (slot != 0) return;
    *tile_count = count;
    *sort.valid_rows = covered;
  }
};

/// Of the blocks that share some columns, the last to finish adds them up for every token. No block
/// waits for another, and the sum is in slot order whichever comes last.
template <Format F>
struct MultiplyAndCombine {
  using Narrow = NarrowProduct<F>;
  static constexpr int threads = Narrow::threads;
  using Shared = typename Narrow::Shared;

  Narrow narrow;
  CombineSlots combine;
  /// For each tile of columns, the blocks that have finished.
  Index* arrivals;

  Index blocks() const { return narrow.blocks(); }

  template <typename Block>
  TILEFOLD_HD void operator()(Block& block, Shared& shared) const {
    narrow(block, shared);
    const Index column_tile = narrow.column_tile(block.index);
    // The barriers extend one thread's fences to its block.
    const Index arrived = block.max([&](int thread) {
      if (thread != 0) return 0U;
      fence();
      const Index earlier = take_ticket(arrivals + column_tile);
      fence();
      return std::uint32_t(earlier + 1);
    });
    if (arrived != narrow.product.tiles.max_count) return;
    block.each([&](int thread) {
      constexpr int across = NarrowSums::width / 4;
      for (Index token = thread / across; token < combine.out.shape.rows;
           token += threads / across) {
        combine.combine(token, column_tile * NarrowSums::width + thread % across * 4);
      }
    });
  }
};

}  // namespace tilefold::detail::gpu
