// OpenMP's threads, which Tilefold shares with its host.
#pragma once

#include "support/arithmetic.hpp"
#include "support/function_ref.hpp"

namespace tilefold::detail {

/// OpenMP's count for the calling thread if the host has chosen one, and otherwise no more than the
/// process can keep busy.
int openmp_threads();

/// Calls `task(0)` to `task(count - 1)`, which must not throw, on a team of up to `threads`.
void run_on_pool(const char* op, Index threads, Index count, FunctionRef<void(int)> task);

}  // namespace tilefold::detail
