#include "tests/ops/allocations.hpp"

#include <cstdlib>

#if defined(__GLIBC__) && !defined(TILEFOLD_SANITIZED)

namespace {
thread_local std::int64_t allocations = 0;
}

extern "C" {

void* __libc_malloc(std::size_t size);
void* __libc_calloc(std::size_t count, std::size_t size);
void* __libc_memalign(std::size_t alignment, std::size_t size);

void* malloc(std::size_t size) noexcept {
  ++allocations;
  return __libc_malloc(size);
}

void* calloc(std::size_t count, std::size_t size) noexcept {
  ++allocations;
  return __libc_calloc(count, size);
}

void* aligned_alloc(std::size_t alignment, std::size_t size) noexcept {
  ++allocations;
  return __libc_memalign(alignment, size);
}
}

std::optional<std::int64_t> tilefold::test::allocation_count() { return allocations; }

#else

std::optional<std::int64_t> tilefold::test::allocation_count() { return std::nullopt; }

#endif
