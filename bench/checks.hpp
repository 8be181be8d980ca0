// What the checks of the benchmarks and of the command share.
#pragma once

#include <cmath>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tilefold/experts.hpp"
#include "tilefold/quantize.hpp"

namespace tilefold::bench {

/// Why a result is wrong, if it is.
using Fault = std::optional<std::string>;

/// The values of a matrix in any format but int32, row by row.
inline std::vector<float> floats_of(const View& view) {
  std::vector<float> values(view.shape.rows * view.shape.columns);
  const MutableView out(values.data(), view.shape);
  is_float(view.format) ? quantize(view, out) : dequantize(view, out);
  return values;
}

/// The RMS of the difference over that of `expected`.
template <typename Float>
double relative_error(const std::vector<Float>& expected, std::span<const float> got) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(double{got[i]} - expected[i], 2);
    size += std::pow(double{expected[i]}, 2);
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

/// The routing of `count` tokens from `first` on.
inline Routing slots_of(const Routing& routing, std::int64_t first, std::int64_t count = 1) {
  const std::int64_t top_k = routing.top_k;
  return {routing.ids.subspan(first * top_k, count * top_k),
          routing.weights.subspan(first * top_k, count * top_k), top_k};
}

}  // namespace tilefold::bench
