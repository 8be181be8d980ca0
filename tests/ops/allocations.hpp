// Counts heap allocations by standing in for the C library's allocator.
#pragma once

#include <cstdint>
#include <optional>

namespace tilefold::test {

/// The calling thread's allocations so far. Empty under a sanitizer, which has its own allocator,
/// and without glibc.
std::optional<std::int64_t> allocation_count();

}  // namespace tilefold::test
