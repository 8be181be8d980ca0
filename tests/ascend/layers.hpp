// The shapes of real models' linear layers.
#pragma once

#include <array>
#include <vector>

#include "tilefold/ascend/tiling.hpp"

namespace tilefold::ascend {

/// int8 matmuls of each layer, at batch sizes from 1 to 2,048. Gate and up are one matrix.
inline std::vector<MatmulShape> real_layers() {
  using Sizes = std::array<std::int64_t, 2>;  // N and K
  const std::vector<Sizes> layers = {         // Llama-3-8B
                                     {6144, 4096},
                                     {4096, 4096},
                                     {1024, 4096},
                                     {28672, 4096},
                                     {4096, 14336},
                                     // Qwen2.5, of 7B and of 0.5B
                                     {4608, 3584},
                                     {3584, 3584},
                                     {37888, 3584},
                                     {3584, 18944},
                                     {1152, 896},
                                     {9728, 896},
                                     {896, 4864},
                                     // DeepSeek-V3: attention, an expert, and a dense layer
                                     {1536, 7168},
                                     {24576, 1536},
                                     {576, 7168},
                                     {32768, 512},
                                     {7168, 16384},
                                     {4096, 7168},
                                     {7168, 2048},
                                     {36864, 7168},
                                     {7168, 18432},
                                     // gpt-oss
                                     {5120, 2880},
                                     {2880, 4096},
                                     {5760, 2880},
                                     {2880, 2880}};
  std::vector<MatmulShape> shapes;
  for (const auto& [n, k] : layers) {
    for (const std::int64_t m : {1, 8, 32, 40, 64, 100, 128, 512, 2048})
      shapes.push_back({Format::int8, m, n, k});
  }
  return shapes;
}

}  // namespace tilefold::ascend
