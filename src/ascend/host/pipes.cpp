#include "ascend/host/pipes.hpp"

#include <numeric>

namespace tilefold::ascend::detail {

std::string place_of(const Recording& recording, int core, const Line& line) {
  return concatenate(line, ", on ", recording.kind(core), " core ", recording.index(core));
}

Pipes::Pipes(Recording& recording, Memories& memories, std::uint64_t seed)
    : recording_(recording), memories_(memories), random_(seed), cores_(recording.cores()) {}

void Pipes::note(const Instruction& instruction) {
  if (++issued_ > max_instructions) {
    fail("the kernel has over ", max_instructions, " instructions, which is the model's limit");
  }
  cores_[instruction.core].code.push_back(instruction);
}

void Pipes::issue(const Instruction& instruction, std::function<void(Memories&)> effect) {
  CoreState& core = cores_[instruction.core];
  const std::size_t place = core.code.size();
  note(instruction);
  core.queues.at(static_cast<int>(instruction.pipe)).push_back({place, std::move(effect)});
  if (instruction.op == Op::compute) core.vector_work += instruction.work;
  if (instruction.unit_flag) core.unit_flagged.push_back(place);
}

/// Returns false, and changes nothing, if it has to wait.
bool Pipes::synchronize(const Instruction& it) {
  CoreState& core = cores_[it.core];
  if (it.op == Op::drain) {
    return std::all_of(core.queues.begin() + 1, core.queues.end(),
                       [](const auto& queue) { return queue.empty(); });
  }
  if (it.op == Op::set) ++core.flags[{it.core, it.pipe, it.peer, it.id}];
  if (it.op == Op::wait) {
    int& sets = core.flags[{it.core, it.peer, it.pipe, it.id}];
    if (sets == 0) return false;
    --sets;
  }
  if (it.op != Op::cross_core_set && it.op != Op::cross_core_wait) return true;
  const std::vector<int> peers = recording_.peers(it.core, it.reach);
  const auto sets = [&](int from, int to) -> int& {
    return cores_[to].flags[{from, {}, {}, it.id}];
  };
  if (it.op == Op::cross_core_set) {
    for (const int peer : peers) ++sets(it.core, peer);
    return true;
  }
  if (std::ranges::any_of(peers, [&](int peer) { return sets(peer, it.core) == 0; })) return false;
  for (const int peer : peers) --sets(peer, it.core);
  return true;
}

/// Runs a pipe up to a wait that holds it, or a set that may free another. Returns whether it
/// moved.
bool Pipes::advance(int number, Pipe pipe) {
  CoreState& core = cores_[number];
  std::deque<Queued>& queue = core.queues.at(static_cast<int>(pipe));
  bool moved = false;
  while (!queue.empty()) {
    Instruction& it = core.code[queue.front().place];
    if (it.unit_flag && core.unit_flagged.front() != queue.front().place) break;
    if (!synchronize(it)) break;
    if (it.unit_flag) core.unit_flagged.pop_front();
    if (it.op == Op::compute) core.vector_work -= it.work;
    if (it.is_work()) {
      try {
        memories_.begin(number);
        queue.front().effect(memories_);
        memories_.end(it);
      } catch (const Error& error) {
        fail(place_of(recording_, number, it.line), ": the ", recording_.name_of(it), " on ",
             it.pipe, ": ", error.what());
      }
    }
    queue.pop_front();
    moved = true;
    if (it.op == Op::set || it.op == Op::cross_core_set) break;
  }
  return moved;
}

// The pipes are ranked at random, and the highest that can move does. So some pipes race as far
// ahead as they may while others lag, which is what brings out a missing flag.
bool Pipes::run(const std::function<bool(int core)>& resume) {
  // A queued vector function holds all its steps, so a core may not run ahead of them without end.
  constexpr double most_vector_work = 1 << 20;
  constexpr std::uint64_t longest_ranking = 4096;
  std::vector<int> ranking(cores_.size() * pipe_count);
  std::iota(ranking.begin(), ranking.end(), 0);
  const auto moves = [&](int lane) {
    const int number = lane / pipe_count;
    CoreState& core = cores_[number];
    if (!core.queues[lane % pipe_count].empty()) {
      return advance(number, static_cast<Pipe>(lane % pipe_count));
    }
    if (lane % pipe_count != 0 || core.ended || core.vector_work > most_vector_work) return false;
    core.ended = !resume(number);
    return true;
  };
  for (std::uint64_t left = 0;; --left) {
    if (left == 0) {
      // Not std::shuffle, whose order differs between libraries.
      for (std::size_t i = 1; i < ranking.size(); ++i)
        std::swap(ranking[i], ranking[random_() % (i + 1)]);
      left = 1 + random_() % longest_ranking;
    }
    if (std::ranges::none_of(ranking, moves)) break;
  }
  return std::ranges::all_of(cores_, [](const CoreState& core) {
    return core.ended &&
           std::ranges::all_of(core.queues, [](const auto& it) { return it.empty(); });
  });
}

void Pipes::finish() {
  for (CoreState& core : cores_) {
    for (Instruction& it : core.code) {
      // It had nothing to do, or never ran.
      if (it.is_work() && it.operand_count == 0) it = {Op::nothing, it.pipe, it.core, it.line};
    }
    recording_.code.insert(recording_.code.end(), core.code.begin(), core.code.end());
    core.code = {};
  }
}

}  // namespace tilefold::ascend::detail
