// The matmul operators on weights that are not packed. They assume valid arguments, the default
// rounding mode and no Steps. To sample a large problem, pass `a.rows(m, 1)` and the expert's
// `w.matrix(e)`. Compare the result with `mismatch`, from reference/expected.hpp.
#pragma once

#include "reference/expected.hpp"
#include "tilefold/matmul.hpp"

namespace tilefold::reference {

// `gated` is the layout given to `pack`. `last` is the stage whose results are wanted: what a tap
// there sees, and `Stage::sum` for an int32 output.

Expected matmul(const View& a, const View& w, const MatmulOptions& options = {},
                Gated gated = Gated::none, Stage last = Stage::residual);

Expected grouped_matmul(const View& a, const View& w, const Groups& groups,
                        const MatmulOptions& options = {}, Gated gated = Gated::none,
                        Stage last = Stage::residual);

Expected grouped_matmul_k(const View& a, const View& w, const Groups& groups,
                          const MatmulOptions& options = {}, Gated gated = Gated::none,
                          Stage last = Stage::residual);

}  // namespace tilefold::reference
