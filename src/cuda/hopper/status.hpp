#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "tilefold/cuda.hpp"

namespace tilefold::detail::gpu {

inline void require_success(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the caller's next CUDA call would be blamed
  throw cuda::DeviceError(std::string("CUDA failed to ") + action + ": " +
                          cudaGetErrorString(status));
}

}  // namespace tilefold::detail::gpu
