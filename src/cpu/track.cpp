#include "cpu/track.hpp"

#include <sched.h>

namespace tilefold::detail {
namespace {

using Clock = Member::Clock;

/// Under the shortest time for which Linux lets a thread run beside a busy one, which is about 2
/// ms. A shorter turn would give the core away, since it returns only at one of the kernel's ticks.
constexpr auto longest_turn = std::chrono::microseconds(1700);
/// Longer than the waits of a team whose members all have cores.
constexpr auto longest_wait = std::chrono::microseconds(100);
/// A member who is polling claims its task within this time.
constexpr auto head_start = std::chrono::microseconds(3);

thread_local Clock::time_point thread_rested;

}  // namespace

Member::Member(Index rank, Seats& seats) : rank_(rank), seats_(seats), rested_(thread_rested) {
  seats.note(rank);
}

void Member::rest() {
  sched_yield();
  seats_.take(rank_);
  rested_ = Clock::now();
  stop_waiting();
}

bool Member::needs_rest() const { return Clock::now() - rested_ > longest_turn; }

void Member::wait() {
  const Clock::time_point now = Clock::now();
  if (!waiting_since_) waiting_since_ = now;
  if (now - *waiting_since_ > longest_wait) rest();
  relax();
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
  if (is_in_phase()) (*meanwhile_)();
  leader_->stop_waiting();
  while (unfinished_.load(std::memory_order_acquire) > 0) leader_->wait();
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
