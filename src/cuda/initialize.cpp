#include "cuda/initialize.hpp"

#include <map>
#include <mutex>

#include "support/fail.hpp"

namespace tilefold {
namespace detail::gpu {
namespace {

/// Code for sm_90a runs on no other architecture, not even a later one.
constexpr int hopper = 90;

[[noreturn]] void refuse_device(const char* op, const Device& device, const std::string& why) {
  throw cuda::DeviceError(std::string(op) + ": GPU " + std::to_string(device.ordinal) + " (" +
                          device.name + ") " + why);
}

void examine(const char* op, const Device& device, cuda::Stream stream) {
  if (device.capability != hopper) {
    refuse_device(op, device,
                  "has compute capability " + std::to_string(device.capability / 10) + "." +
                      std::to_string(device.capability % 10) +
                      ", but the CUDA back end needs Hopper (9.0)");
  }
  if (const std::string fault = self_check(device, stream); !fault.empty()) {
    refuse_device(op, device, "failed the self-check and will not be used: " + fault);
  }
}

}  // namespace

const Device& ready_device(const char* op, cuda::Stream stream) {
  std::string why_none;
  const int ordinal = current_device(why_none);
  if (ordinal < 0) throw cuda::DeviceError(std::string(op) + ": no GPU was found: " + why_none);

  // The self-check calls the operators, and so comes here again, while other threads wait.
  static std::recursive_mutex mutex;
  static std::map<int, Device> devices;
  const std::lock_guard lock(mutex);
  if (const auto known = devices.find(ordinal); known != devices.end()) return known->second;
  if (is_capturing(stream)) fail(op, ": call cuda::initialize before capturing a graph");
  const Device& device = devices.emplace(ordinal, describe_device(ordinal)).first->second;
  try {
    examine(op, device, stream);
  } catch (...) {
    devices.erase(ordinal);
    throw;
  }
  return device;
}

void refuse_capture(const char* op, cuda::Stream stream) {
  if (is_capturing(stream)) fail(op, ": this waits for the GPU, so a graph cannot capture it");
}

}  // namespace detail::gpu

void cuda::initialize() { detail::gpu::ready_device("initialize", nullptr); }

}  // namespace tilefold
