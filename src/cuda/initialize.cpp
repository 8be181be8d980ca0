#include "cuda/initialize.hpp"

#include <atomic>
#include <map>
#include <mutex>

#include "support/fail.hpp"

namespace tilefold {
namespace detail::gpu {
namespace {

/// Code for sm_90a runs on no other architecture, not even a later one.
constexpr int hopper = 90;

struct Examined {
  Device device;
  /// Why it must not be used, or nothing. This is final, since a race may not show a second time.
  std::string fault = {};
};

std::string find_fault(const Device& device, cuda::Stream stream) {
  if (device.capability != hopper) {
    return "has compute capability " + std::to_string(device.capability / 10) + "." +
           std::to_string(device.capability % 10) + ", but the CUDA back end needs Hopper (9.0)";
  }
  const std::string fault = self_check(device, stream);
  release_kept_memory();
  return fault.empty() ? "" : "failed the self-check and will not be used: " + fault;
}

const Examined& examine(const char* op, int ordinal, cuda::Stream stream) {
  // The self-check calls the operators, and so comes here again, while other threads wait.
  static std::recursive_mutex mutex;
  static std::map<int, Examined> devices;
  const std::lock_guard lock(mutex);
  if (const auto known = devices.find(ordinal); known != devices.end()) return known->second;
  if (is_capturing(stream)) fail(op, ": call cuda::initialize before capturing a graph");
  Examined& examined = devices[ordinal];
  try {
    examined.device = describe_device(ordinal);
    examined.device.status = allocate_status();
    examined.fault = find_fault(examined.device, stream);
  } catch (...) {
    devices.erase(ordinal);  // there may be enough memory next time
    throw;
  }
  return examined;
}

}  // namespace

const Device& ready_device(const char* op, cuda::Stream stream) {
  std::string why_none;
  const int ordinal = current_device(why_none);
  if (ordinal < 0) throw cuda::DeviceError(std::string(op) + ": no GPU was found: " + why_none);
  const auto& [device, fault] = examine(op, ordinal, stream);
  if (fault.empty()) return device;
  throw cuda::DeviceError(std::string(op) + ": GPU " + std::to_string(ordinal) + " (" +
                          device.name + ") " + fault);
}

void report_earlier_fault(const char* op, const Device& device) {
  const std::atomic_ref word(*device.status);
  if (word.load() == cuda::Status::ok) return;
  const cuda::Status fault = word.exchange(cuda::Status::ok);
  if (fault == cuda::Status::ok) return;  // Another thread reports it.
  fail(op, ": an earlier call on GPU ", device.ordinal, " had ",
       fault == cuda::Status::bad_groups ? "a bad group list" : "an expert id out of range",
       ", and its output is NaN, or zero if it is int32");
}

void refuse_capture(const char* op, cuda::Stream stream) {
  if (is_capturing(stream)) fail(op, ": this waits for the GPU, so a graph cannot capture it");
}

}  // namespace detail::gpu

void cuda::initialize() { detail::gpu::ready_device("initialize", nullptr); }

void cuda::check_status(Stream stream) {
  constexpr const char* op = "check_status";
  const detail::gpu::Device& device = detail::gpu::ready_device(op, stream);
  detail::gpu::refuse_capture(op, stream);
  detail::gpu::wait(stream);
  detail::gpu::report_earlier_fault(op, device);
}

void cuda::release_workspace() {
  detail::gpu::ready_device("release_workspace", nullptr);
  detail::gpu::release_kept_memory();
}

}  // namespace tilefold
