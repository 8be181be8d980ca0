// Quantize weights to MXFP4, pack them once, and multiply float activations by them.
#include <cmath>
#include <cstdio>
#include <vector>

#include "tilefold/tilefold.hpp"

int main() {
  using namespace tilefold;
  constexpr int m = 4;
  constexpr int n = 96;
  constexpr int k = 256;

  // Weights are [N, K], as in a checkpoint. MXFP4 holds these values exactly.
  std::vector<float> weights(n * k);
  for (int i = 0; i < n * k; ++i) weights[i] = static_cast<float>(i % 7 - 3) / 2;
  const PackedWeights w = pack(quantize(View(weights.data(), {n, k}), Format::mxfp4));

  std::vector<float> x(m * k);
  for (int i = 0; i < m * k; ++i) x[i] = std::sin(0.9F * static_cast<float>(i));
  const std::vector<float> bias(n, 0.25F);
  std::vector<float> y(m * n);
  matmul(View(x.data(), {m, k}), w, MutableView(y.data(), {m, n}),
         {.bias = View(bias.data(), {n})});

  float unquantized = bias[0];
  for (int i = 0; i < k; ++i) unquantized += x[i] * weights[i];
  std::printf("y[0][0] = %.2f, and %.2f in plain float32\n", y[0], unquantized);
  return std::abs(y[0] - unquantized) < 0.5F ? 0 : 1;
}
