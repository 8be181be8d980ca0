#include "cpu/cores.hpp"

#include <omp.h>
#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <fstream>

#include "tilefold/runtime.hpp"

namespace tilefold::detail {
namespace {

constexpr Index no_limit = INT32_MAX;

/// The folders of the process's cgroups and of all above them, in version 2 and in the hierarchy of
/// version 1 that has `controller`. A container may see only the topmost.
std::vector<std::string> cgroup_folders(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream lines(root + "/proc/self/cgroup");
  std::string number;
  std::string controllers;
  std::string path;
  while (std::getline(lines, number, ':') && std::getline(lines, controllers, ':') &&
         std::getline(lines, path)) {
    std::string mount = root + "/sys/fs/cgroup";
    if (!controllers.empty()) {
      if (("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
      mount += "/" + controller;
    }
    for (path += '/'; path.find('/') != std::string::npos;) {
      path.erase(path.rfind('/'));
      folders.push_back(mount + path);
    }
  }
  return folders;
}

/// Where there is none, version 2 has "max" and version 1 has -1.
Index cpu_quota(const std::string& folder) {
  Index quota = 0;
  Index period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? divide_up(quota, period) : no_limit;
}

/// Of a file such as "0-3,8".
Index listed_cores(const std::string& path) {
  std::ifstream list(path);
  Index count = 0;
  for (Index first = 0; list >> first; list.ignore()) {
    Index last = first;
    if (list.peek() == '-') list.ignore() >> last;
    count += last - first + 1;
  }
  return count > 0 ? count : no_limit;
}

/// The calling thread's, or no core if the system does not tell.
struct Affinity {
  Affinity() { sched_getaffinity(0, sizeof sets, sets); }

  Index count() const { return CPU_COUNT_S(sizeof sets, sets); }
  void remove(int core) { CPU_CLR_S(core, sizeof sets, sets); }
  bool operator==(const Affinity& other) const {
    return CPU_EQUAL_S(sizeof sets, sets, other.sets);
  }
  void apply() const { sched_setaffinity(0, sizeof sets, sets); }

  cpu_set_t sets[2 * max_threads / CPU_SETSIZE] = {};
};

Index cores_in_affinity() {
  // Where OpenMP binds its threads, it has bound the caller to one place among them.
  if (omp_get_proc_bind() != omp_proc_bind_false) return omp_get_num_procs();
  const Index count = Affinity().count();
  return count > 0 ? count : no_limit;
}

}  // namespace

Index core_allowance(Index ranks, const std::string& root) {
  Index cores = listed_cores(root + "/sys/devices/system/cpu/online");
  for (const std::string& folder : cgroup_folders(root, "cpu")) {
    cores = std::min(cores, cpu_quota(folder));
  }
  for (const std::string& folder : cgroup_folders(root, "cpuset")) {
    cores = std::min({cores, listed_cores(folder + "/cpuset.cpus.effective"),
                      listed_cores(folder + "/cpuset.effective_cpus")});
  }
  return std::max<Index>(cores / ranks, 1);
}

Index ranks_on_this_machine() {
  // Open MPI; MPICH and Intel MPI; MVAPICH.
  for (const char* name :
       {"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE"}) {
    if (const char* value = std::getenv(name)) {
      return std::max<Index>(std::strtol(value, nullptr, 10), 1);
    }
  }
  return 1;
}

Index usable_cores() {
  static const Index allowance = core_allowance(ranks_on_this_machine());
  // A system call would show in the time of a small matmul. This clock needs none, and moves only
  // at the kernel's ticks.
  thread_local timespec checked{};
  thread_local Index cores = 1;
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  if (now.tv_nsec != checked.tv_nsec || now.tv_sec != checked.tv_sec) {
    checked = now;
    cores = std::min(allowance, cores_in_affinity());
  }
  return cores;
}

Seats::Seats(Index workers, bool may_move) : cores_(workers), may_move_(may_move) { clear(); }

void Seats::clear() {
  for (std::atomic<int>& core : cores_) core.store(none, std::memory_order_relaxed);
}

int Seats::note(Index worker) {
  const int core = sched_getcpu();
  if (cores_[worker] != core) cores_[worker].store(core, std::memory_order_relaxed);
  return core;
}

int Seats::take(Index worker) {
  const int core = note(worker);
  if (!may_move_ || core == none ||
      std::ranges::count(cores_, core, [](const auto& each) { return each.load(); }) < 2)
    return core;
  const Affinity allowed;
  Affinity unused = allowed;
  for (const int taken : cores_) {
    if (taken != none) unused.remove(taken);
  }
  if (unused.count() == 0) return core;
  // Or else the other worker, who gets this core at once, would leave it too.
  cores_[worker] = none;
  unused.apply();
  const int reached = note(worker);
  // Someone else may have set the affinity meanwhile.
  if (Affinity() == unused) allowed.apply();
  return reached;
}

}  // namespace tilefold::detail
