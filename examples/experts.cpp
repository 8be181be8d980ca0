// A mixture-of-experts layer: route each token to two of eight SwiGLU experts, in int8.
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <random>
#include <vector>

#include "tilefold/tilefold.hpp"

namespace {

using namespace tilefold;

Tensor random_floats(const Shape& shape, float deviation) {
  static std::mt19937 engine;
  std::normal_distribution<float> normal(0, deviation);
  Tensor result(Format::float32, shape);
  auto* values = static_cast<float*>(result.view().data);
  for (std::int64_t i = 0; i < shape.matrices * shape.rows * shape.columns; ++i) {
    values[i] = normal(engine);
  }
  return result;
}

double relative_error(const std::vector<float>& got, const std::vector<float>& want) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < want.size(); ++i) {
    error += std::pow(got[i] - want[i], 2);
    size += std::pow(want[i], 2);
  }
  return std::sqrt(error / size);
}

}  // namespace

int main() {
  constexpr std::int64_t tokens = 16;
  constexpr std::int64_t experts = 8;
  constexpr std::int64_t top_k = 2;
  constexpr std::int64_t hidden = 128;
  constexpr std::int64_t intermediate = 64;

  // Once per model. Each expert's gate rows come first and its up rows second.
  const Tensor gate_up = random_floats({experts, 2 * intermediate, hidden}, 0.1F);
  const Tensor down = random_floats({experts, hidden, intermediate}, 0.1F);
  const Experts layer(pack(quantize(gate_up, Format::int8), {.gated = Gated::halves}),
                      pack(quantize(down, Format::int8)));
  const PackedWeights router = pack(random_floats({experts, hidden}, 0.1F));

  // Once per batch.
  const Tensor x = random_floats({tokens, hidden}, 1);
  Tensor logits(Format::float32, {tokens, experts});
  matmul(x, router, logits);
  std::vector<std::int32_t> ids(tokens * top_k);
  std::vector<float> weights(tokens * top_k);
  const Routing routing = route(logits, ids, weights, {.top_k = top_k});
  std::vector<float> y(tokens * hidden);
  layer(x, routing, MutableView(y.data(), {tokens, hidden}));

  // Float weights run through the same operator, which shows what quantizing cost.
  const Experts float_layer(pack(gate_up, {.gated = Gated::halves}), pack(down));
  std::vector<float> float_y(y.size());
  float_layer(x, routing, MutableView(float_y.data(), {tokens, hidden}));
  const double error = relative_error(y, float_y);
  std::printf("int8 differs from float32 by %.1f%%\n", 100 * error);
  return error < 0.05 ? 0 : 1;
}
