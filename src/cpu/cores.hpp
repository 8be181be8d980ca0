// How many cores this process can keep busy, and which its workers are on.
#pragma once

#include <atomic>
#include <string>
#include <vector>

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

/// The core that each worker of a team was last seen on. Beside a busy process, Linux often puts
/// two of them on one core, where the host's barriers then spin for whole time slices.
class Seats {
 public:
  /// Unless the workers `may_move`, it only notes where they are.
  Seats(Index workers, bool may_move);

  /// Forgets them all, since a run may have fewer threads than the last, or other ranks for them.
  void clear();
  /// Notes the calling thread's core, and returns it.
  int note(Index worker);
  /// The same, but if another worker has that core, the thread first moves to any that it may use
  /// and no worker has. Its affinity ends up as it was.
  int take(Index worker);

 private:
  static constexpr int none = -1;

  std::vector<std::atomic<int>> cores_;
  bool may_move_;
};

}  // namespace tilefold::detail
