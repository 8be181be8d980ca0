#include "memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <limits>
#include <string>

namespace tilefold::ggml {
namespace {

std::size_t page_size() { return std::size_t(sysconf(_SC_PAGESIZE)); }

Mapping own(void* address, std::size_t size) {
  return {address == MAP_FAILED ? nullptr : static_cast<std::byte*>(address), {size}};
}

std::size_t available_memory() {
  std::size_t memory = std::numeric_limits<std::size_t>::max() / 2;
  std::size_t swap = 0;
  std::ifstream machine("/proc/meminfo");
  std::string key;
  for (std::size_t kib = 0; machine >> key >> kib; machine.ignore(16, '\n')) {
    if (key == "MemAvailable:") memory = kib << 10;
    if (key == "SwapFree:") swap = kib << 10;
  }
  if (std::size_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit)
    memory = std::min(memory, limit);
  return memory + swap;
}

}  // namespace

void Unmap::operator()(std::byte* address) const { munmap(address, size); }

Mapping reserve(std::size_t size) {
  if (size > available_memory()) return {};
  return own(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), size);
}

bool renew(void* data, std::size_t size, bool accessible) {
  const std::size_t skip = -reinterpret_cast<std::uintptr_t>(data) % page_size();
  return size < skip + page_size() ||
         mmap(static_cast<std::byte*>(data) + skip, (size - skip) / page_size() * page_size(),
              accessible ? PROT_READ | PROT_WRITE : PROT_NONE,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
}

FileBytes::FileBytes(const void* data, std::size_t size)
    : offset_(reinterpret_cast<std::uintptr_t>(data) % page_size()) {
  void* first = const_cast<std::byte*>(static_cast<const std::byte*>(data) - offset_);
  mapping_ = own(mremap(first, 0, offset_ + size, MREMAP_MAYMOVE), offset_ + size);
  if (!mapping_) return;
  // Different advice sets the range apart, or a fault on a neighbour would map it in again.
  madvise(first, offset_ + size, MADV_RANDOM);
  madvise(first, offset_ + size, MADV_DONTNEED);
}

}  // namespace tilefold::ggml
