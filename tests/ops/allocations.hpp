// Watches and disturbs the heap, by standing in for the C library's allocation functions.
#pragma once

#include <cstdint>
#include <optional>

namespace tilefold::test {

/// The heap allocations that this thread has made, or nothing in a build that cannot count them.
std::optional<std::int64_t> allocation_count();

/// Lets `count` more allocations of this thread succeed, and refuses the next. -1 refuses none.
void fail_allocation_after(std::int64_t count);

/// The bytes in use on the heap, or 0 in a build that cannot count them.
std::int64_t heap_bytes();

}  // namespace tilefold::test
