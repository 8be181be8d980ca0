#include "support/pages.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <new>

#include "support/arithmetic.hpp"

namespace tilefold::detail {
namespace {

constexpr std::size_t huge_page = std::size_t{2} << 20;
constexpr std::align_val_t alignment{cache_line};

/// Maps more than is needed, then trims both ends so that the rest starts on a huge page.
std::byte* map_aligned(std::size_t size) {
  const std::size_t kept = round_up(size, sysconf(_SC_PAGESIZE));
  void* mapping =
      mmap(nullptr, kept + huge_page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(mapping) % huge_page;
  std::byte* memory = static_cast<std::byte*>(mapping) + skipped;
  if (skipped > 0) munmap(mapping, skipped);
  munmap(memory + kept, huge_page - skipped);
#ifdef MADV_HUGEPAGE
  madvise(memory, kept, MADV_HUGEPAGE);
#endif
  return memory;
}

std::byte* allocate(std::size_t size) {
  if (size >= huge_page) return map_aligned(size);
  return static_cast<std::byte*>(::operator new(size, alignment));
}

}  // namespace

Pages::Pages(std::size_t size) : memory_(allocate(size), Release{size}) {}

void Pages::Release::operator()(std::byte* memory) const {
  if (size >= huge_page) {
    munmap(memory, size);
  } else {
    ::operator delete(memory, alignment);
  }
}

}  // namespace tilefold::detail
