// A GPU made of host code. It runs every block and thread of the real kernels, and a plain loop in
// place of CUTLASS's. It is stricter than hardware where it can be: device memory starts poisoned,
// ends at a guard page and faults if the host touches it; shared memory starts poisoned; threads
// and blocks run in a changing order; and a misaligned access, a divergent mma, a tensor map that
// TMA would refuse, or a wait or the use of another stream during capture aborts.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "cuda/device.hpp"

namespace tilefold::test {

struct Emulator {
  /// So little memory that small weights are expanded in several rounds.
  detail::gpu::Device device{0, "emulator", 90, 2, 64 << 20};
  bool present = true;
  /// Whether kernels may use memory that the emulator did not allocate.
  bool shares_host_memory = false;
  /// Makes the stand-in for CUTLASS wrong.
  bool faulty = false;
  /// The launches so far, by the name of the kernel's type.
  std::map<std::string, int> launches = {};
  /// Those of WideProduct that took its unrolled epilogue.
  int unrolled_epilogues = 0;
};

Emulator& emulator();

/// Runs a kernel with device memory unlocked, or records it during capture.
void submit(const std::function<void()>& kernel, cuda::Stream stream);

/// Aborts with a message, as a real GPU would fault.
void require(bool condition, const char* what);

}  // namespace tilefold::test
