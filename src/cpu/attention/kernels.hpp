// What each instruction set provides for attention. All give the same bits: a dot product has one
// order whatever the width of a vector, and sums over keys are exact (see sums.hpp).
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numeric>
#include <span>

#include "cpu/attention/upcoming.hpp"
#include "cpu/recurrent/kernels.hpp"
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

/// The weights' total counts in units of this.
inline constexpr double weight_unit = 0x1p-32;

/// The values in a block of a quantized cache.
inline constexpr Index cache_block = 32;

/// Whether the kernels read keys and values of this format where they lie.
constexpr bool is_cache_format(Format format) {
  using enum Format;
  return is_float(format) || format == q8_0 || format == q4_0 || format == q4_1 || format == q5_0 ||
         format == q5_1 || format == iq4_nl;
}

/// For a float format, or for whole blocks.
constexpr Index row_bytes(Format format, Index columns) {
  return is_float(format) ? columns * element_size(format)
                          : columns / cache_block * traits(format).block_elements;
}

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

  /// Up to `most` rows from `first` on.
  ChunkRows from(Index first, Index most) const {
    if (first >= count) first = most = 0;
    return {data, stride, indices + first, std::min(most, count - first), width, format};
  }

  static ChunkRows of_floats(const float* values, Index count, Index width) {
    const auto* bytes = reinterpret_cast<const std::byte*>(values);
    return {bytes, width * Index{sizeof(float)}, first_rows.data(), count, width, Format::float32};
  }
};

/// How dot products become scores.
struct Scoring {
  float scale;
  float soft_cap;
  /// A bias up to this hides its key.
  float hiding_bias;
  /// Multiplies the bias.
  float slope;
};

/// The heaviest or the lightest of a query's nonzero weights.
struct ExtremeWeight {
  /// Higher for a more extreme weight. It is 1 until there is one.
  std::int32_t rank = 1;
  /// The chunks outside which no weight has this rank.
  Range chunks;
};

/// One query's softmax. Each lane of the arrays holds a part of the whole.
struct alignas(cache_line) Softmax {
  float maxima[width_step];
  /// Of the nonzero weights.
  std::int32_t counts[width_step];
  /// The score whose weight is 1.
  float top;
  /// The total of the weights, each rounded to a `weight_unit`.
  std::uint64_t units;
  /// The rank of the heaviest is its bits, and that of the lightest is 2^31 less its bits.
  ExtremeWeight heaviest;
  ExtremeWeight lightest;

  std::uint32_t heaviest_bits() const { return heaviest.rank; }
  std::uint32_t lightest_bits() const { return (1U << 31) - lightest.rank; }
};

/// The grid to which one query's terms are rounded.
struct SumGrid {
  /// A power of two.
  double spacing;
  /// A bound on what the query's running sums have gained since they were last emptied.
  double load = 0;
  /// Whether the weights of the present chunk wait in `ValueSums::held`.
  bool is_held = false;
};

/// The weighted sums of consecutive queries. The arrays have a row for each.
struct ValueSums {
  Index width;
  SumGrid* grids;
  float* running;
  double* exact;
  /// Room for a chunk of weights.
  float* held;

  ValueSums from(Index row) const {
    return {width, grids + row, running + row * width, exact + row * width, held};
  }
};

enum class Pointwise : std::uint8_t { sigmoid, silu, gelu, gelu_tanh, softplus };

struct AttentionKernels {
  /// Converts rows to contiguous floats.
  void (*decode)(const ChunkRows& rows, float* to, Upcoming& upcoming);
  /// The same for `width_step` rows that are stored column by column, `stride` bytes apart.
  void (*decode_columns)(const std::byte* first, Index stride, Format format, Index width,
                         float* to);
  /// No value of the rows has a larger magnitude, and for a float format one has this magnitude.
  /// It is Inf or NaN if a value is.
  float (*bound)(const ChunkRows& rows, Upcoming& upcoming);

  /// The dot products of `rows` contiguous queries with the keys. From `many_queries` on, it may
  /// read and write whole tiles of rows.
  void (*score)(const ChunkRows& keys, const float* queries, Index rows, float* scratch,
                float* scores, Upcoming& upcoming);

  /// Makes scores of a row of dot products, with -Inf outside `visible`, and raises the maxima.
  /// `bias` may be null.
  void (*adjust)(float* scores, Range visible, const float* bias, const Scoring& scoring,
                 Softmax& softmax);
  float (*top_score)(const Softmax& softmax);
  /// Makes weights of `rows` rows of scores, and notes them in each Softmax. `masses` receives a
  /// bound on the total of each row.
  void (*weigh)(float* scores, Index rows, Index chunk, Softmax* softmax, float* masses);
  /// The weight of a score so far above the top, in units.
  double (*units_of_exponent)(float exponent);
  /// A bit for each weight of a row that has these bits.
  std::uint64_t (*find_weight)(const float* weights, std::uint32_t bits);

  /// Sets the sums of `rows` queries to zero.
  void (*clear_sums)(const ValueSums& sums, Index rows);
  /// Adds each value times its weight. Returns their `bound`, and adds nothing unless that is
  /// finite.
  float (*add_values)(const ChunkRows& values, float* weights, const float* masses, Index rows,
                      float* scratch, const ValueSums& sums, Upcoming& upcoming);
  /// Moves the running sums into the exact ones.
  void (*settle_sums)(const ValueSums& sums, Index rows);
  /// Adds one value times its weight to a row of exact sums, with the same rounding.
  void (*add_exactly)(const float* value, Index width, float weight, double spacing, double* exact);
  void (*normalize)(const double* exact, Index width, double factor, float* out);

  /// For the layers around attention. Each changes a row in place.
  void (*apply_pointwise)(Pointwise function, float* values, Index width);
  /// `count` of the values are no padding.
  void (*divide_by_rms)(float* values, const float* gains, Index width, float count, float epsilon);
  void (*multiply_by_silu)(float* values, const float* gates, Index width);

  RecurrentKernels recurrent;
};

/// The floats of `scratch` for rows of this width.
constexpr Index chunk_scratch(Index width) {
  return (chunk_keys + width_step) * round_up(width, chunk_keys);
}

/// For an instruction set that this processor has.
const AttentionKernels& attention_kernels(Isa isa);

}  // namespace tilefold::detail
