// Checks for the quantizers, which serve every back end.
#pragma once

#include "ops/check.hpp"
#include "tilefold/quantize.hpp"

namespace tilefold::detail {

void check_quantize(const View& x, const View& out, const QuantizeOptions& options);
void check_dequantize(const View& q, const View& out);

}  // namespace tilefold::detail
