#pragma once

#include "cuda/device.hpp"

namespace tilefold::detail::gpu {

/// The current device, which has passed its self-check, just now if need be.
const Device& ready_device(const char* op, cuda::Stream stream);

/// Runs each kind of kernel, and describes the first result that is not the CPU's.
std::string self_check(const Device& device, cuda::Stream stream);

/// For a call that waits for the stream.
void refuse_capture(const char* op, cuda::Stream stream);

/// Throws, once, if a kernel has written to the device's own status word.
void report_earlier_fault(const char* op, const Device& device);

}  // namespace tilefold::detail::gpu
