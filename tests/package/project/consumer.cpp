// Calls into each installed library, through the installed headers alone.
#include <array>
#include <tilefold/checkpoint.hpp>
#include <tilefold/tilefold.hpp>

int main() {
  const std::array<float, 2> x = {1, 2};
  const std::array<float, 2> weights = {3, 4};
  float y = 0;
  const auto w =
      tilefold::pack(tilefold::quantize({weights.data(), {1, 2}}, tilefold::Format::mxfp4));
  tilefold::matmul({x.data(), {1, 2}}, w, {&y, {1, 1}},
                   {.input_format = tilefold::InputFormat::mxfp4});
  try {
    tilefold::load_experts("no such model");
  } catch (const tilefold::Error&) {
    return y == 11 ? 0 : 1;
  }
  return 1;
}
