// Runs the kernels of cuda/kernels on the device.
#include <climits>

#include "cuda/hopper/status.hpp"
#include "cuda/kernels/kernel.hpp"

namespace tilefold::detail::gpu {

template <int Threads>
struct ThreadBlock {
  class Mma {
   public:
    __device__ void add(int, const Fragments& f) {
      asm volatile(
          "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+r"(sums_[0]), "+r"(sums_[1]), "+r"(sums_[2]), "+r"(sums_[3])
          : "r"(f.a[0]), "r"(f.a[1]), "r"(f.a[2]), "r"(f.a[3]), "r"(f.b[0]), "r"(f.b[1]));
    }

    __device__ std::int32_t sum(int, int index) const { return sums_[index]; }

   private:
    std::int32_t sums_[4] = {};
  };

  Index index;

  /// The first barrier covers reads of shared memory between the phases.
  template <typename Phase>
  __device__ __forceinline__ void each(const Phase& phase) {
    __syncthreads();
    phase(int(threadIdx.x));
    __syncthreads();
  }

  template <typename Phase>
  __device__ __forceinline__ std::uint32_t max(const Phase& phase) {
    __shared__ std::uint32_t of_warps[Threads / warp_size];
    each([&](int thread) {
      const std::uint32_t of_warp = __reduce_max_sync(~0U, std::uint32_t{phase(thread)});
      if (thread % warp_size == 0) of_warps[thread / warp_size] = of_warp;
    });
    std::uint32_t result = 0;
    for (const std::uint32_t of_warp : of_warps) result = greater(result, of_warp);
    return result;
  }
};

/// The blocks that must fit on a multiprocessor, or 0 to leave that to the compiler, which would
/// make these spill.
template <typename Body>
constexpr int resident_blocks =
    std::is_same_v<Body, CombineSlots> || std::is_same_v<Body, ConvertRows> ||
            std::is_same_v<Body, DirectSums> || std::is_same_v<Body, PrepareOperands> ||
            std::is_same_v<Body, SortAndConvert>
        ? 3
        : 0;
template <Format F>
constexpr int resident_blocks<NarrowWithSequel<F, true>> = 3;

template <typename Body>
__global__ void __launch_bounds__(Body::threads, resident_blocks<Body>)
    run_blocks(const __grid_constant__ Body body, Index first_block) {
  __shared__ typename Body::Shared shared;
  ThreadBlock<Body::threads> block{first_block + blockIdx.x};
  body(block, shared);
}

template <typename Body>
void launch_blocks(const Body& body, cuda::Stream stream) {
  cudaLaunchConfig_t config{};
  config.blockDim = dim3(Body::threads);
  config.stream = stream;
  for (Index first = 0; first < body.blocks(); first += INT_MAX) {
    config.gridDim = dim3(unsigned(std::min<Index>(body.blocks() - first, INT_MAX)));
    require_success(cudaLaunchKernelEx(&config, run_blocks<Body>, body, first), "launch a kernel");
  }
}

void launch(const Kernel& kernel, cuda::Stream stream) {
  std::visit([stream](const auto& body) { launch_blocks(body, stream); }, kernel);
}

}  // namespace tilefold::detail::gpu
