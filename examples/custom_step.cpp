// Extend the epilogue from outside the library: cap the logits softly, as Gemma 2 does, while each
// tile is still in cache, and tap the values that went into the cap.
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "tilefold/tilefold.hpp"

namespace {

using namespace tilefold;

// Workers call a Step concurrently, so it should touch nothing but its own tile.
Step soft_cap(float cap) {
  return {Stage::bias, [cap](const Tile& tile) {
            for (std::int64_t row = 0; row < tile.rows; ++row) {
              for (std::int64_t column = 0; column < tile.columns; ++column) {
                tile.at(row, column) = cap * std::tanh(tile.at(row, column) / cap);
              }
            }
          }};
}

}  // namespace

int main() {
  constexpr int m = 3;
  constexpr int n = 100;
  constexpr int k = 64;
  constexpr float cap = 30;

  std::vector<float> weights(n * k);
  for (int i = 0; i < n * k; ++i) weights[i] = static_cast<float>(i) / (n * k);
  const PackedWeights w = pack(quantize(View(weights.data(), {n, k}), Format::int8));
  const std::vector<float> x(m * k, 1);

  // Steps that follow the same stage run in the order of the list.
  std::vector<float> uncapped(m * n);
  const std::array steps = {tap(Stage::bias, MutableView(uncapped.data(), {m, n})), soft_cap(cap)};
  std::vector<float> y(m * n);
  matmul(View(x.data(), {m, k}), w, MutableView(y.data(), {m, n}), {.steps = steps});

  std::printf("the last logit was %.2f, and is capped to %.2f\n", uncapped.back(), y.back());
  return uncapped.back() > cap && y.back() == cap * std::tanh(uncapped.back() / cap) ? 0 : 1;
}
