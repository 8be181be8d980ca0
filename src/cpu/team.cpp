#include "cpu/team.hpp"

#include <omp.h>
#include <pthread.h>

#include <atomic>
#include <exception>
#include <utility>

#include "cpu/float_environment.hpp"
#include "plan/planner.hpp"
#include "support/fail.hpp"

namespace tilefold::detail {
namespace {

/// A call takes this away while it runs, so that a Step may itself call an operator.
thread_local Pages kept_workspace;

// GNU OpenMP keeps a pool for each thread that has used it, and a child of fork would wait for ever
// for threads that it does not have. So the pool is dissolved first, and returns at the next call.
// LLVM's runtime, which defines this macro, sees to that itself.
#ifndef KMP_VERSION_MAJOR
void dissolve_pool() {
  // OpenMP forbids this inside a parallel region.
  if (omp_get_level() == 0) omp_pause_resource_all(omp_pause_soft);
}
const int fork_handler = pthread_atfork(dissolve_pool, nullptr, nullptr);
#endif

Index count_workers(const char* op, const Context& context) {
  if (context.threads < 0 || context.threads > max_threads) {
    fail(op, ": threads must be from 0 to ", max_threads, ", not ", context.threads);
  }
  if (context.threads > 0) return context.threads;
  if (context.executor == nullptr) return threads();
  return std::clamp(context.executor->workers(), 1, max_threads);
}

}  // namespace

const Kernels& require_kernels(const char* op, Isa isa) {
  const Kernels* kernels = find_kernels(isa);
  if (kernels == nullptr) fail(op, ": this processor lacks the instruction set ", isa);
  return *kernels;
}

Team::Team(const char* op, const Context& context)
    : op_(op),
      context_(context),
      isa_(context.isa ? *context.isa : tilefold::isa()),
      kernels_(&require_kernels(op, isa_)),
      workers_(count_workers(op, context)) {}

Team::~Team() {
  if (borrowed_.size() > kept_workspace.size()) kept_workspace = std::move(borrowed_);
}

std::span<std::byte> Team::workspace(std::size_t size) {
  if (!context_.workspace.empty()) {
    if (context_.workspace.size() < size) {
      fail(op_, ": the workspace has ", context_.workspace.size(), " bytes, but needs ", size);
    }
    return context_.workspace;
  }
  borrowed_ = std::exchange(kept_workspace, {});
  if (borrowed_.size() < size) {
    borrowed_ = {};
    borrowed_ = Pages(size);
  }
  return borrowed_.bytes();
}

void Team::run(Index count, FunctionRef<void(Index)> task) const {
  std::atomic_flag failed;
  std::exception_ptr failure;
  const auto guarded = [&](int index) noexcept {
    try {
      const FloatEnvironment environment;
      task(index);
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  };
  if (count == 1) {
    guarded(0);
  } else if (context_.executor != nullptr) {
    context_.executor->run(int(count), std::cref(guarded));
  } else {
    // Always the whole team, because GNU OpenMP ends and restarts threads when the size changes.
    // It may grant fewer threads, down to one inside a host's parallel region.
#pragma omp parallel num_threads(workers_)
    for (int i = omp_get_thread_num(); i < count; i += omp_get_num_threads()) guarded(i);
  }
  if (failure) std::rethrow_exception(failure);
}

void Team::run_rows(const char* phase, Index rows, double cycles,
                    FunctionRef<void(Index, Range)> task) const {
  if (rows == 0) return;
  const Index count = plan_workers(double(rows) * cycles, std::min(workers_, rows));
  run(count, [&](Index worker) {
    const Range share = consecutive_run(rows, count, worker);
    traced(phase, worker, 0, share, {}, [&] { task(worker, share); });
  });
}

}  // namespace tilefold::detail

void tilefold::release_workspace() { detail::kept_workspace = {}; }
