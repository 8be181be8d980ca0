// Memory that shows mistakes: it lies between pages that fault when touched, and starts out filled
// with a byte that reads as a huge number in every format.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace tilefold::test {

inline constexpr std::byte poison{0x7B};

/// Zero-filled address space that takes memory only where it is touched.
std::shared_ptr<std::byte> map_pages(std::size_t size);

/// Copies share their bytes.
class Guarded {
 public:
  /// The end of the buffer that touches a guard page.
  enum class Edge : bool { back, front };

  explicit Guarded(std::size_t size = 0, Edge edge = Edge::back, std::byte fill = poison);

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::shared_ptr<std::byte> pages_;
  std::span<std::byte> bytes_;
};

}  // namespace tilefold::test
