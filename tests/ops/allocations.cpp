#include "tests/ops/allocations.hpp"

#include <cstdlib>

#if defined(__GLIBC__) && !defined(TILEFOLD_SANITIZED)

#include <malloc.h>

namespace {

thread_local std::int64_t allocations = 0;
thread_local std::int64_t doomed_allocation = -1;

bool may_allocate() { return allocations++ != doomed_allocation; }

}  // namespace

extern "C" {

void* __libc_malloc(std::size_t size);
void* __libc_calloc(std::size_t count, std::size_t size);
void* __libc_memalign(std::size_t alignment, std::size_t size);

void* malloc(std::size_t size) noexcept { return may_allocate() ? __libc_malloc(size) : nullptr; }

void* calloc(std::size_t count, std::size_t size) noexcept {
  return may_allocate() ? __libc_calloc(count, size) : nullptr;
}

void* aligned_alloc(std::size_t alignment, std::size_t size) noexcept {
  return may_allocate() ? __libc_memalign(alignment, size) : nullptr;
}
}

std::optional<std::int64_t> tilefold::test::allocation_count() { return allocations; }

void tilefold::test::fail_allocation_after(std::int64_t count) {
  doomed_allocation = count < 0 ? -1 : allocations + count;
}

std::int64_t tilefold::test::heap_bytes() {
  const auto info = mallinfo2();
  return static_cast<std::int64_t>(info.uordblks + info.hblkhd);
}

#else

std::optional<std::int64_t> tilefold::test::allocation_count() { return std::nullopt; }
void tilefold::test::fail_allocation_after(std::int64_t /*count*/) {}
std::int64_t tilefold::test::heap_bytes() { return 0; }

#endif
