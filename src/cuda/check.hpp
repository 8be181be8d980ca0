// The checks that the CPU has no need of. They follow those of src/ops.
#pragma once

#include <optional>

#include "cuda/device.hpp"

namespace tilefold::detail::gpu {

/// These refuse any format that the kernels were not written for.
void check_format(const char* op, const char* name, const View& view);
void check_input_format(const char* op, InputFormat format);

/// That kernels can use the arguments of one call: each is on the current device, and its elements
/// are aligned to their size.
class DeviceCheck {
 public:
  /// Initializes the device if need be, reports a bad list of an earlier call, and checks the
  /// memory of the context.
  DeviceCheck(const char* op, const cuda::Context& context);

  void weights(const cuda::PackedWeights& w) const;
  void view(const char* name, const std::optional<View>& given) const;

  template <typename T>
  void list(const char* name, std::span<T> items) const {
    array(name, items.data(), std::ssize(items), sizeof(T));
  }

 private:
  void array(const char* name, const void* data, Index count, Index item_size) const;

  const char* op_;
  const Device& device_;
  bool capturing_;
};

}  // namespace tilefold::detail::gpu
