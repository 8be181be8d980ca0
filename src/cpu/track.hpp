// How the members of a Crew share the phases of an operator. One member leads: it runs the
// operator's own code, and posts each phase on a Track. Every task has a member who claims it
// first, and then anyone may. A phase is over when its tasks are done, so a member who has lost its
// core delays nobody, unless it holds a task.
#pragma once

#include <atomic>
#include <chrono>
#include <vector>

#include "cpu/cores.hpp"
#include "cpu/numa.hpp"
#include "support/function_ref.hpp"
#include "support/pages.hpp"
#include "tilefold/runtime.hpp"

namespace tilefold::detail {

/// Tells the processor that this thread is polling.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// One thread's part in one run of a Program.
class Member {
 public:
  using Clock = std::chrono::steady_clock;

  Member(Index rank, Seats& seats);

  /// Members of one NUMA node have consecutive ranks.
  Index rank() const { return rank_; }

  /// Offers the core to any other thread that wants it. Linux gives that thread its fair share in
  /// any case. By resting before its time slice ends, a member loses its core where it holds no
  /// work.
  void rest();
  bool needs_rest() const;

  /// One turn of a polling loop. After a long wait it rests, since whoever it waits for may need
  /// this very core.
  void wait();
  void stop_waiting() { waiting_since_ = {}; }

 private:
  Index rank_;
  Seats& seats_;
  /// The thread's own, since its time slice goes on from one run to the next.
  Clock::time_point& rested_;
  std::optional<Clock::time_point> waiting_since_;
};

/// The task that a member claims first. Few tasks go to members far apart, who are more likely to
/// have caches and memory of their own.
constexpr std::optional<Index> own_task(Index rank, Index tasks, Index members) {
  const Index task = divide_up(rank * tasks, members);
  return task < tasks && task * members / tasks == rank ? std::optional(task) : std::nullopt;
}

class Track final : public Executor {
 public:
  /// `host` has the Crew's count of workers and its instruction set.
  Track(const Context& host, Nodes& nodes);

  /// Operators that get this run on the track.
  const Context& context() const { return context_; }
  Nodes& nodes() const { return nodes_; }
  /// The workspace of those that are not prepared.
  Pages& workspace() { return workspace_; }

  /// From now on `leader` runs the Program's call with this number. It calls `meanwhile` when it
  /// has to wait for the end of a phase.
  void lead(Member& leader, Index call, FunctionRef<void()> meanwhile) {
    leader_ = &leader, call_ = call, meanwhile_ = meanwhile;
  }

  Index call() const { return call_; }

  /// Whether the caller is a task, rather than the leader.
  bool is_in_phase() const { return unfinished_.load(std::memory_order_relaxed) > 0; }

  int workers() const override { return context_.threads; }
  void run(int count, const std::function<void(int)>& task) override;

  /// Works on the posted phase, unless that is `seen`, which it then becomes. Returns whether the
  /// phase was new.
  bool help(const Member& member, std::uint64_t& seen);

  std::uint64_t posted() const { return posted_.load(std::memory_order_relaxed); }

 private:
  /// The latest phase in which a task has been claimed.
  struct alignas(cache_line) Claim {
    std::atomic<std::uint64_t> phase = 0;
  };

  void work_through(const Member& member, std::uint64_t phase);
  bool try_task(Index task, std::uint64_t phase);

  Context context_;
  Nodes& nodes_;
  Pages workspace_;
  std::vector<Claim> claims_;

  /// A phase is its serial number times `task_limit`, plus its count of tasks.
  static constexpr std::uint64_t task_limit = 2 * std::uint64_t{max_threads};
  alignas(cache_line) std::atomic<std::uint64_t> posted_ = 0;
  const std::function<void(int)>* task_ = nullptr;
  int count_ = 0;

  alignas(cache_line) std::atomic<Index> unfinished_ = 0;
  alignas(cache_line) Member* leader_ = nullptr;
  Index call_ = 0;
  std::optional<FunctionRef<void()>> meanwhile_;
};

}  // namespace tilefold::detail
