// How the rows of a matmul are cut into chunks that travel. A pure function, like plan/planner.hpp.
#pragma once

#include "plan/planner.hpp"

namespace tilefold::detail {

/// The planner counts cycles and the link takes seconds. No decision needs them closer than this.
inline constexpr double cycles_per_second = 3e9;

/// The rows of each chunk, when sending one row takes `journey_seconds`. It has a bound that does
/// not depend on `size.m`, and so has the ring.
///
/// One chunk's journey is always exposed. Chunks as tall as the kernel's own blocks cost next to
/// nothing, so they are the rule, and only a slow link makes it pay to go below that height.
Index plan_chunk_rows(const MatmulSize& size, const Hardware& hardware, Index ranks,
                      double journey_seconds);

}  // namespace tilefold::detail
