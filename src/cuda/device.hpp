// All that the back end asks of CUDA, apart from launches. src/cuda/hopper defines these functions
// with the CUDA runtime, and tests/cuda defines them again on the host. Failures are DeviceErrors.
#pragma once

#include <string>

#include "support/arithmetic.hpp"
#include "tilefold/cuda.hpp"

namespace tilefold::detail::gpu {

struct Device {
  int ordinal = 0;
  std::string name;
  /// The compute capability, as in 90.
  int capability = 0;
  Index multiprocessors = 0;
  Index memory = 0;
  /// The status word of the calls that bring none. It is host memory, so reading it takes no wait.
  cuda::Status* status = nullptr;
};

/// The current device, or -1 and the driver's reason.
int current_device(std::string& why_none);
Device describe_device(int ordinal);
Index free_memory();

/// These return null if there is too little memory.
void* allocate(Index bytes);
void* allocate_in_order(Index bytes, cuda::Stream stream);
void release(void* memory) noexcept;
void release_in_order(void* memory, cuda::Stream stream) noexcept;
/// What is released in order stays mapped for the next allocation, until this is called.
void release_kept_memory();

/// A word that says `ok`, which kernels and the host both reach at this address. It is never freed.
cuda::Status* allocate_status();

/// Copies in any direction, after the stream's earlier work, and waits.
void copy(void* to, const void* from, Index bytes, cuda::Stream stream);

void wait(cuda::Stream stream);

enum class Residence : std::uint8_t {
  host,        ///< Kernels cannot read it.
  accessible,  ///< On the current device, managed, or mapped for the device.
  other_device,
};

Residence residence(const void* address);
bool is_capturing(cuda::Stream stream);

}  // namespace tilefold::detail::gpu
