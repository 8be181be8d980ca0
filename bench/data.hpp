// Random operands, fast enough to fill a whole layer in a second or two. Values are drawn as
// bfloat16, as checkpoints hold them, from a table of the inverse distribution function. A second
// table resolves the tail to one in four million. Each row has a generator of its own.
#pragma once

#include <cstdint>
#include <string_view>

#include "tilefold/runtime.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold::bench {

/// SplitMix64. Unlike the standard distributions, it gives the same numbers on every platform.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) { state_ = next(); }

  std::uint64_t next() {
    std::uint64_t bits = state_ += 0x9E3779B97F4A7C15;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
    return bits ^ (bits >> 31);
  }

  /// In [0, 1).
  double uniform() { return static_cast<double>(next() >> 11) * 0x1p-53; }

 private:
  std::uint64_t state_;
};

enum class Distribution : std::uint8_t {
  normal,
  student_t3,
  student_t4,
  random_scales,  ///< Normal, and then each MX scale is drawn from 13 consecutive powers of two.
};

/// "normal", "t3", "t4" or "random-scales".
std::string_view to_string(Distribution distribution);
Distribution parse_distribution(std::string_view name);

/// The usual size of a model's weights.
inline constexpr float weight_scale = 0.02F;

struct Data {
  Distribution distribution = Distribution::normal;
  float scale = 1;
  /// Makes one column in 512, the same in every row, 40 times as large.
  bool outlier_columns = false;
  std::uint64_t seed = 1;
};

/// Fills a matrix of any format but int32, by way of `quantize`. ggml's types get random codes and
/// sub-scales instead, under factors that give the weights a mean of zero and about that scale.
void fill(const MutableView& out, const Data& data, const Context& context = {});

/// The same into new storage.
Tensor generate(Format format, const Shape& shape, const Data& data, const Context& context = {});

}  // namespace tilefold::bench
