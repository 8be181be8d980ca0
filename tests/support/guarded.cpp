#include "tests/support/guarded.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <new>

namespace tilefold::test {

std::shared_ptr<std::byte> map_pages(std::size_t size) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();  // NOLINT(performance-no-int-to-ptr)
  return {static_cast<std::byte*>(pages), [size](std::byte* first) { munmap(first, size); }};
}

Guarded::Guarded(std::size_t size, Edge edge, std::byte fill) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t usable = (size + page - 1) / page * page;
  pages_ = map_pages(usable + 2 * page);
  std::byte* first = pages_.get() + page;
  if (mprotect(pages_.get(), page, PROT_NONE) != 0 ||
      mprotect(first + usable, page, PROT_NONE) != 0) {
    throw std::bad_alloc();
  }
  bytes_ = {edge == Edge::front ? first : first + usable - size, size};
  std::memset(bytes_.data(), std::to_integer<int>(fill), size);
}

}  // namespace tilefold::test
