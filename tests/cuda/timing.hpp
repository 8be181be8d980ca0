// What the programs that scripts/gpu-check times share. Each line of their output is: case,
// implementation, microseconds, rate, unit.
#pragma once

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>

#include "cuda/hopper/status.hpp"
#include "cuda/memory.hpp"
#include "tests/cuda/platform.hpp"
#include "tests/support/data.hpp"

namespace tilefold::test {

using detail::Index;
using detail::gpu::Buffer;
using detail::gpu::DeviceTensor;
using detail::gpu::require_success;

/// M and N of the products, and their K: that of Qwen3's two projections, gpt-oss and DeepSeek-V3.
inline constexpr Index side = 4096;
inline constexpr std::array<Index, 4> depths = {768, 2048, 2880, 7168};

inline std::string product_name(Index groups, Index k) {
  const std::string shape = "4096 x 4096 x " + std::to_string(k);
  return groups == 1 ? "dense " + shape : "grouped " + std::to_string(groups) + " x " + shape;
}

inline constexpr Index calls_per_graph = 16;

/// The median time of one `call(i)`, replayed from a graph so that the host's share drops out.
inline double seconds(const std::function<void(Index)>& call) {
  call(0);
  const auto replay = capture([&] {
    for (Index i = 0; i < calls_per_graph; ++i) call(i);
  });
  cudaEvent_t begin = nullptr;
  cudaEvent_t end = nullptr;
  require_success(cudaEventCreate(&begin), "make an event");
  require_success(cudaEventCreate(&end), "make an event");
  std::vector<float> milliseconds(11);
  for (float& time : milliseconds) {
    require_success(cudaEventRecord(begin, test_stream()), "record an event");
    replay();
    require_success(cudaEventRecord(end, test_stream()), "record an event");
    require_success(cudaEventSynchronize(end), "run the graph");
    require_success(cudaEventElapsedTime(&time, begin, end), "read the time");
  }
  cudaEventDestroy(begin);
  cudaEventDestroy(end);
  std::sort(milliseconds.begin(), milliseconds.end());
  return milliseconds[milliseconds.size() / 2] * 1e-3 / calls_per_graph;
}

inline void report(const std::string& name, const char* who, double time, double work,
                   const char* unit) {
  std::printf("%s\t%s\t%.1f\t%.0f\t%s\n", name.c_str(), who, time * 1e6, work / time, unit);
  std::fflush(stdout);
}

/// Random values, quantized. Rows repeat, since making them all would take longer than the rest.
inline Tensor operand(Format format, Index rows, Index k, Texture texture = Texture::normal) {
  constexpr Index distinct = 1021;
  Random random(rows + k);
  const Tensor some = quantize(
      random_tensor(random, Format::float32, {std::min(rows, distinct), k}, texture), format);
  Tensor all(format, {rows, k});
  const Index data_bytes = elements_per_row(format, k) * element_size(format);
  const Index scale_bytes = scales_per_row(format, k) * scale_size(format);
  for (Index first = 0; first < rows; first += distinct) {
    const MutableView to = all.view().rows(first, std::min(distinct, rows - first));
    std::memcpy(to.data, some.view().data, to.shape.rows * data_bytes);
    if (scale_bytes > 0) std::memcpy(to.scales, some.view().scales, to.shape.rows * scale_bytes);
  }
  return all;
}

inline DeviceTensor on_device(const View& view) { return {"timings", view, test_stream()}; }

}  // namespace tilefold::test
