// An expert layer at a few tokens takes little longer than its launches do. These kernels make each
// of its multiplications two launches: all that comes before the product, and all from there on.
#pragma once

#include "cuda/kernels/direct_sums.hpp"
#include "cuda/kernels/expand.hpp"
#include "cuda/kernels/narrow_product.hpp"
#include "cuda/kernels/routing.hpp"

namespace tilefold::detail::gpu {

/// Makes the operands of a product. A step that is not needed has no blocks.
struct PrepareOperands {
  static constexpr int threads = ConvertRows::threads;
  using Shared = ConvertRows::Shared;

  ConvertRows convert;
  /// One of these may follow it, on the same row in the same block.
  FoldRows fold = {};
  DecodeRows decode = {};
  DecodeRows expand_weights = {};

  Index blocks() const { return convert.blocks() + expand_weights.blocks(); }

  template <typename Block>
  TILEFOLD_HD void operator()(Block& block, Shared& shared) const {
    NoSharedMemory none;
    if (const Index rows = convert.out.shape.rows; block.index >= rows) {
      Block of_weights{block.index - rows};
      return expand_weights(of_weights, none);
    }
    convert(block, shared);
    if (fold.in.shape.rows > 0) fold(block, none);
    if (decode.in.shape.rows > 0) decode(block, none);
  }
};

/// Block 0 does the work of SortSlots and ListTiles, with a thread for each slot, in shared memory.
/// The others prepare the first product. There is always a tile, though it may have no rows.
struct SortAndConvert {
  static constexpr int threads = ConvertRows::threads;
  static constexpr Index max_slots = threads;

  struct Shared {
    PrepareOperands::Shared prepare;
    std::int32_t ids[max_slots];
    /// Of each slot: the tile that starts with it, which has no rows if none does.
    RowTile starts[max_slots];
  };

  PrepareOperands prepare;
  /// Its `ends` are not written.
  SortSlots sort;
  /// With tiles of one row there is nothing to sort, and each slot keeps its place.
  int height;
  RowTile* tiles;
  Index* tile_count;
  /// Those of the second product's Sequel, which are set to zero.
  Index* arrivals;
  Index arrival_count;

  Index blocks() const { return 1 + prepare.blocks(); }

  template <typename Block>
  TILEFOLD_HD void operator()(Block& block, Shared& shared) const {
    if (block.index > 0) {
      Block other{block.index - 1};
      return prepare(other, shared.prepare);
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
      if (thread == 0 && bad != 0) *sort.status = cuda::Status::bad_expert_id;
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
    const int row = !used ? no_row(bad) : height == 1 ? slot : of_lower_experts + before;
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
      covered = greater(covered, its.first_row + its.rows);
    }
    if (own.rows > 0) tiles[index] = own;
    if (slot != 0) return;
    if (count == 0) tiles[0] = {};
    *tile_count = greater(count, 1);
    *sort.valid_rows = covered;
  }
};

/// What a product's kernel goes on to do with a tile that it has stored.
struct Sequel {
  /// It has no tiles if it is not needed.
  DirectSums direct = {};
  CombineSlots combine = {};
  /// For each NarrowSums::width columns, the tiles that are done. Null if nothing is combined.
  Index* arrivals = nullptr;

  template <typename Team>
  TILEFOLD_HD void sum_directly(Team& team, RowTile tile, Range columns) const {
    if (direct.tiles.max_count == 0) return;
    team.each([&](int thread) { direct.sum(thread, tile, columns); });
  }

  /// Of the tiles that share some columns, the last to finish adds them up for every token. None
  /// waits for another, and the sum is in slot order whichever comes last.
  template <typename Team, typename Sums>
  TILEFOLD_HD void combine_if_last(Team& team, const Tiles& tiles, Index column,
                                   Sums& spent) const {
    if (arrivals == nullptr) return;
    std::uint32_t& arrived = spent.at(0, 0);
    // The barriers extend one thread's fences to its team.
    team.each([&](int thread) {
      if (thread != 0) return;
      fence();
      arrived = std::uint32_t(take_ticket(arrivals + column / NarrowSums::width) + 1);
      fence();
    });
    team.each([&](int thread) {
      if (arrived != tiles.count()) return;
      constexpr int across = Sums::width / 4;
      for (Index token = thread / across; token < combine.out.shape.rows;
           token += Product::tile_threads / across) {
        combine.combine(token, column + thread % across * 4);
      }
    });
  }
};

/// A NarrowProduct with its Sequel. DirectSums takes more registers, and so has a kernel apart.
template <Format F, bool SumsDirectly>
struct NarrowWithSequel {
  using Narrow = NarrowProduct<F>;
  static constexpr int threads = Narrow::threads;
  using Shared = typename Narrow::Shared;

  Narrow narrow;
  Sequel sequel;

  Index blocks() const { return narrow.blocks(); }

  template <typename Block>
  TILEFOLD_HD void operator()(Block& block, Shared& shared) const {
    const Tiles& tiles = narrow.product.tiles;
    const Index index = block.index % tiles.max_count;
    if (index >= tiles.count()) return;
    const Range columns =
        Range{0, narrow.product.w.n}.chunk(narrow.column_tile(block.index), NarrowSums::width);
    if (!SumsDirectly || sequel.direct.repairs != 0) narrow(block, shared);
    if constexpr (SumsDirectly) sequel.sum_directly(block, tiles[index], columns);
    sequel.combine_if_last(block, tiles, columns.begin, shared.sums[0]);
  }
};

}  // namespace tilefold::detail::gpu
