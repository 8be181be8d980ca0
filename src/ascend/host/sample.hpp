// Random operands for an emitted kernel, and what the CPU makes of them.
#pragma once

#include <span>

#include "tilefold/ascend/emit.hpp"

namespace tilefold::ascend::detail {

/// A file for each input but the schedule, and one for what each output should be. `counts` are the
/// sizes of the groups, and sum to M or to K. For an all-to-all, each file has every rank's array
/// in turn, and the scales are as they are before they travel.
std::vector<EmittedFile> sample_data(const MatmulShape& shape, const EmitOptions& options,
                                     std::span<const std::int64_t> counts);

}  // namespace tilefold::ascend::detail
