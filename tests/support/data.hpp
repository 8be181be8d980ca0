// Seeded operands. The kernels take different routes for different data, so a Texture names each
// kind of row that has a route of its own, and `mixed` puts them side by side in one matrix.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>

#include "tilefold/tensor.hpp"

namespace tilefold::test {

/// SplitMix64, so that a seed gives the same data with every standard library.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t bits();
  /// Both ends included.
  std::int64_t between(std::int64_t low, std::int64_t high);
  bool one_in(std::int64_t n) { return between(1, n) == 1; }
  /// Close to a standard normal.
  float normal();
  /// Student's t with 3 degrees of freedom.
  float student();

  template <typename Choices>
  auto pick(const Choices& choices) {
    return std::begin(choices)[between(0, std::ssize(choices) - 1)];
  }
  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return pick<std::initializer_list<T>>(choices);
  }

 private:
  std::uint64_t state_;
};

enum class Texture : std::uint8_t {
  normal,
  student,
  outlier_columns,  ///< The same few columns of every row are up to 100 times larger.
  zero_blocks,      ///< A third of the blocks of 32 are zero, and some whole rows.
  rare_scales,      ///< A few blocks are up to 2^6 times larger or smaller than the rest.
  // Quantized operands of the next four have uniformly random codes, -128 included.
  close_scales,  ///< Each block has a random scale, within a span of 2^3.
  exact_scales,  ///< Within 2^12, the most for which float64 never rounds.
  far_scales,    ///< Within 2^40.
  any_scales,    ///< The whole range of float32 or of E8M0, without NaN.
  mixed,         ///< Bands of rows with one or several textures, up to `far_scales`.
  hostile,       ///< `mixed`, with some rows that are huge, tiny, `any_scales`, Inf or NaN.
};

Tensor random_tensor(Random& random, Format format, const Shape& shape,
                     Texture texture = Texture::mixed, std::int64_t group = 0);

/// Every element is `element`, and every scale is 1.
Tensor constant_tensor(Format format, const Shape& shape, double element, std::int64_t group = 0);

/// Blocks of one of ggml's types with factors of 1, and `byte` in every other place.
Tensor constant_blocks(Format format, const Shape& shape, std::uint8_t byte);

/// Normal float32 rows, of which every other one has `count` values of `size`, 1,000 columns apart
/// from column 7 on.
Tensor rows_with_massive_values(Random& random, const Shape& shape, std::int64_t count,
                                double size);

}  // namespace tilefold::test
