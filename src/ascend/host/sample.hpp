// Random operands for an emitted kernel, and what the CPU makes of them.
#pragma once

#include <span>

#include "tilefold/ascend/emit.hpp"

namespace tilefold::ascend::detail {

/// A file for each input but the schedule, and one for what each output should be. `counts` are the
/// rows of the groups, and sum to M.
std::vector<EmittedFile> sample_data(KernelKind kind, const MatmulShape& shape,
                                     std::span<const std::int64_t> counts);

}  // namespace tilefold::ascend::detail
