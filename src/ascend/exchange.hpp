// How an all-to-all is cut up, for the model's kernel and the emitted one alike.
#pragma once

#include "ascend/tiling.hpp"
#include "tilefold/ascend/kernels.hpp"

namespace tilefold::ascend::detail {

/// The chunks that may be under way at once, each in a buffer of its own.
inline constexpr Index ring_depth = 4;

/// The values along K that each rank contributes. Throws Error if the ranks cannot share K.
inline Index depth_per_rank(const MatmulShape& shape, const Exchange& exchange) {
  const Index step = is_mx(shape.format) ? depth_step : 1;
  if (exchange.ranks < 1 || shape.k % (exchange.ranks * step) != 0) {
    fail("K is ", shape.k, ", and must be a multiple of ", step, " for each of ", exchange.ranks,
         " ranks");
  }
  return shape.k / exchange.ranks;
}

/// The rows of every chunk but the last: whole strips of tiles, or all of M.
inline Index rows_per_chunk(Index cores, const MatmulShape& shape, const Tiling& tiling,
                            const Exchange& exchange) {
  if (exchange.chunks < 0) fail("the exchange cannot have ", exchange.chunks, " chunks");
  const Index strips = exchange.chunks > 0 ? divide_up(divide_up(shape.m, tiling.rows),
                                                       std::min(exchange.chunks, shape.m))
                                           : divide_up(cores, divide_up(shape.n, tiling.columns));
  return std::min(strips * tiling.rows, shape.m);
}

}  // namespace tilefold::ascend::detail
