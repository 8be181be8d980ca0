// What each instruction set provides for the recurrent layers. All give the same bits.
#pragma once

#include <cstddef>
#include <optional>

#include "cpu/attention/upcoming.hpp"
#include "support/arithmetic.hpp"
#include "tilefold/runtime.hpp"

namespace tilefold::detail {

/// A dot product is this many sums, one for each column modulo 16. The kernels take widths, and
/// counts of rows, that are multiples of it.
inline constexpr Index state_step = 16;
/// The rows of a state are independent. So many go through the tokens together, and stay in L1.
inline constexpr Index state_block_rows = 32;

/// Rows of float32 with no alignment. The stride is in bytes.
template <typename Byte>
struct FloatRows {
  Byte* data;
  Index stride;

  FloatRows from(Index row) const { return {data + row * stride, stride}; }
};

/// Consecutive tokens of one head. Each array has a row, or one number, for each token.
struct TokenRows {
  /// Of the state, and so of the next four.
  Index width;
  float* queries;
  float* keys;
  /// The keys times the decay, or null for the scan, which reads nothing back from the state.
  float* probes;
  /// Null if a token has one decay.
  float* column_decays;
  float* decays;
  /// Beta, or the scan's step.
  float* strengths;
  /// Of the next two, which have a column for each row of the state.
  Index value_width;
  float* values;
  float* outs;
  /// `out = scale * dot + skip * value`.
  float scale;
  float skip;
};

/// A strip of channels of the convolution. Each array has `taps` rows of `width` floats.
struct ConvolutionWindow {
  Index width;
  Index taps;
  const float* weights;
  const float* bias;
  /// A ring of the latest inputs.
  const float* inputs;
  bool silu;
};

struct RecurrentKernels {
  void (*to_decays)(float* logarithms, Index width);
  /// Makes the probes of the first `count` tokens. With an epsilon, it first scales their queries
  /// and keys to a length of 1.
  void (*prepare_keys)(const TokenRows& tokens, Index count, std::optional<float> epsilon);
  /// Takes up to a block of the state's rows through some tokens. `from` may be `to`.
  void (*advance)(const TokenRows& tokens, Range which, Range rows, FloatRows<const std::byte> from,
                  FloatRows<std::byte> to);

  /// `oldest` is the row of the ring that meets the first tap. Meanwhile it fetches the next
  /// token's rows.
  void (*convolve)(const ConvolutionWindow& window, Index oldest, float* out, Upcoming& next_in,
                   Upcoming& next_out);
  /// Between `[width][count]` and `count` rows of `width` floats, for a count from 2 to 4.
  void (*split_columns)(const std::byte* from, Index width, Index count, float* const* to);
  void (*join_columns)(float* const* from, Index width, Index count, std::byte* to);
};

}  // namespace tilefold::detail
