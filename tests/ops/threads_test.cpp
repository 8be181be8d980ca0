// The default thread count, and what happens when threads are crowded or cannot start.
#include <omp.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <thread>

#include "cpu/cores.hpp"
#include "cpu/crowding.hpp"
#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

using detail::Crowding;
using detail::Index;
using namespace std::chrono_literals;

/// On a machine of 64 cores that has these files under /sys/fs/cgroup.
Index allowance(const std::string& cgroups, const std::map<std::string, std::string>& files,
                Index ranks = 1) {
  const std::filesystem::path root = ::testing::TempDir() + "cgroups" + std::to_string(getpid());
  const auto put = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << '\n';
  };
  put("proc/self/cgroup", cgroups);
  put("sys/devices/system/cpu/online", "0-63");
  for (const auto& [name, text] : files) put("sys/fs/cgroup/" + name, text);
  const Index cores = detail::core_allowance(ranks, root);
  std::filesystem::remove_all(root);
  return cores;
}

TEST(Threads, TheAllowanceFollowsQuotasAndCpusets) {
  EXPECT_EQ(allowance("", {}), 64);
  EXPECT_EQ(allowance("0::/", {{"cpu.max", "max 100000"}}), 64);
  EXPECT_EQ(allowance("0::/", {{"cpu.max", "250000 100000"}}), 3);
  EXPECT_EQ(allowance("0::/", {{"cpu.max", "1000 100000"}}), 1);
  EXPECT_EQ(allowance("0::/pod/a:b", {{"pod/cpu.max", "400000 100000"},
                                      {"pod/a:b/cpu.max", "800000 100000"},
                                      {"other/cpu.max", "100000 100000"}}),
            4);
  EXPECT_EQ(allowance("0::/", {{"cpuset.cpus.effective", "0-3,8,10-11"}}), 7);

  const std::string version_1 =
      "5:cpuset:/docker/1\n4:cpu,cpuacct:/docker/1\n1:name=systemd:/\n0::/";
  const std::pair<std::string, std::string> period = {"cpu/cpu.cfs_period_us", "50000"};
  EXPECT_EQ(allowance(version_1, {period, {"cpu/cpu.cfs_quota_us", "-1"}}), 64);
  EXPECT_EQ(allowance(version_1, {period, {"cpu/cpu.cfs_quota_us", "100000"}}), 2);
  EXPECT_EQ(allowance(version_1, {{"cpuset/docker/1/cpuset.effective_cpus", "4-9"}}), 6);
}

TEST(Threads, RanksDivideTheAllowance) {
  EXPECT_EQ(allowance("0::/", {}, 3), 21);
  EXPECT_EQ(allowance("0::/", {{"cpu.max", "800000 100000"}}, 4), 2);
  EXPECT_EQ(allowance("0::/", {}, 100), 1);
}

TEST(Threads, AWorkerLeavesAnothersCoreAndKeepsItsAffinity) {
  cpu_set_t before;
  cpu_set_t after;
  ASSERT_EQ(sched_getaffinity(0, sizeof before, &before), 0);
  // One thread plays all the workers, so each arrives on the core of the one before.
  const int cores = CPU_COUNT(&before);
  detail::Seats seats(cores + 1, true);
  std::set<int> taken;
  for (int worker = 0; worker < cores; ++worker) taken.insert(seats.take(worker));
  EXPECT_EQ(std::ssize(taken), cores);
  EXPECT_TRUE(taken.contains(seats.take(cores)));
  ASSERT_EQ(sched_getaffinity(0, sizeof after, &after), 0);
  EXPECT_TRUE(CPU_EQUAL(&before, &after));

  // The seats of an earlier run drive nobody away. If they did, no core would be left to move to.
  seats.clear();
  taken.clear();
  for (int worker = cores; worker > 0; --worker) taken.insert(seats.take(worker));
  EXPECT_EQ(std::ssize(taken), cores);
}

