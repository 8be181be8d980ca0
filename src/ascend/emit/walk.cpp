#include "ascend/emit/walk.hpp"

#include <utility>

#include "ascend/kernels/tiles.hpp"

namespace tilefold::ascend::detail {
namespace {

constexpr Index entry_words = 4;

}  // namespace

// Entries are (first child, end of children, begin, size): one for each core, whose children are
// its blocks of rows, whose children are their tiles.
std::vector<std::int32_t> schedule_table(const KernelSource& kernel) {
  using Entry = std::array<Index, entry_words>;
  std::vector<Entry> cores;
  std::vector<Entry> blocks;
  std::vector<Entry> tiles;
  for (const auto& dealt : deal_tiles(int(kernel.cores), kernel.shape, kernel.tiling)) {
    cores.push_back({std::ssize(blocks)});
    Range current;
    for (const OutputTile& tile : dealt) {
      if (std::exchange(current, tile.rows) != tile.rows) {
        blocks.push_back({std::ssize(tiles), 0, tile.rows.begin, tile.rows.size()});
      }
      tiles.push_back({0, 0, tile.columns.begin, tile.columns.size()});
      blocks.back()[1] = std::ssize(tiles);
    }
    cores.back()[1] = std::ssize(blocks);
  }
  std::vector<std::int32_t> table;
  const auto append = [&](const std::vector<Entry>& entries, Index children) {
    for (const auto& [first, end, begin, size] : entries) {
      for (const Index word : {children + first, children + end, begin, size}) {
        table.push_back(static_cast<std::int32_t>(word));
      }
    }
  };
  append(cores, kernel.cores);
  append(blocks, kernel.cores + std::ssize(blocks));
  append(tiles, 0);
  return table;
}

TileWalk::TileWalk(KernelSource& kernel) : kernel_(kernel), writer_(kernel.writer) {
  writer_.define("core", "arith.index_cast %program_x : i32 to index");
  if (kernel.kind == KernelKind::matmul) {
    const Index entries = std::ssize(schedule_table(kernel)) / entry_words;
    table_ = kernel.declare({"schedule", "int32", {entries, entry_words}}, "i32");
    writer_.comment("An entry of the schedule is (first child, end of children, begin, size).");
    writer_.comment("A core's children are its blocks of rows, and theirs are their tiles.");
    writer_.read("first_block", table_, "core * 4");
    writer_.read("end_block", table_, "core * 4 + 1");
    return;
  }
  table_ = kernel.declare({"group_ends", "int64", {kernel.groups}}, "i64");
  writer_.comment("Count the blocks of rows, and take an equal run of ",
                  kernel.whole_rows ? "them." : "their tiles.");
  writer_.let("row", "0");
  writer_.let("block_count", "0");
  const std::string blocks = groups([](const std::string& /*before*/) {})[1].name;
  const Index across = kernel.tiles_across();
  const Index unit = kernel.whole_rows ? across : 1;
  const auto cut = [&](const char* core) {
    return concatenate("((", core, " * ", blocks, " * ", across / unit, ") floordiv ", kernel.cores,
                       ") * ", unit);
  };
  writer_.let("run_begin", cut("core"));
  writer_.let("run_end", cut("(core + 1)"));
}

Writer::Values TileWalk::groups(const std::function<void(const std::string&)>& body) {
  const auto visit = [&](const Writer::Values& before) -> Writer::Values {
    writer_.let("group_begin", before[0].name);
    writer_.read("listed_end", table_, "group");
    writer_.least("end_within", concatenate("listed_end, ", kernel_.shape.m));
    writer_.greatest("group_end", "end_within, group_begin");
    writer_.let("blocks", concatenate("(group_end - group_begin) ceildiv ", kernel_.tiling.rows));
    body(before[1].name);
    return {{"group_end"}, {writer_.let("blocks_through", before[1].name + " + blocks")}};
  };
  return writer_.loop("group", "0", concatenate(kernel_.groups), 1, {{"row"}, {"block_count"}},
                      visit);
}

void TileWalk::row_blocks(const std::function<void()>& body) {
  if (kernel_.kind == KernelKind::matmul) {
    return writer_.loop("block", "first_block", "end_block", 1, [&] {
      writer_.read("first_tile", table_, "block * 4");
      writer_.read("end_tile", table_, "block * 4 + 1");
      writer_.read("first_row", table_, "block * 4 + 2");
      writer_.read("rows", table_, "block * 4 + 3");
      body();
    });
  }
  const Index across = kernel_.tiles_across();
  const auto edge = [&](const char* name, const char* block) {
    if (!kernel_.tiling.tail_balance) {
      return writer_.let(name, concatenate(block, " * ", kernel_.tiling.rows));
    }
    const std::string share =
        writer_.let(concatenate(name, "_share"),
                    concatenate(block, " * ((group_end - group_begin) ceildiv 16)"));
    const std::string fractals = writer_.define(
        concatenate(name, "_fractals"), concatenate("arith.divsi %", share, ", %blocks : index"));
    return writer_.let(name, fractals + " * 16");
  };
  groups([&](const std::string& before) {
    writer_.greatest("first_block",
                     concatenate("run_begin floordiv ", across, " - ", before, ", 0"));
    writer_.least("end_block", concatenate("run_end ceildiv ", across, " - ", before, ", blocks"));
    writer_.loop("block", "first_block", "end_block", 1, [&] {
      edge("top", "block");
      edge("bottom", "(block + 1)");
      writer_.let("first_row", "group_begin + top");
      writer_.least("rows", "bottom - top, group_end - first_row");
      writer_.let("tiles_before", concatenate("(", before, " + block) * ", across));
      writer_.greatest("first_tile", "run_begin, tiles_before");
      writer_.least("end_tile", concatenate("run_end, tiles_before + ", across));
      body();
    });
  });
}

void TileWalk::tiles(const std::function<void()>& body) {
  writer_.loop("tile", "first_tile", "end_tile", 1, [&] {
    if (kernel_.kind == KernelKind::matmul) {
      writer_.read("first_column", table_, "tile * 4 + 2");
      writer_.read("columns", table_, "tile * 4 + 3");
      return body();
    }
    const Index width = kernel_.tile_columns();
    writer_.let("step", "tile - tiles_before");
    writer_.let("across", kernel_.tiling.sliding_window
                              ? concatenate("step + (block mod 2) * (", kernel_.tiles_across() - 1,
                                            " - step * 2)")
                              : "step");
    writer_.let("first_column", concatenate("across * ", width));
    writer_.least("columns", concatenate(kernel_.out_columns(), " - first_column, ", width));
    body();
  });
}

std::vector<Slice> every_slice(const KernelSource& kernel) {
  std::vector<Slice> slices;
  for (const Range piece : pieces_of({0, kernel.shape.k}, kernel.tiling.l1_depth)) {
    slices.push_back({concatenate(piece.begin), piece.size()});
  }
  return slices;
}

Writer::Values along_k(
    KernelSource& kernel, Writer::Values sums,
    const std::function<Writer::Values(const Slice&, const Writer::Values&)>& body) {
  const Index depth = kernel.tiling.l1_depth;
  const std::vector<Slice> slices = every_slice(kernel);
  const Index whole = kernel.shape.k / depth;
  const Index looped = whole < 2 ? 0 : whole;
  if (looped > 0) {
    sums = kernel.writer.loop("k", "0", concatenate(looped * depth), depth, sums,
                              [&](const Writer::Values& so_far) {
                                return body({"k", depth}, so_far);
                              });
  }
  for (const Slice& slice : std::span(slices).subspan(looped)) sums = body(slice, sums);
  return sums;
}

}  // namespace tilefold::ascend::detail
