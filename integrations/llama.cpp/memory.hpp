// The system's memory and mappings, as the weights need them.
#pragma once

#include <cstddef>
#include <memory>

namespace tilefold::ggml {

struct Unmap {
  std::size_t size;
  void operator()(std::byte* address) const;
};
using Mapping = std::unique_ptr<std::byte, Unmap>;

/// Zeros, or null if the machine or the container could not fill that much. The kernel alone would
/// promise more, and kill the process later.
Mapping reserve(std::size_t size);

/// Replaces the whole pages in a range of a Mapping with fresh ones.
bool renew(void* data, std::size_t size, bool accessible);

/// A second mapping of bytes in a mapped file, which takes no memory until it is read.
class FileBytes {
 public:
  FileBytes() = default;

  /// Stays empty unless the bytes are in a shared mapping, which alone can be duplicated. If they
  /// are, their pages leave the first mapping too, so that the model is not resident twice.
  FileBytes(const void* data, std::size_t size);

  const std::byte* data() const { return mapping_ ? mapping_.get() + offset_ : nullptr; }

 private:
  std::size_t offset_ = 0;
  Mapping mapping_;
};

}  // namespace tilefold::ggml
