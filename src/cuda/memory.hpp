// Owners of device memory, and copies to and from it.
#pragma once

#include <memory>
#include <vector>

#include "cuda/device.hpp"

namespace tilefold::detail::gpu {

/// Uninitialized memory on the current device.
class Buffer {
 public:
  Buffer() = default;
  /// `op` is who wants it, for the error if there is too little.
  Buffer(const char* op, Index bytes);

  template <typename T>
  Buffer(const char* op, const std::vector<T>& values, cuda::Stream stream)
      : Buffer(op, std::ssize(values) * Index{sizeof(T)}) {
    copy(data(), values.data(), size_, stream);
  }

  template <typename T = std::byte>
  T* data() const {
    return static_cast<T*>(memory_.get());
  }
  Index size() const { return size_; }

 private:
  struct Release {
    void operator()(void* memory) const { release(memory); }
  };

  std::unique_ptr<void, Release> memory_;
  Index size_ = 0;
};

[[noreturn]] void fail_for_memory(const char* op, Index bytes);

/// A view with memory of its own on the device. Both copies keep the strides, gaps and all.
class DeviceTensor {
 public:
  DeviceTensor(const char* op, const View& host, cuda::Stream stream);

  const MutableView& view() const { return view_; }

  /// Copies back to a view with the layout that this was made from.
  void read(const MutableView& host, cuda::Stream stream) const;

 private:
  Buffer data_;
  Buffer scales_;
  MutableView view_;
};

/// A view that the host can read: the same one, or a copy of one that is on a device.
class HostView {
 public:
  HostView(const View& view, cuda::Stream stream);

  const View& view() const { return view_; }

 private:
  std::vector<std::byte> data_;
  std::vector<std::byte> scales_;
  View view_;
};

}  // namespace tilefold::detail::gpu
