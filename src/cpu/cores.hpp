// How many cores this process can keep busy.
#pragma once

#include <string>

#include "support/arithmetic.hpp"

namespace tilefold::detail {

/// The process's share of its machine or container: the lower of the cgroups' CPU quota, rounded
/// up, and the cores of its cpuset, divided among `ranks` processes. `root` stands before every
/// path.
Index core_allowance(Index ranks, const std::string& root = "");

/// The processes that an MPI launcher has started on this machine, or 1.
Index ranks_on_this_machine();

/// The lower of that allowance, which is read once, and the calling thread's affinity, which is
/// read again after a few milliseconds.
Index usable_cores();

}  // namespace tilefold::detail
