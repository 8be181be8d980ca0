// What only the CUDA runtime can show.
#include "cuda/hopper/status.hpp"
#include "tests/cuda/harness.hpp"

namespace tilefold::test {
namespace {

using detail::gpu::require_success;

std::uint64_t default_pools(cudaMemPoolAttr attribute) {
  int device = 0;
  cudaMemPool_t pool = nullptr;
  std::uint64_t value = 0;
  require_success(cudaGetDevice(&device), "find the device");
  require_success(cudaDeviceGetMemPool(&pool, device), "find its pool");
  require_success(cudaMemPoolGetAttribute(pool, attribute, &value), "ask the pool");
  return value;
}

TEST_F(Gpu, ScratchStaysMappedAndTheHostsPoolIsLeftAlone) {
  constexpr std::int64_t size = std::int64_t{1} << 30;
  const auto free_after_waiting = [] {
    require_success(cudaDeviceSynchronize(), "wait");
    return detail::gpu::free_memory();
  };
  detail::gpu::release_in_order(detail::gpu::allocate_in_order(size, test_stream()), test_stream());
  const std::int64_t while_kept = free_after_waiting();
  cuda::release_workspace();
  EXPECT_GT(free_after_waiting() - while_kept, size / 2);
  EXPECT_EQ(default_pools(cudaMemPoolAttrReleaseThreshold), 0U);
  EXPECT_EQ(default_pools(cudaMemPoolAttrReservedMemHigh), 0U);
}

}  // namespace
}  // namespace tilefold::test
