#include "cpu/pool.hpp"

#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "cpu/cores.hpp"
#include "cpu/crowding.hpp"
#include "support/fail.hpp"
#include "tilefold/runtime.hpp"

namespace tilefold::detail {
namespace {

/// The pool returns at the next parallel region. OpenMP forbids this inside one.
void dissolve_pool() {
  if (omp_get_level() == 0) omp_pause_resource_all(omp_pause_soft);
}

// GNU OpenMP keeps a pool for each thread that has used it, and a child of fork would wait for ever
// for threads that it does not have. LLVM's runtime, which defines this macro, sees to that itself.
#ifndef KMP_VERSION_MAJOR
const int fork_handler = pthread_atfork(dissolve_pool, nullptr, nullptr);
#endif

/// What OpenMP chose by itself as the library was loaded, or 0 if the environment chose.
const int unchosen_threads = std::getenv("OMP_NUM_THREADS") == nullptr ? omp_get_max_threads() : 0;

/// Starts up to `count` threads side by side, ends them, and returns how many the system allowed.
Index try_threads(Index count) {
  struct Attempt {
    std::mutex* gate;
    pthread_t handle = {};
    pid_t id = 0;
  };
  std::mutex gate;
  std::vector<Attempt> attempts(count, {&gate});
  const auto wait = [](void* argument) -> void* {
    auto* attempt = static_cast<Attempt*>(argument);
    attempt->id = pid_t(syscall(SYS_gettid));  // glibc has wrappers only from 2.30 on.
    const std::lock_guard lock(*attempt->gate);
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  // OpenMP's stacks may then be smaller than the default, and what it can do must not be refused.
  if (std::getenv("OMP_STACKSIZE") != nullptr) pthread_attr_setstacksize(&attributes, 64 << 10);
  Index started = 0;
  int status = 0;
  gate.lock();
  while (started < count && status == 0) {
    status = pthread_create(&attempts[started].handle, &attributes, wait, &attempts[started]);
    started += status == 0 ? 1 : 0;
  }
  gate.unlock();
  pthread_attr_destroy(&attributes);
  for (Index i = 0; i < started; ++i) {
    pthread_join(attempts[i].handle, nullptr);
    // A thread counts against the limits until the kernel has removed it, a little after the join.
    // That can take as long as a debugger likes, so this does not wait for ever.
    const auto exists = [&] { return syscall(SYS_tgkill, getpid(), attempts[i].id, 0) == 0; };
    for (int tries = 0; tries < 1000 && exists(); ++tries) sched_yield();
  }
  return status == EAGAIN ? started : count;
}

/// OpenMP ends the process if it cannot start a thread, so each larger team is tried out first.
void require_threads(const char* op, Index threads) {
  thread_local Index proven = 1;
  if (threads <= proven) return;
  const bool granted_one = omp_get_active_level() >= omp_get_max_active_levels();
  if (granted_one || omp_get_dynamic() != 0) return;
  const Index others = std::min<Index>(threads, omp_get_thread_limit()) - 1;
  if (try_threads(others) < others) {
    dissolve_pool();  // which may hold some of them already
    if (const Index allowed = try_threads(others); allowed < others) {
      fail(op, ": cannot start ", threads, " threads, since the system's limits on processes or ",
           "memory allow only ", allowed + 1, ": ask for fewer");
    }
  }
  proven = threads;
}

/// Calls `share(thread, threads)` on each thread. OpenMP may grant fewer, down to one inside a
/// host's parallel region.
template <typename Share>
void on_team(Index threads, const Share& share) {
  if (threads == 1) return share(0, 1);
#pragma omp parallel num_threads(threads)
  share(omp_get_thread_num(), omp_get_num_threads());
}

}  // namespace

int openmp_threads() {
  const int count = omp_get_max_threads();
  const Index cores = count == unchosen_threads ? usable_cores() : count;
  return int(std::min<Index>({count, cores, omp_get_thread_limit(), max_threads}));
}

void run_on_pool(const char* op, Index threads, Index count, FunctionRef<void(int)> task) {
  using Clock = Crowding::Clock;
  thread_local Crowding crowding;
  require_threads(op, threads);
  // The size does not follow `count`, because GNU OpenMP ends and restarts threads when it changes.
  const Index size = crowding.threads(threads);
  const auto share = [count, task](int thread, int team) {
    for (int i = thread; i < count; i += team) task(i);
  };
  if (!crowding.times_next()) return on_team(size, share);

  std::atomic<Clock::duration> longest{};
  const Clock::time_point begin = Clock::now();
  on_team(size, [&](int thread, int team) {
    const Clock::time_point start = Clock::now();
    share(thread, team);
    const Clock::duration busy = Clock::now() - start;
    Clock::duration seen = longest.load(std::memory_order_relaxed);
    while (seen < busy && !longest.compare_exchange_weak(seen, busy, std::memory_order_relaxed)) {
    }
  });
  crowding.record(threads, count, begin, Clock::now(), longest.load());
}

}  // namespace tilefold::detail
