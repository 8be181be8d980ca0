// Seeded calls of attention, in guarded memory.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tests/support/array.hpp"
#include "tests/support/data.hpp"
#include "tilefold/attention.hpp"

namespace tilefold::test {

/// The bits of all its elements.
std::vector<std::uint32_t> codes_of(const View& view);

struct AttentionSizes {
  std::int64_t key_heads = 1;
  std::int64_t group = 1;
  std::int64_t queries = 1;
  std::int64_t keys = 1;
  std::int64_t width = 16;
  std::int64_t value_width = 16;
};

/// Formats, layouts, masks and options are drawn at random. Keys that no query sees hold Inf or NaN
/// now and then.
class AttentionCase {
 public:
  AttentionCase(Random& random, const AttentionSizes& sizes);

  AttentionSequence sequence() const;

  /// Describes how one head of one query differs from a call of its own, on the portable kernels,
  /// that has only the keys which it sees, shuffled and as float32. Returns "" if all bits are
  /// equal.
  std::string compare_alone(std::int64_t head, std::int64_t query) const;

  AttentionOptions options;
  Array query;
  Array key;
  Array value;
  Array out;
  std::optional<Array> mask;
  std::optional<Array> bias;
  std::optional<Array> sinks;
  std::optional<Array> slopes;
  std::optional<std::vector<std::int32_t>> cache_rows;

 private:
  void spoil_unseen_keys(Random& random);
};

}  // namespace tilefold::test
