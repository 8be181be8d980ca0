#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace tilefold::detail {

/// Uninitialized memory on cache-line boundaries. A large allocation asks for huge pages and is
/// left untouched, so that each page lands near the thread that first writes it.
class Pages {
 public:
  Pages() = default;
  explicit Pages(std::size_t size);

  std::byte* data() const { return memory_.get(); }
  std::size_t size() const { return memory_ ? memory_.get_deleter().size : 0; }
  std::span<std::byte> bytes() const { return {data(), size()}; }

 private:
  struct Release {
    std::size_t size;
    void operator()(std::byte* memory) const;
  };

  std::unique_ptr<std::byte, Release> memory_;
};

}  // namespace tilefold::detail
