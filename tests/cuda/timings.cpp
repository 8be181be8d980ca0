// Times the operators beside cuBLASLt and the measured ceilings, for scripts/gpu-check. Each line
// of output is: case, implementation, microseconds, rate, unit.
#include <cublasLt.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>

#include "cuda/hopper/status.hpp"
#include "cuda/memory.hpp"
#include "tests/cuda/platform.hpp"
#include "tests/support/data.hpp"

namespace tilefold::test {
namespace {

using detail::Index;
using detail::gpu::Buffer;
using detail::gpu::DeviceTensor;
using detail::gpu::require_success;

constexpr Index calls_per_graph = 16;

/// The median time of one `call(i)`, replayed from a graph so that the host's share drops out.
double seconds(const std::function<void(Index)>& call) {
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

void report(const std::string& name, const char* who, double time, double work, const char* unit) {
  std::printf("%s\t%s\t%.1f\t%.0f\t%s\n", name.c_str(), who, time * 1e6, work / time, unit);
  std::fflush(stdout);
}

/// Random values, quantized. Rows repeat, since making them all would take longer than the rest.
Tensor operand(Format format, Index rows, Index k, Texture texture = Texture::normal) {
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

DeviceTensor on_device(const View& view) { return {"timings", view, test_stream()}; }

cuda::PackedWeights weights(Format format, Index matrices, Index n, Index k,
                            Texture texture = Texture::normal) {
  const Tensor matrix = operand(format, n, k, texture);
  return cuda::pack(matrices, [&](Index) { return matrix.view(); }, {}, {test_stream()});
}

cuda::Context using_workspace(const Buffer& workspace) {
  return {test_stream(), {workspace.data(), std::size_t(workspace.size())}};
}

void time_copy() {
  std::vector<std::uint32_t> bits(1 << 28);
  std::generate(bits.begin(), bits.end(), std::minstd_rand());
  const Buffer from("timings", bits, test_stream());
  const Buffer to("timings", from.size());
  const double time = seconds([&](Index) {
    require_success(
        cudaMemcpyAsync(to.data(), from.data(), to.size(), cudaMemcpyDeviceToDevice, test_stream()),
        "copy");
  });
  report("ceiling: 1 GiB, read + written", "copy", time, 2e-9 * to.size(), "GB/s");
}

void require_cublas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw cuda::DeviceError(std::string("cuBLASLt failed: ") + cublasLtGetStatusString(status));
}

/// The best of the heuristic's suggestions, for raw int32 sums. In cuBLAS's column-major terms, the
/// result is `[N, M] = w^T a`.
void time_cublas(const std::string& name, Index m, Index n, Index k) {
  const DeviceTensor a = on_device(operand(Format::int8, m, k));
  const DeviceTensor w = on_device(operand(Format::int8, n, k));
  const Buffer out("timings", 4 * m * n);
  const std::size_t workspace_size = 64 << 20;
  const Buffer workspace("timings", workspace_size);

  cublasLtHandle_t handle = nullptr;
  cublasLtMatmulDescOpaque_t product{};
  cublasLtMatrixLayoutOpaque_t w_layout{};
  cublasLtMatrixLayoutOpaque_t a_layout{};
  cublasLtMatrixLayoutOpaque_t out_layout{};
  cublasLtMatmulPreferenceOpaque_t preference{};
  const cublasOperation_t transposed = CUBLAS_OP_T;
  require_cublas(cublasLtCreate(&handle));
  require_cublas(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32I, CUDA_R_32I));
  require_cublas(cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                                sizeof transposed));
  require_cublas(cublasLtMatrixLayoutInit(&w_layout, CUDA_R_8I, k, n, k));
  require_cublas(cublasLtMatrixLayoutInit(&a_layout, CUDA_R_8I, k, m, k));
  require_cublas(cublasLtMatrixLayoutInit(&out_layout, CUDA_R_32I, n, m, n));
  require_cublas(cublasLtMatmulPreferenceInit(&preference));
  require_cublas(cublasLtMatmulPreferenceSetAttribute(&preference,
                                                      CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                      &workspace_size, sizeof workspace_size));
  std::vector<cublasLtMatmulHeuristicResult_t> choices(8);
  int found = 0;
  require_cublas(cublasLtMatmulAlgoGetHeuristic(handle, &product, &w_layout, &a_layout, &out_layout,
                                                &out_layout, &preference, int(choices.size()),
                                                choices.data(), &found));
  if (found == 0) require_cublas(CUBLAS_STATUS_NOT_SUPPORTED);

