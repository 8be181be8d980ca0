#include "cli/chip.hpp"

#include <nlohmann/json.hpp>

#include "ascend/kernels/tiles.hpp"
#include "cli/names.hpp"

namespace tilefold::cli {
namespace {

using ascend::Tiling;

std::string by(std::int64_t rows, std::int64_t columns) {
  return std::to_string(rows) + "x" + std::to_string(columns);
}

const char* buffering(int stages) { return stages > 1 ? "double buffered" : "single buffer"; }

/// What the schedule makes of the edges and of the tail.
struct Deal {
  std::int64_t rounds = 0;
  std::int64_t last_round_cores = 0;
  std::int64_t last_round_rows = 0;
  std::int64_t last_round_columns = 0;
  std::int64_t lowest_tile = 0;
  std::int64_t highest_tile = 0;

  Deal(const ascend::Chip& chip, const ascend::MatmulShape& shape, const Tiling& tiling)
      : lowest_tile(tiling.rows) {
    const auto cores = ascend::detail::deal_tiles(chip.cube_cores, shape, tiling);
    for (const auto& tiles : cores) rounds = std::max(rounds, std::ssize(tiles));
    for (const auto& tiles : cores) {
      for (const auto& tile : tiles) {
        lowest_tile = std::min(lowest_tile, tile.rows.size());
        highest_tile = std::max(highest_tile, tile.rows.size());
      }
      if (std::ssize(tiles) < rounds) continue;
      ++last_round_cores;
      last_round_rows = std::max(last_round_rows, tiles.back().rows.size());
      last_round_columns = std::max(last_round_columns, tiles.back().columns.size());
    }
  }
};

std::int64_t base_tiles(const ascend::MatmulShape& shape, const Tiling& tiling) {
  return detail::divide_up(shape.m, tiling.rows) * detail::divide_up(shape.n, tiling.columns);
}

}  // namespace

Format default_format(const ascend::Chip& chip) {
  return chip.multiply_adds(Format::mxfp4) > 0 ? Format::mxfp4 : Format::int8;
}

Json chip_plan_json(const ascend::Chip& chip, const ascend::MatmulShape& shape,
                    const Tiling& tiling) {
  Json json = {{"chip", chip.name},
               {"format", to_string(shape.format)},
               {"m", shape.m},
               {"n", shape.n},
               {"k", shape.k}};
  json["tiling"] = {{"rows", tiling.rows},
                    {"columns", tiling.columns},
                    {"l1_depth", tiling.l1_depth},
                    {"l0_depth", tiling.l0_depth},
                    {"scale_depth", is_mx(shape.format) ? Json(tiling.scale_depth) : Json()},
                    {"l1_stages", tiling.l1_stages},
                    {"l0_stages", tiling.l0_stages},
                    {"l0c_stages", tiling.l0c_stages},
                    {"workspace_stages", tiling.workspace_stages},
                    {"sliding_window", tiling.sliding_window},
                    {"tail_balance", tiling.tail_balance},
                    {"unit_flag", tiling.unit_flag},
                    {"separate_banks", tiling.separate_banks},
                    {"resident_a", tiling.resident_a},
                    {"residency_reason", tiling.residency_reason},
                    {"a_bypasses_l2", tiling.a_bypasses_l2},
                    {"b_bypasses_l2", tiling.b_bypasses_l2}};
  return json;
}

void print_problem(const ascend::Chip& chip, const ascend::MatmulShape& shape,
                   const Tiling& tiling) {
  print_field("model", chip.name + ", " + counted(chip.cube_cores, "cube core") + " at " +
                           fixed(chip.megahertz, 0) + " MHz");
  print_field("matmul", std::string(to_string(shape.format)) + ", M " + std::to_string(shape.m) +
                            ", N " + std::to_string(shape.n) + ", K " + std::to_string(shape.k));
  print_field("base tile", by(tiling.rows, tiling.columns) + "x" + std::to_string(tiling.l1_depth));
  print_field("A", (tiling.resident_a ? "resident: " : "streamed: ") + tiling.residency_reason);
}

void print_chip_plan(const ascend::Chip& chip, const ascend::MatmulShape& shape,
                     const Common& common) {
  const Tiling tiling = ascend::plan_tiling(chip, shape);
  const Deal deal(chip, shape, tiling);
  if (common.json) {
    Json json = chip_plan_json(chip, shape, tiling);
    json["schedule"] = {{"base_tiles", base_tiles(shape, tiling)},
                        {"lowest_tile", deal.lowest_tile},
                        {"highest_tile", deal.highest_tile},
                        {"rounds", deal.rounds},
                        {"last_round_cores", deal.last_round_cores},
                        {"last_round_tile", {deal.last_round_rows, deal.last_round_columns}}};
    return print_json(json);
  }
  print_problem(chip, shape, tiling);
  print_field("order", counted(base_tiles(shape, tiling), "tile") +
                           (tiling.resident_a ? ", in a consecutive run for each core"
                                              : ", in serpentine windows of 4 tile rows"));
  print_field("edges", deal.lowest_tile == deal.highest_tile
                           ? "every tile has " + counted(deal.lowest_tile, "row")
                           : "merged, so that tiles have " + std::to_string(deal.lowest_tile) +
                                 " to " + counted(deal.highest_tile, "row"));
  print_field("tail", counted(deal.rounds, "round") + ", the last on " +
                          counted(deal.last_round_cores, "core") + " with tiles of up to " +
                          by(deal.last_round_rows, deal.last_round_columns));
  print_field("L1", "depth " + std::to_string(tiling.l1_depth) + ", preloading " +
                        counted(tiling.l1_stages - 1, "slice") + " ahead, across tiles");
  print_field("L0A, L0B",
              "depth " + std::to_string(tiling.l0_depth) + ", " + buffering(tiling.l0_stages));
  print_field("L0C", std::string(buffering(tiling.l0c_stages)) + ", drained under the unit flag");
  print_field("scales", is_mx(shape.format) ? "depth " + std::to_string(tiling.scale_depth)
                                            : "applied by the vector cores, from a ring of " +
                                                  counted(tiling.workspace_stages, "tile"));
  std::vector<std::string> bypassing;
  if (tiling.a_bypasses_l2) bypassing.emplace_back("A");
  if (tiling.b_bypasses_l2) bypassing.emplace_back("B");
  print_field("L2 bypass", bypassing.empty() ? "none" : joined(bypassing) + ": read only once");
}

}  // namespace tilefold::cli
