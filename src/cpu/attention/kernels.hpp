// What each instruction set provides for attention. All give the same bits: every sum has one
// order, whatever the width of a vector, and a multiply-add is always fused.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include "support/arithmetic.hpp"
#include "tilefold/runtime.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold::detail {

/// Keys are taken in chunks of this many, and a query's scores for a chunk are one row of floats.
inline constexpr Index chunk_keys = 64;
/// A dot product is this many sums, one for each column modulo 8, which are then added in pairs.
inline constexpr Index dot_chains = 8;
/// The kernels take rows whose width is a multiple of this, which the widest vector divides.
inline constexpr Index width_step = 16;
/// The height of the tallest tile.
inline constexpr Index query_tile = 6;
/// From this many queries on, it pays to convert a chunk of keys or values once for all of them.
inline constexpr Index many_queries = 12;
/// A score this far below the largest has the weight zero, which keeps subnormals out of the sums.
inline constexpr float lowest_exponent = -64.0F;

/// 0, 1, 2 and so on.
inline constexpr auto first_rows = [] {
  std::array<std::int32_t, chunk_keys> rows = {};
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}();

/// Up to a chunk of keys or values, each of them contiguous. Distances are in bytes.
struct ChunkRows {
  /// Row i lies at `data + indices[i] * stride`.
  const std::byte* data;
  Index stride;
  const std::int32_t* indices;
  Index count;
  Index width;
  Format format;
  /// From each address to one that will be read soon.
  Index ahead;
};

/// How dot products become scores.
struct Scoring {
  float scale;
  float soft_cap;
  /// A bias up to this hides its key.
  float hiding_bias;
};

/// One query's softmax. Each lane holds a part of the maximum or of the total.
struct alignas(cache_line) Softmax {
  float maxima[width_step];
  /// In units of 2^-32, so that the total does not depend on which lane a key falls in.
  std::uint64_t totals[width_step / 2];
};

enum class Pointwise : std::uint8_t { sigmoid, silu, gelu, gelu_tanh };

struct AttentionKernels {
  /// The dot products of `rows` contiguous queries with keys that are read where they lie.
  void (*score_few)(const ChunkRows& keys, const float* queries, Index rows, float* scores);
  /// The same through a transposed copy in `scratch`, for queries whose columns are sorted by
  /// chain. It reads and writes whole tiles of rows.
  void (*score_many)(const ChunkRows& keys, const float* queries, Index rows, float* scratch,
                     float* scores);
  /// Makes scores of a row of dot products, with -Inf outside `visible`, and raises the maxima.
  /// `bias` may be null.
  void (*adjust)(float* scores, Range visible, const float* bias, const Scoring& scoring,
                 Softmax& softmax);
  /// Makes weights of `rows` rows of scores, and adds them to the totals. By now the first of each
  /// query's maxima is the largest.
  void (*weigh)(float* scores, Index rows, Softmax* softmax);
  /// Adds each value times its weight to `rows` contiguous rows of sums.
  void (*add_values)(const ChunkRows& values, const float* weights, Index rows, float* scratch,
                     float* sums);
  /// Divides a row of sums by the total of the weights. Returns whether all are finite.
  bool (*normalize)(float* sums, Index width, float sink, const Softmax& softmax);

  /// For the layers around attention. Both change a row in place.
  void (*apply_pointwise)(Pointwise function, float* values, Index width);
  /// `count` of the values are no padding.
  void (*divide_by_rms)(float* values, const float* gains, Index width, float count, float epsilon);
};

/// The floats of `scratch` for rows of this width.
constexpr Index chunk_scratch(Index width) { return chunk_keys * (width + width_step); }

/// For an instruction set that this processor has.
const AttentionKernels& attention_kernels(Isa isa);

}  // namespace tilefold::detail
