// Repeat a step of two matmuls with the host's own code between them. The operators are checked and
// planned once, and each run is one parallel region.
#include <array>
#include <cstdio>
#include <span>
#include <vector>

#include "tilefold/tilefold.hpp"

int main() {
  using namespace tilefold;
  constexpr int width = 512;

  std::vector<float> weights(width * width);
  for (int i = 0; i < width * width; ++i) weights[i] = static_cast<float>(i % 13 - 6) / width;
  const PackedWeights w = pack(quantize(View(weights.data(), {width, width}), Format::int8));

  std::vector<float> x(width);
  std::vector<float> hidden(width);
  std::vector<float> y(width);
  const auto row = [](std::vector<float>& values) {
    return MutableView(values.data(), {1, width});
  };
  const auto square = [&] {
    for (float& value : hidden) value *= value;
  };

  Crew crew;
  Program step(crew);
  step.matmul(row(x), w, row(hidden));
  step.call(square, {.writes = std::array{std::as_bytes(std::span(hidden))}});
  step.matmul(row(hidden), w, row(y));

  for (int token = 0; token < 3; ++token) {
    x[token] = 1;
    step.run();
  }

  std::vector<float> expected(width);
  matmul(row(x), w, row(hidden));
  square();
  matmul(row(hidden), w, row(expected));
  std::printf("%d workers gave %g, and separate calls %g\n", crew.workers(), y[0], expected[0]);
  return y == expected && y[0] != 0 ? 0 : 1;
}
