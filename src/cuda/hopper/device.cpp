#include "cuda/device.hpp"

#include <map>
#include <mutex>

#include "cuda/hopper/status.hpp"

namespace tilefold::detail::gpu {
namespace {

void* allocated(cudaError_t status, void* memory) {
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return nullptr;
  }
  require_success(status, "allocate memory");
  return memory;
}

/// Tilefold's own pool on the current device. A device's default pool unmaps what is free at every
/// synchronization, and its settings are the host's. The self-check is the first to ask, so no pool
/// is made during capture.
cudaMemPool_t own_pool() {
  static std::mutex mutex;
  static std::map<int, cudaMemPool_t> pools;
  int ordinal = 0;
  require_success(cudaGetDevice(&ordinal), "find the current device");
  const std::lock_guard lock(mutex);
  cudaMemPool_t& pool = pools[ordinal];
  if (pool != nullptr) return pool;
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = ordinal;
  cudaMemPool_t made = nullptr;
  require_success(cudaMemPoolCreate(&made, &properties), "make a memory pool");
  std::uint64_t everything = UINT64_MAX;
  require_success(cudaMemPoolSetAttribute(made, cudaMemPoolAttrReleaseThreshold, &everything),
                  "make a memory pool keep its memory");
  return pool = made;
}

}  // namespace

int current_device(std::string& why_none) {
  int ordinal = -1;
  const cudaError_t status = cudaGetDevice(&ordinal);
  if (status == cudaSuccess) return ordinal;
  cudaGetLastError();
  why_none = cudaGetErrorString(status);
  return -1;
}

Device describe_device(int ordinal) {
  cudaDeviceProp properties{};
  require_success(cudaGetDeviceProperties(&properties, ordinal), "describe the device");
  return {ordinal, properties.name, 10 * properties.major + properties.minor,
          properties.multiProcessorCount, Index(properties.totalGlobalMem)};
}

Index free_memory() {
  std::size_t available = 0;
  std::size_t total = 0;
  if (cudaMemGetInfo(&available, &total) != cudaSuccess) cudaGetLastError();
  return Index(available);
}

void* allocate(Index bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  return allocated(status, memory);
}

void* allocate_in_order(Index bytes, cuda::Stream stream) {
  void* memory = nullptr;
  const cudaError_t status = cudaMallocFromPoolAsync(&memory, bytes, own_pool(), stream);
  return allocated(status, memory);
}

void release(void* memory) noexcept {
  // A garbage collector may free weights while the thread captures a graph.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  if (cudaFree(memory) != cudaSuccess) cudaGetLastError();
  cudaThreadExchangeStreamCaptureMode(&mode);
}

void release_in_order(void* memory, cuda::Stream stream) noexcept {
  if (cudaFreeAsync(memory, stream) != cudaSuccess) cudaGetLastError();
}

void release_kept_memory() {
  require_success(cudaMemPoolTrimTo(own_pool(), 0), "release the memory of a pool");
}

cuda::Status* allocate_status() {
  void* memory = nullptr;
  require_success(
      cudaHostAlloc(&memory, sizeof(cuda::Status), cudaHostAllocMapped | cudaHostAllocPortable),
      "allocate mapped host memory");
  return new (memory) cuda::Status{cuda::Status::ok};
}

void wait(cuda::Stream stream) {
  require_success(cudaStreamSynchronize(stream), "finish the stream's work");
}

void copy(void* to, const void* from, Index bytes, cuda::Stream stream) {
  if (bytes == 0) return;
  require_success(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copy memory");
  wait(stream);
}

Residence residence(const void* address) {
  cudaPointerAttributes attributes{};
  require_success(cudaPointerGetAttributes(&attributes, address), "look up an address");
  if (attributes.type == cudaMemoryTypeDevice) {
    int ordinal = 0;
    require_success(cudaGetDevice(&ordinal), "find the current device");
    return attributes.device == ordinal ? Residence::accessible : Residence::other_device;
  }
  const bool mapped =
      attributes.type != cudaMemoryTypeUnregistered && attributes.devicePointer == address;
  return mapped ? Residence::accessible : Residence::host;
}

bool is_capturing(cuda::Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  require_success(cudaStreamIsCapturing(stream, &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace tilefold::detail::gpu