  const std::int32_t one = 1;
  const std::int32_t zero = 0;
  std::vector<double> times(found);
  for (int i = 0; i < found; ++i) {
    times[i] = seconds([&](Index) {
      require_cublas(cublasLtMatmul(handle, &product, &one, w.view().data, &w_layout, a.view().data,
                                    &a_layout, &zero, out.data(), &out_layout, out.data(),
                                    &out_layout, &choices[i].algo, workspace.data(), workspace_size,
                                    test_stream()));
    });
  }
  cublasLtDestroy(handle);
  report(name, "cuBLASLt int8", std::ranges::min(times), 2e-12 * m * n * k, "TOPS");
}

/// To bfloat16, with `m` rows for each group.
void time_products(const std::string& name, Index groups, Index m, Index n, Index k) {
  const Index rows = groups * m;
  const Buffer counts("timings", std::vector<std::int64_t>(groups, m), test_stream());
  const Groups list = Groups::counts({counts.data<std::int64_t>(), std::size_t(groups)});
  const DeviceTensor out = on_device(Tensor(Format::bfloat16, {rows, n}));
  const auto time = [&](const char* who, Format a_format, Format w_format,
                        Texture texture = Texture::normal) {
    const DeviceTensor a = on_device(operand(a_format, rows, k));
    const cuda::PackedWeights w = weights(w_format, groups, n, k, texture);
    const Buffer workspace("timings", Index(cuda::workspace_size(a.view(), w, out.view())));
    const auto call = [&](Index) {
      if (groups == 1) return cuda::matmul(a.view(), w, out.view(), {}, using_workspace(workspace));
      cuda::grouped_matmul(a.view(), w, list, out.view(), {}, using_workspace(workspace));
    };
    report(name, who, seconds(call), 2e-12 * rows * n * k, "TOPS");
  };
  time("Tilefold W8A8", Format::int8, Format::int8);
  time("Tilefold MXFP4 x int8", Format::int8, Format::mxfp4);
  time("Tilefold Student-t MXFP4", Format::int8, Format::mxfp4, Texture::student);
  time("Tilefold MXFP4 x precise", Format::bfloat16, Format::mxfp4);
}

/// The rate counts the weights of the experts that a call uses. Each call has a routing of its own,
/// so that they do not stay in the cache.
void time_layer() {
  constexpr Index experts = 32;
  constexpr Index top_k = 4;
  constexpr Index size = 2880;
  const cuda::Experts layer(weights(Format::mxfp4, experts, 2 * size, size),
                            weights(Format::mxfp4, experts, size, size),
                            {.activation = ActivationKind::swiglu_clamped});
  std::minstd_rand random;
  std::vector<std::int32_t> deck(experts);
  std::iota(deck.begin(), deck.end(), 0);
  for (const Index tokens : {1, 4, 16}) {
    const std::size_t slots = tokens * top_k;
    std::vector<std::int32_t> ids;
    double used = 0;
    for (Index call = 0; call < calls_per_graph; ++call) {
      std::vector<bool> seen(experts);
      for (Index token = 0; token < tokens; ++token) {
        std::shuffle(deck.begin(), deck.end(), random);
        for (Index i = 0; i < top_k; ++i) seen[ids.emplace_back(deck[i])] = true;
      }
      used += double(std::count(seen.begin(), seen.end(), true)) / calls_per_graph;
    }
    const Buffer all_ids("timings", ids, test_stream());
    const Buffer shares("timings", std::vector(slots, 1.0F / top_k), test_stream());
    const DeviceTensor x = on_device(operand(Format::bfloat16, tokens, size));
    const DeviceTensor out = on_device(Tensor(Format::bfloat16, {tokens, size}));
    const Buffer workspace("timings", Index(layer.workspace_size(tokens, top_k)));
    const double time = seconds([&](Index call) {
      const Routing routing{{all_ids.data<std::int32_t>() + call * slots, slots},
                            {shares.data<float>(), slots},
                            top_k};
      layer(x.view(), routing, out.view(), using_workspace(workspace));
    });
    report("gpt-oss-20b layer, T = " + std::to_string(tokens), "Tilefold MXFP4 x precise", time,
           1e-9 * used * 3 * size * size * 17 / 32, "GB/s");
  }
}

}  // namespace
}  // namespace tilefold::test

int main() try {
  using namespace tilefold::test;
  tilefold::cuda::initialize();
  time_copy();
  time_products("dense 4096 x 4096 x 7168", 1, 4096, 4096, 7168);
  time_products("grouped 8 x 4096 x 4096 x 7168", 8, 4096, 4096, 7168);
  time_layer();
  time_cublas("dense 4096 x 4096 x 7168", 4096, 4096, 7168);
  time_cublas("ceiling: 8192 x 8192 x 8192", 8192, 8192, 8192);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
