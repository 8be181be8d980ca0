// Which rows meet which matrix. A group list never leaves the device: one block checks it and cuts
// it into tiles, and the other kernels are launched for the most tiles that there could be.
#pragma once

#include "cuda/kernels/instructions.hpp"
#include "tilefold/cuda.hpp"

namespace tilefold::detail::gpu {

struct RowTile {
  std::int32_t first_row;
  std::int32_t rows;
  std::int32_t matrix;
};

struct Tiles {
  Index rows = 0;
  Index height = 1;
  Index max_count = 0;
  /// Without a list, every row meets matrix 0.
  const RowTile* list = nullptr;
  const Index* listed = nullptr;

  /// For `groups` groups, before their list is made. Each that has rows starts a tile with one of
  /// them, and fills tiles with the rest.
  static Tiles of_groups(Index rows, Index height, Index groups) {
    const Index starts = std::min(groups, rows);
    return {rows, height, starts == 0 ? 0 : starts + (rows - starts) / height};
  }

  TILEFOLD_HD Index count() const { return list != nullptr ? *listed : max_count; }

  TILEFOLD_HD RowTile operator[](Index index) const {
    if (list != nullptr) return list[index];
    const Range range = Range{0, rows}.chunk(index, height);
    return {std::int32_t(range.begin), std::int32_t(range.size()), 0};
  }
};

struct GroupList {
  Groups::Kind kind = Groups::Kind::counts;
  const std::int64_t* items = nullptr;
  Index count = 0;
  Index matrices = 0;
  /// The rows, or columns, that the groups share out.
  Index extent = 0;

  TILEFOLD_HD Index matrix(Index i) const { return kind == Groups::Kind::pairs ? items[2 * i] : i; }

  /// More than `extent` if the entry is bad.
  TILEFOLD_HD Index size(Index i) const {
    const Index end = kind == Groups::Kind::pairs ? items[2 * i + 1] : items[i];
    const Index begin = kind == Groups::Kind::ends && i > 0 ? items[i - 1] : 0;
    const bool good =
        0 <= begin && begin <= end && end <= extent && 0 <= matrix(i) && matrix(i) < matrices;
    return good ? end - begin : extent + 1;
  }
};

struct ListTiles {
  static constexpr int threads = 128;

  /// Of each thread's share of the groups.
  struct Shared {
    Index sizes[threads];
    Index tiles[threads];
  };

  GroupList groups;
  cuda::Status* status = nullptr;
  /// Gets the rows of the output that the groups cover, or -1 if the list is bad.
  Index* valid_rows = nullptr;

  // Along M: the tiles of the groups that use one of `matrices`, and which of those are used.
  Range matrices = {};
  Index height = 1;
  RowTile* tiles = nullptr;
  Index* tile_count = nullptr;
  std::uint8_t* used = nullptr;

  // Along K: the columns of each group, and the rows of the whole output.
  Range* slices = nullptr;
  Index output_rows = 0;

  static Index blocks() { return 1; }

  template <typename Block>
  TILEFOLD_HD void operator()(Block& block, Shared& shared) const {
    block.each([&](int thread) { measure(thread, shared); });
    block.each([&](int thread) { list(thread, shared); });
  }

 private:
  TILEFOLD_HD Range share(int thread) const {
    return Range{0, groups.count}.share(thread, threads);
  }

  TILEFOLD_HD bool is_wanted(Index group) const {
    return matrices.begin <= groups.matrix(group) && groups.matrix(group) < matrices.end;
  }

  TILEFOLD_HD void measure(int thread, Shared& shared) const {
    for (Index i = thread; i < matrices.size(); i += threads) used[i] = 0;
    shared.sizes[thread] = shared.tiles[thread] = 0;
    const Range own = share(thread);
    for (Index group = own.begin; group < own.end; ++group) {
      shared.sizes[thread] += groups.size(group);
      if (is_wanted(group)) shared.tiles[thread] += divide_up(groups.size(group), height);
    }
  }

  TILEFOLD_HD void list(int thread, const Shared& shared) const {
    Index total = 0;
    Index begin = 0;
    Index tile = 0;
    for (int i = 0; i < threads; ++i) {
      total += shared.sizes[i];
      begin += i < thread ? shared.sizes[i] : 0;
      tile += i < thread ? shared.tiles[i] : 0;
    }
    const bool good = total <= groups.extent;
    const Range own = share(thread);
    for (Index group = own.begin; group < own.end; ++group) {
      const Range range = good ? Range{begin, begin + groups.size(group)} : Range{};
      begin = range.end;
      if (slices != nullptr) slices[group] = range;
      if (range.empty() || !is_wanted(group)) continue;
      used[groups.matrix(group) - matrices.begin] = 1;
      for (Index row = range.begin; row < range.end; row += height) {
        tiles[tile++] = {std::int32_t(row), std::int32_t(lesser(height, range.end - row)),
                         std::int32_t(groups.matrix(group))};
      }
    }
    if (thread != threads - 1) return;
    *valid_rows = !good ? -1 : slices != nullptr ? output_rows : total;
    if (tile_count != nullptr) *tile_count = good ? tile : 0;
    if (!good) *status = cuda::Status::bad_groups;
  }
};

}  // namespace tilefold::detail::gpu
