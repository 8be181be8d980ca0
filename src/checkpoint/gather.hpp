// Packs weights whose rows a caller has picked from the modules of a checkpoint. This serves hosts
// that have their own idea of which tensors make a layer.
#pragma once

#include "checkpoint/weights.hpp"
#include "tilefold/checkpoint.hpp"

namespace tilefold::detail {

/// Consecutive rows of one source, counted through all its matrices.
struct RowRun {
  std::size_t source = 0;
  std::int64_t first = 0;
  std::int64_t count = 0;
};

/// The runs follow each other to fill `shape`. Of the options, only `format`, `group` and
/// `scale_rule` count. Holds one matrix at a time.
PackedWeights pack_rows(std::span<const StoredWeights> sources, std::span<const RowRun> runs,
                        const Shape& shape, Gated gated, const LoadOptions& options,
                        const Context& context);

}  // namespace tilefold::detail
