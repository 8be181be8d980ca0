#include "cpu/kernel/kernel.hpp"

namespace tilefold::detail {

KernelChoice choose_kernel(const Kernels& kernels, const Path& path, Format stored, Index rows) {
  if (suits_amx(kernels, path, rows)) return amx_kernel(path);
  switch (path.engine) {
    case Engine::int8:
      if (path.exact_mx()) return mx_kernel(kernels, path);
      if (!is_scaled_step(path.segment())) return int8_kernel(kernels);
      return scaled_kernel(kernels, path, stored);
    case Engine::mxfp4:
      return mx_kernel(kernels, path);
    case Engine::scaled:
      return scaled_kernel(kernels, path, stored);
    case Engine::bfloat16:
    case Engine::float32:
      return float_kernel(kernels, path);
  }
  __builtin_unreachable();
}

}  // namespace tilefold::detail
