// The expert layer and its router, a token at a time, on weights that are not packed.
#pragma once

#include <cstdint>
#include <vector>

#include "reference/expected.hpp"
#include "tilefold/experts.hpp"

namespace tilefold::reference {

/// `gated` is the layout of `gate_up`. To sample token t, pass `x.rows(t, 1)` and its slots of the
/// routing. An activation's tolerance may let an intermediate value round either way before `down`;
/// the result's tolerance includes that. With `up`, `gate_up` is the gate alone, as given to
/// `join`.
Expected experts(const View& x, const View& gate_up, const View& down, const Routing& routing,
                 const ExpertsOptions& options = {}, Gated gated = Gated::none,
                 const std::optional<View>& up = {});

struct Routes {
  std::vector<std::int32_t> ids;
  std::vector<double> weights;
};

/// In float64, by sorting.
Routes route(const View& logits, const RouteOptions& options);

}  // namespace tilefold::reference
