// Attention in float64, with the error bound of docs/attention.md.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tilefold/attention.hpp"

namespace tilefold::reference {

struct VisibleKey {
  /// Its row in the cache.
  std::int64_t index;
  double bias;
};

/// The keys that one head of a query sees, in order.
std::vector<VisibleKey> visible_keys(const AttentionSequence& sequence,
                                     const AttentionOptions& options, std::int64_t head,
                                     std::int64_t query);

/// Describes the first element of `sequence.out` that is outside the bound, or returns "".
/// Whatever a query sees must be finite, and small enough that float32 does not overflow.
std::string check_attention(const AttentionSequence& sequence, const AttentionOptions& options);

}  // namespace tilefold::reference
