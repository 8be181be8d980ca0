// Times cuBLASLt for scripts/gpu-check. It is a program apart, so that the rest run without it.
#include <cublasLt.h>

#include "tests/cuda/timing.hpp"

namespace tilefold::test {
namespace {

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

}  // namespace
}  // namespace tilefold::test

int main() try {
  using namespace tilefold::test;
  for (const Index k : depths) time_cublas(product_name(1, k), side, side, k);
  time_cublas("ceiling: 8192 x 8192 x 8192", 8192, 8192, 8192);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
