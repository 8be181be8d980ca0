// How the rows of a matmul are cut into chunks that travel. A pure function, like plan/planner.hpp.
#pragma once

#include "plan/planner.hpp"

namespace tilefold::detail {

/// The rows of each chunk. It has a bound that does not depend on `size.m`, and so has the ring.
///
/// The link's speed is unknown. But only the first chunk's journey is ever exposed, and chunks as
/// tall as the kernel's own blocks cost next to nothing, so the best plan on a slow link is also
/// harmless on a fast one. Between machines it pays to go below that height.
Index plan_chunk_rows(const Dimensions& size, const Hardware& hardware, Index ranks,
                      bool on_one_machine);

}  // namespace tilefold::detail
