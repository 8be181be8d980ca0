// Asks for memory long before it is used. None of this faults, whatever the addresses.
#pragma once

#include <cstdint>

#include "support/arithmetic.hpp"

namespace tilefold::detail {

/// Lines that will be written are also taken away from the other cores.
inline void fetch_lines(Range addresses, bool to_write = false) {
  for (Index at = addresses.begin & -cache_line; at < addresses.end; at += cache_line) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie outside any object.
    const auto* line = reinterpret_cast<const char*>(at);
#ifdef __x86_64__
    // Compilers do not assume this instruction, although processors without it ignore it.
    if (to_write) {
      asm volatile("prefetchw (%0)" : : "r"(line));
      continue;
    }
#endif
    to_write ? __builtin_prefetch(line, 1) : __builtin_prefetch(line);
    asm volatile("");  // or GCC drops a loop that has no effect that it knows of
  }
}

template <typename T>
Range addresses_of(const T* first, Index count = 1) {
  const auto address = reinterpret_cast<std::intptr_t>(first);
  return {address, address + count * Index{sizeof(T)}};
}

}  // namespace tilefold::detail
