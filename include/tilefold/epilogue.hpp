// What happens to the sums while they are in cache:
//
//   sum -> scale -> bias -> activation -> residual -> cast or quantize
//
// A Step of your own can follow any of the five stages. See examples/custom_step.cpp.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "tilefold/tensor.hpp"

namespace tilefold {

enum class ActivationKind : std::uint8_t {
  none,
  relu,
  gelu,
  gelu_tanh,
  silu,
  swiglu,          ///< silu(gate) * up
  geglu,           ///< gelu(gate) * up
  geglu_tanh,      ///< gelu_tanh(gate) * up
  swiglu_clamped,  ///< g * sigmoid(alpha * g) * (u + shift), with g and u kept within `limit`
  swiglu_capped,   ///< min(silu(gate), limit) * u, with u kept within `limit`
  relu2,           ///< relu(x) squared, which has no gate
};

/// A gated activation halves the number of columns.
constexpr bool is_gated(ActivationKind kind) {
  return kind >= ActivationKind::swiglu && kind != ActivationKind::relu2;
}

std::string_view to_string(ActivationKind kind);
ActivationKind parse_activation(std::string_view name);

struct Activation {
  ActivationKind kind;
  /// The parameters of `swiglu_clamped`, with gpt-oss's as defaults. `swiglu_capped` has `limit`.
  float alpha;
  float limit;
  float shift;

  constexpr Activation(ActivationKind its_kind = ActivationKind::none, float its_alpha = 1.702F,
                       float its_limit = 7.0F, float its_shift = 1.0F)
      : kind(its_kind), alpha(its_alpha), limit(its_limit), shift(its_shift) {}
};

/// The stages in order. A stage that a call does not use is still a place for a Step.
enum class Stage : std::uint8_t {
  sum,  ///< The sums, with MX and group scales and an int32 bias, but no per-row scales.
  scale,
  bias,
  activation,
  residual,
};

/// A rectangle of intermediate results. Before a gated activation its columns are numbered as the
/// rows of the weights, and from there on as the columns of the output.
struct Tile {
  float* values;
  std::int64_t stride;  ///< Floats from one row to the next.
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t first_row;
  std::int64_t first_column;
  std::int64_t group;  ///< The expert along M, the slice along K, and otherwise 0.

  float& at(std::int64_t row, std::int64_t column) const { return values[row * stride + column]; }
};

/// Sees each result once, a tile at a time, and may change it. Workers call it concurrently, on
/// tiles of any size and in any order. If it throws, the operator throws that exception and leaves
/// the output partly written.
struct Step {
  Stage after;
  std::function<void(const Tile&)> apply;
};

/// A Step that copies the results of a stage to `out`: float32 `[M, N]`, with half the columns once
/// a gated activation has run, or `[G, M, N]` to keep groups along K apart.
Step tap(Stage after, const MutableView& out);

}  // namespace tilefold
