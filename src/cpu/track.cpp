#include "cpu/track.hpp"

#include <sched.h>

namespace tilefold::detail {
namespace {

using Clock = Member::Clock;

/// Well under the time between two of the kernel's ticks, and far above the cost of resting.
constexpr auto rest_interval = std::chrono::microseconds(100);
/// A member who is polling claims its task within this time.
constexpr auto head_start = std::chrono::microseconds(3);

}  // namespace

void Member::rest() {
  sched_yield();
  rested_ = Clock::now();
}

bool Member::needs_rest(bool is_leading) const {
  return Clock::now() - rested_ > (is_leading ? 2 : 1) * rest_interval;
}

Track::Track(const Context& host, Nodes& nodes)
    : context_(host), nodes_(nodes), claims_(host.threads) {
  context_.executor = this;
}

void Track::run(int count, const std::function<void(int)>& task) {
  // A task that itself calls an operator gets no help.
  if (count <= 1 || is_in_phase()) {
    for (int index = 0; index < count; ++index) task(index);
    return;
  }
  const int tasks = std::min(count, workers());
  const std::uint64_t phase = (posted() / task_limit + 1) * task_limit + tasks;
  task_ = &task;
  count_ = count;
  unfinished_.store(tasks, std::memory_order_relaxed);
  posted_.store(phase, std::memory_order_release);
  work_through(*leader_, phase);

  // Everyone needs the leader, so it rests only if the wait is long.
  for (const auto since = Clock::now(); unfinished_.load(std::memory_order_acquire) > 0; relax()) {
    if (Clock::now() - since > 2 * rest_interval) leader_->rest();
  }
}

bool Track::help(const Member& member, std::uint64_t& seen) {
  const std::uint64_t phase = posted_.load(std::memory_order_acquire);
  if (phase == seen) return false;
  work_through(member, seen = phase);
  return true;
}

void Track::work_through(const Member& member, std::uint64_t phase) {
  const auto tasks = Index(phase % task_limit);
  const std::optional<Index> own = own_task(member.rank(), tasks, workers());
  if (!own) {
    for (const auto since = Clock::now(); Clock::now() - since < head_start;) relax();
  }
  const Index first = own.value_or(member.rank() * tasks / workers());
  for (Index task = first; task < first + tasks; ++task) {
    if (try_task(task < tasks ? task : task - tasks, phase)) return;
  }
}

/// Returns whether that ended the phase. All the tasks of an earlier phase have been claimed, so a
/// member who comes late gets none.
bool Track::try_task(Index task, std::uint64_t phase) {
  std::atomic<std::uint64_t>& claim = claims_[task].phase;
  std::uint64_t latest = claim.load(std::memory_order_relaxed);
  if (latest >= phase || !claim.compare_exchange_strong(latest, phase, std::memory_order_relaxed))
    return false;
  for (auto index = int(task); index < count_; index += workers()) (*task_)(index);
  return unfinished_.fetch_sub(1, std::memory_order_acq_rel) == 1;
}

}  // namespace tilefold::detail
