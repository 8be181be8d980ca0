#include "distributed/chunks.hpp"

#include <algorithm>

#include "formats/weights.hpp"

namespace tilefold::detail {
namespace {

/// A chunk's call of the kernel, and its two messages for each peer, should be 1% of its work.
constexpr double chunk_call_cycles = 10'000;
constexpr double peer_cycles = 5'000;
constexpr double overhead_share = 0.01;
/// Workers that share a block each stage all its rows, which is worth it for this many columns.
constexpr Index columns_per_worker = 512;
/// A link is slow if a row's journey takes this share of its arithmetic. Then chunks get shorter
/// until there are this many, down to a least height.
constexpr double slow_link_share = 0.25;
constexpr Index slow_link_chunks = 16;
constexpr Index shortest_chunk = 64;
/// Work too light to hide anything still goes in chunks of no more values than this.
constexpr Index largest_chunk_values = Index{1} << 23;

}  // namespace

Index plan_chunk_rows(const MatmulSize& size, const Hardware& hardware, Index ranks,
                      double journey_seconds) {
  const Index block = plan_blocks(size, hardware).block_rows;
  const Index panels = std::max<Index>(divide_up(size.n, panel_width), 1);
  const double block_cycles =
      PanelCost(size, block, hardware).cycles() * double(panels) / double(hardware.workers);
  const double overhead = chunk_call_cycles + peer_cycles * double(ranks - 1);
  const Index worthwhile = Index(overhead / overhead_share / block_cycles) + 1;
  const Index workers_per_block = std::max<Index>(size.n / columns_per_worker, 1);
  const Index largest = largest_chunk_values / std::max({size.k, size.n, Index{1}}) / block;

  const Index blocks = std::max(worthwhile, divide_up(hardware.workers, workers_per_block));
  Index rows = block * std::clamp<Index>(largest, 1, blocks);
  const double row_cycles = block_cycles / double(block);
  const double journey = journey_seconds * cycles_per_second;
  if (journey > slow_link_share * row_cycles) {
    const auto least = Index(overhead / overhead_share / std::max(row_cycles, journey));
    rows = std::min(rows, std::max({shortest_chunk, least, divide_up(size.m, slow_link_chunks)}));
  }
  return std::clamp<Index>(size.m, 1, rows);
}

}  // namespace tilefold::detail
