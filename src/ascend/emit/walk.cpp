#include "ascend/emit/walk.hpp"

#include <utility>

#include "ascend/kernels/tiles.hpp"

namespace tilefold::ascend::detail {
namespace {

constexpr Index entry_words = 4;

/// A scalar argument, held below `count` so that a wrong one cannot lead outside the arrays.
void declare_counter(KernelSource& kernel, const std::string& name, Index count) {
  kernel.declare({.name = name, .type = "int32", .scalar = 0}, "i32");
  Writer& writer = kernel.writer;
  const std::string given =
      writer.define("given_" + name, "arith.index_cast %" + name + " : i32 to index");
  writer.greatest("own_" + name,
                  writer.least(name + "_within", concatenate(given, ", ", count - 1)) + ", 0");
}

}  // namespace

// Entries are (first child, end of children, begin, size): one for each core, whose children are
// its blocks of rows, whose children are their tiles. An all-to-all has a second entry for each
// core, which is for the last chunk. Its rows are counted from the start of a chunk.
std::vector<std::int32_t> schedule_table(const KernelSource& kernel) {
  using Entry = std::array<Index, entry_words>;
  std::vector<Entry> cores;
  std::vector<Entry> blocks;
  std::vector<Entry> tiles;
  std::vector<Index> heights = {kernel.shape.m};
  if (const auto& it = kernel.exchange) {
    heights = {it->chunk_rows, kernel.shape.m - (it->chunks - 1) * it->chunk_rows};
  }
  std::vector<std::vector<OutputTile>> shares;
  for (const Index rows : heights) {
    MatmulShape shape = kernel.shape;
    shape.m = rows;
    std::ranges::move(deal_tiles(int(kernel.cores()), shape, kernel.tiling),
                      std::back_inserter(shares));
  }
  for (const auto& dealt : shares) {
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
  append(cores, std::ssize(cores));
  append(blocks, std::ssize(cores) + std::ssize(blocks));
  append(tiles, 0);
  return table;
}

TileWalk::TileWalk(KernelSource& kernel) : kernel_(kernel), writer_(kernel.writer) {
  writer_.define("core", "arith.index_cast %program_x : i32 to index");
  if (kernel.has_experts() || kernel.is(KernelKind::grouped_k)) {
    group_ends_ = kernel.declare({"group_ends", "int64", {kernel.options.groups}}, "i64");
  }
  if (!kernel.has_experts()) {
    const Index entries = std::ssize(schedule_table(kernel)) / entry_words;
    table_ = kernel.declare({"schedule", "int32", {entries, entry_words}}, "i32");
    writer_.comment("An entry of the schedule is (first child, end of children, begin, size).");
    writer_.comment("A core's children are its blocks of rows, and theirs are their tiles.");
    std::string root = "core";
    if (const auto& it = kernel.exchange) {
      declare_counter(kernel, "rank", it->ranks);
      declare_counter(kernel, "chunk", it->chunks);
      root = concatenate("(core + ((own_chunk + 1) floordiv ", it->chunks, ") * ", kernel.cores(),
                         ")");
    }
    writer_.read("first_block", table_, root + " * 4");
    writer_.read("end_block", table_, root + " * 4 + 1");
    return;
  }
  writer_.comment("Count the blocks of rows, and take an equal run of ",
                  kernel.whole_rows ? "them." : "their tiles.");
  writer_.let("row", "0");
  writer_.let("block_count", "0");
  const std::string blocks = groups([](const std::string& /*before*/) {})[1].name;
  const Index across = kernel.tiles_across();
  const Index unit = kernel.whole_rows ? across : 1;
  const auto cut = [&](const char* core) {
    return concatenate("((", core, " * ", blocks, " * ", across / unit, ") floordiv ",
                       kernel.cores(), ") * ", unit);
  };
  writer_.let("run_begin", cut("core"));
  writer_.let("run_end", cut("(core + 1)"));
}

Writer::Values TileWalk::groups(const std::function<void(const std::string&)>& body) {
  const auto visit = [&](const Writer::Values& before) -> Writer::Values {
    writer_.let("group_begin", before[0].name);
    writer_.read("listed_end", group_ends_, "group");
    writer_.least("end_within", concatenate("listed_end, ", kernel_.shape.m));
    writer_.greatest("group_end", "end_within, group_begin");
    writer_.let("blocks", concatenate("(group_end - group_begin) ceildiv ", kernel_.tiling.rows));
    body(before[1].name);
    return {{"group_end"}, {writer_.let("blocks_through", before[1].name + " + blocks")}};
  };
  return writer_.loop("group", "0", concatenate(kernel_.options.groups), 1,
                      {{"row"}, {"block_count"}}, visit);
}

void TileWalk::row_blocks(const std::function<void()>& body) {
  if (!kernel_.has_experts()) {
    return writer_.loop("block", "first_block", "end_block", 1, [&] {
      writer_.read("first_tile", table_, "block * 4");
      writer_.read("end_tile", table_, "block * 4 + 1");
      const auto& exchange = kernel_.exchange;
      writer_.read(exchange ? "row_in_chunk" : "first_row", table_, "block * 4 + 2");
      if (exchange) {
        writer_.let("first_row",
                    concatenate("own_chunk * ", exchange->chunk_rows, " + row_in_chunk"));
      }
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
    if (!kernel_.has_experts()) {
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

Writer::Values TileWalk::parts(
    const Writer::Values& carried,
    const std::function<Writer::Values(const Stretch&, const Writer::Values&)>& body) {
  const Index k = kernel_.shape.k;
  if (!kernel_.is(KernelKind::grouped_k)) {
    const Index depth = k / kernel_.ranks();
    return writer_.loop(
        "part", "0", concatenate(kernel_.ranks()), 1, carried, [&](const Writer::Values& so_far) {
          return body({concatenate("(part * ", depth, ")"),
                       concatenate("(part * ", depth, " + ", depth, ")"), depth, true},
                      so_far);
        });
  }
  Writer::Values all = carried;
  all.push_back({writer_.let("column", "0")});
  all = writer_.loop("part", "0", concatenate(kernel_.options.groups), 1, all,
                     [&](Writer::Values so_far) {
                       const std::string begin = so_far.back().name;
                       so_far.pop_back();
                       writer_.read("listed_end", group_ends_, "part");
                       writer_.least("end_within", concatenate("listed_end, ", k));
                       const std::string end = writer_.greatest("part_end", "end_within, " + begin);
                       so_far = body({begin, end, k, false}, so_far);
                       so_far.push_back({end});
                       return so_far;
                     });
  all.pop_back();
  return all;
}

void TileWalk::parts(const std::function<void(const Stretch&)>& body) {
  parts({}, [&](const Stretch& part, const Writer::Values& none) {
    body(part);
    return none;
  });
}

void name_vector_core(Writer& writer) {
  writer.define("vector_i64", "hivm.hir.get_sub_block_idx -> i64");
  writer.define("vector", "arith.index_cast %vector_i64 : i64 to index");
}

Writer::Values along(
    Writer& writer, const std::string& counter, const Stretch& whole, Index step,
    const Writer::Values& carried,
    const std::function<Writer::Values(const Stretch&, const Writer::Values&)>& body) {
  const Index most = std::min(step, whole.most);
  return writer.loop(
      counter, whole.begin, whole.end, step, carried, [&](const Writer::Values& so_far) {
        const std::string end =
            writer.least(counter + "_end", concatenate(counter, " + ", step, ", ", whole.end));
        return body({counter, end, most, whole.is_fixed && whole.most % most == 0}, so_far);
      });
}

void along(Writer& writer, const std::string& counter, const Stretch& whole, Index step,
           const std::function<void(const Stretch&)>& body) {
  along(writer, counter, whole, step, {}, [&](const Stretch& piece, const Writer::Values& none) {
    body(piece);
    return none;
  });
}

Extent extent_of(Writer& writer, const Stretch& stretch, Index values) {
  const Index most = divide_up(stretch.most, values);
  if (stretch.is_fixed) return {most};
  return {most, writer.let("along", concatenate("(", stretch.end, " - ", stretch.begin,
                                                ") ceildiv ", values))};
}

}  // namespace tilefold::ascend::detail
