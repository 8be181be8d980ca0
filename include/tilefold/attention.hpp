// Attention whose result for a query depends only on that query and on the set of keys and values
// that it sees, and not on their order. docs/attention.md defines it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <optional>
#include <span>

#include "tilefold/runtime.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold {

/// Bytes of `[H, Q, K]`, which are zero where a key is hidden from a query. A stride of zero shares
/// them among heads or queries. Without data it hides nothing.
struct AttentionMask {
  const void* data = nullptr;
  Strides strides = {};
};

/// The operands of one sequence, with Q queries and K keys. Each view has a float format of its own
/// and any strides. G divides H, and each run of H / G query heads shares one head of keys.
/// `key` and `value` may also be q8_0, q4_0, q4_1, q5_0, q5_1 or iq4_nl, which give the results of
/// their values in float32.
struct AttentionSequence {
  View query;       ///< `[H, Q, D]`
  View key;         ///< `[G, K, D]`
  View value;       ///< `[G, K, Dv]`
  MutableView out;  ///< `[H, Q, Dv]`
  AttentionMask mask = {};
  /// `[H, Q, K]` or `[Q, K]`, added to the scores. -Inf hides a key, and so does the lowest finite
  /// value of the format.
  std::optional<View> bias = {};
  /// For a paged or shared cache: the K rows of `key` and `value` that are this sequence's, in its
  /// order. Those views may then have any number of rows.
  std::optional<std::span<const std::int32_t>> cache_rows = {};

  /// K
  std::int64_t key_count() const { return cache_rows ? std::ssize(*cache_rows) : key.shape.rows; }
};

struct AttentionOptions {
  /// Multiplies the dot products. The default is `1 / sqrt(D)`.
  std::optional<float> scale = {};
  /// Whether query i sees no key after `i + K - Q`. The last query stands at the last key.
  bool causal = false;
  /// If positive, a causal query sees only this many keys, counting its own.
  std::int64_t window = 0;
  /// If positive, a score s becomes `soft_cap * tanh(s / soft_cap)` before the bias.
  float soft_cap = 0;
  /// Floats of `[H]`: one more score in each head's softmax, whose value is zero.
  std::optional<View> sinks = {};
  /// Floats of `[H]` that multiply each head's bias. For ALiBi, the bias is minus the distance.
  std::optional<View> slopes = {};
};

/// `out = softmax(scale * query * key^T + bias) * value`. A query that sees no key gives zeros.
void attention(const AttentionSequence& sequence, const AttentionOptions& options = {},
               const Context& context = {});

/// Several sequences as one job. They have the same H, G, D and Dv, and any lengths.
void attention(std::span<const AttentionSequence> batch, const AttentionOptions& options = {},
               const Context& context = {});

/// The bytes of `Context::workspace` that such a call needs. Only the shapes are read.
std::size_t attention_workspace_size(std::span<const AttentionSequence> batch,
                                     const Context& context = {});

}  // namespace tilefold
