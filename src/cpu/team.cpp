#include "cpu/team.hpp"

#include <atomic>
#include <exception>
#include <utility>

#include "cpu/float_environment.hpp"
#include "cpu/pool.hpp"
#include "cpu/track.hpp"
#include "plan/planner.hpp"
#include "support/fail.hpp"

namespace tilefold::detail {
namespace {

/// A call takes this away while it runs, so that a Step may itself call an operator.
thread_local Pages kept_workspace;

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
      workers_(count_workers(op, context)),
      track_(dynamic_cast<Track*>(context.executor)) {}

Team::~Team() {
  if (borrowed_.size() > 0 && borrowed_.size() > home().size()) home() = std::move(borrowed_);
}

/// Any member of a Crew may lead an operator, and not each of them should keep a workspace.
Pages& Team::home() const {
  return track_ != nullptr && !track_->is_in_phase() ? track_->workspace() : kept_workspace;
}

Index Team::nodes() const { return track_ == nullptr ? 1 : track_->nodes().count(); }

Index Team::workers_for(double cycles) const {
  return plan_workers(track_ == nullptr ? cycles : cycles * crew_factor, workers_);
}

void Team::place(const Weights& weights) const {
  if (nodes() > 1) track_->nodes().place(*this, weights);
}

std::span<std::byte> Team::workspace(std::size_t size) {
  if (!context_.workspace.empty()) {
    if (context_.workspace.size() < size) {
      fail(op_, ": the workspace has ", context_.workspace.size(), " bytes, but needs ", size);
    }
    return context_.workspace;
  }
  borrowed_ = std::exchange(home(), {});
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
      if (track_ == nullptr || count == 1) return task(index);
      traced("task", index, track_->call(), {0, count}, {}, [&] { task(index); });
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  };
  if (count == 1) {
    guarded(0);
  } else if (track_ != nullptr) {
    traced("phase", 0, track_->call(), {0, count}, {},
           [&] { track_->run(int(count), std::cref(guarded)); });
  } else if (context_.executor != nullptr) {
    context_.executor->run(int(count), std::cref(guarded));
  } else {
    run_on_pool(op_, workers_, count, guarded);
  }
  if (failure) std::rethrow_exception(failure);
}

void Team::run_rows(const char* phase, Index rows, double cycles,
                    FunctionRef<void(Index, Range)> task) const {
  if (rows == 0) return;
  const Index count = std::min(workers_for(double(rows) * cycles), rows);
  run(count, [&](Index worker) {
    const Range share = consecutive_run(rows, count, worker);
    traced(phase, worker, 0, share, {}, [&] { task(worker, share); });
  });
}

}  // namespace tilefold::detail

void tilefold::release_workspace() { detail::kept_workspace = {}; }