TEST(Threads, TheDefaultFollowsTheAffinity) {
  for (const char* name : {"TILEFOLD_THREADS", "OMP_NUM_THREADS", "OMP_PROC_BIND", "OMP_PLACES"}) {
    if (std::getenv(name) != nullptr) GTEST_SKIP() << name << " is set";
  }
  const int usual = threads();
  cpu_set_t all;
  cpu_set_t one{};
  ASSERT_EQ(sched_getaffinity(0, sizeof all, &all), 0);
  CPU_SET(sched_getcpu(), &one);
  const auto threads_on = [](const cpu_set_t& cores) {
    EXPECT_EQ(sched_setaffinity(0, sizeof cores, &cores), 0);
    std::this_thread::sleep_for(50ms);
    return threads();
  };
  EXPECT_EQ(threads_on(one), 1);
  EXPECT_EQ(threads_on(all), usual);
}

/// Phases on a made-up clock, each of which stalls for a time slice if it has too many threads.
struct CrowdedMachine {
  Index wanted;
  Crowding::Duration work;
  Crowding crowding = {};
  Crowding::Clock::time_point now = {};
  std::set<Index> sizes = {};

  /// The time of many phases, over their time on just the free cores.
  double slowdown(Index free_cores, int stall_every = 1) {
    constexpr int phases = 20000;
    const auto start = now;
    for (int phase = 0; phase < phases; ++phase) {
      const Index size = crowding.threads(wanted);
      const auto begin = now;
      now += work / size + (size > free_cores && phase % stall_every == 0 ? 6ms : 5us);
      if (crowding.times_next()) crowding.record(wanted, wanted, begin, now, work / size);
      sizes.insert(size);
    }
    return (now - start) / (1.0 * phases * (work / free_cores + 5us));
  }
};

TEST(Threads, ACrowdedTeamShrinksAndGrowsBack) {
  for (const auto& [wanted, free_cores] : {std::pair{2, 1}, {64, 16}, {64, 1}}) {
    CrowdedMachine machine{wanted, 200us * free_cores};
    EXPECT_LT(machine.slowdown(free_cores), 1.3) << wanted << " on " << free_cores;
    machine.slowdown(wanted);
    EXPECT_EQ(machine.crowding.threads(wanted), wanted);
  }
}

TEST(Threads, StallsThatCostLessThanTheThreadsSaveChangeNothing) {
  CrowdedMachine long_phases{8, 80ms};
  long_phases.slowdown(1);
  EXPECT_EQ(long_phases.sizes, std::set<Index>{8});
  CrowdedMachine rare_stalls{8, 800us};
  rare_stalls.slowdown(1, 200);
  EXPECT_EQ(rare_stalls.sizes, std::set<Index>{8});
}

TEST(Threads, ThreadsThatCannotStartAreAnError) {
#if defined(TILEFOLD_SANITIZED) || !defined(__x86_64__)
  GTEST_SKIP() << "sanitizers and emulators need the address space";
#endif
  const Trial trial({.m = 300, .n = 500, .k = 600});
  const Array want = trial.run({.threads = 1});
  const auto under_a_limit = [&] {
    const Array out = trial.new_output();
    std::vector<std::byte> workspace(trial.workspace_size({.threads = 400}));
    // There is room for the host's team, but not for another beside it.
    pthread_attr_t usual;
    std::size_t stack = 0;
    pthread_attr_init(&usual);
    pthread_attr_getstacksize(&usual, &stack);
    int hosts = 0;
#pragma omp parallel num_threads(40) reduction(+ : hosts)
    ++hosts;
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const rlimit limit{pages * getpagesize() + 20 * stack, RLIM_INFINITY};
    setrlimit(RLIMIT_AS, &limit);
    trial.call(out, {.threads = hosts, .workspace = workspace});
    const Array refused = trial.new_output();
    try {
      trial.call(refused, {.threads = 400, .workspace = workspace});
    } catch (const Error& error) {
      std::fputs(error.what(), stderr);
    }
    std::_Exit(refused.untouched() && same(View(want), out) ? 0 : 1);
  };
  ::testing::GTEST_FLAG(death_test_style) = "threadsafe";
  EXPECT_EXIT(under_a_limit(), ::testing::ExitedWithCode(0), "matmul: cannot start 400 threads");
}

}  // namespace
}  // namespace tilefold::test
