// ggml's types, one weight at a time.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "tilefold/format.hpp"

namespace tilefold::reference {

/// It stands for `element * scale + minimum`, rounded to float32.
struct GgmlWeight {
  double element;
  double scale;
  std::optional<double> minimum = {};
};

struct GgmlType {
  std::int64_t block_values;
  std::int64_t block_bytes;
  /// The values that are summed before their scale and minimum apply.
  std::int64_t step;
  /// Where a block has float16 factors.
  std::vector<std::int64_t> factors;
  /// Value `i` of a block.
  GgmlWeight (*weight)(const std::uint8_t* block, int i);
};

/// Gives a block the float16 `code` as its factor `index`, of `factor_count`. IQ1_M has its one
/// factor in four scattered nibbles.
void set_factor(Format format, std::uint8_t* block, std::size_t index, std::uint32_t code);
std::size_t factor_count(Format format);

const GgmlType& ggml_type(Format format);

}  // namespace tilefold::reference
