#pragma once

#include "tilefold/quantize.hpp"

namespace tilefold::detail {

/// `quantize`, for some of the rows that are to share one global scale of nvfp4. `shared_amax` is
/// the largest magnitude among all of those.
void quantize_part(const View& x, const MutableView& out, const QuantizeOptions& options,
                   std::optional<float> shared_amax, const Context& context);

}  // namespace tilefold::detail
