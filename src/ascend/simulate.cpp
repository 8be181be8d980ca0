// A discrete-event simulation. Each lane runs one instruction at a time, through these phases:
//
//   latency -> bytes from memory -> bytes through L2 -> bytes over the link -> the pipe's own time
//           -> the price of bank conflicts -> any instruction that it trails
#include "tilefold/ascend/simulate.hpp"

#include <algorithm>
#include <cmath>

#include "ascend/contents.hpp"
#include "ascend/graph.hpp"
#include "ascend/shared.hpp"
#include "tilefold/ascend/check.hpp"

namespace tilefold::ascend {
namespace detail {
namespace {

/// The first three also number the channels.
enum Phase : std::uint8_t { from_memory, in_l2, on_link, own_time, conflicts, trailing, waiting };

constexpr int no_lane = -1;

/// Counts the time for which one bank of L1 is being written.
class BankClock {
 public:
  void set_writing(bool writing, double now) {
    total_ = written_us(now);
    since_ = now;
    writing_ = writing;
  }
  double written_us(double now) const { return total_ + (writing_ ? now - since_ : 0); }

 private:
  double total_ = 0;
  double since_ = 0;
  bool writing_ = false;
};

struct Lane {
  std::size_t next = 0;  ///< In its queue: the instruction that is running, or is to run.
  Phase phase = waiting;
  double begin = 0;
  double own_end = 0;
  double last_work_end = -1;
  std::array<double, 3> bytes = {};  ///< For the first three phases.
  BankClock* bank = nullptr;
  double bank_written_before = 0;
  std::vector<int> waiters;  ///< Lanes to wake when this one starts or ends an instruction.
};

class Simulator {
 public:
  Simulator(const Recording& recording, const SimulateOptions& options, Contents* contents)
      : recording_(recording),
        chip_(recording.chip),
        options_(options),
        contents_(contents),
        graph_(recording),
        cache_(recording),
        channels_{channel(chip_.memory_bandwidth * chip_.memory_efficiency),
                  channel(chip_.l2_bandwidth), channel(chip_.link_bandwidth)},
        lanes_(graph_.lanes()),
        banks_(chip_.cube_cores * 2),
        now_(chip_.launch_us) {
    for (int core = 0; core < recording.cores(); ++core) {
      result_.cores.push_back({recording.kind(core), recording.index(core)});
    }
  }

  /// Nothing if the program hangs.
  std::optional<Simulation> run() {
    for (int lane = 0; lane < graph_.lanes(); ++lane) timers_.emplace(now_, lane);
    while (step()) {
    }
    for (int lane = 0; lane < graph_.lanes(); ++lane) {
      if (lanes_[lane].next < graph_.queue(lane).size()) return std::nullopt;
    }
    result_.time_us = now_;
    result_.memory_bytes = std::llround(channels_[from_memory].total_bytes());
    result_.l2_bytes = std::llround(channels_[in_l2].total_bytes());
    result_.link_bytes = std::llround(channels_[on_link].total_bytes());
    return std::move(result_);
  }

 private:
  using Timer = std::pair<double, int>;

  Channel channel(double bytes_per_second) const {
    return {bytes_per_second / 1e6, chip_.port_bytes * chip_.megahertz};
  }

  /// Moves on to the next event, if there is one.
  bool step() {
    Channel& first = *std::ranges::min_element(channels_, {}, &Channel::next_end);
    const double end = first.next_end();
    if (!timers_.empty() && timers_.top().first <= end) {
      now_ = timers_.top().first;
      ready_.push_back(timers_.top().second);
      timers_.pop();
    } else if (std::isfinite(end)) {
      now_ = end;
      if (const int lane = first.finish(); lane != no_lane) ready_.push_back(lane);
    } else {
      return false;
    }
    while (!ready_.empty()) {
      const int lane = ready_.back();
      ready_.pop_back();
      while (lanes_[lane].next < graph_.queue(lane).size() && advance(lane)) {
      }
    }
    return true;
  }

  // These three return whether the lane can go on now. If not, something will wake it.

  bool sleep_until(int lane, double time) {
    if (time > now_) timers_.emplace(time, lane);
    return time <= now_;
  }

  bool await_edges(int lane, Node node, bool to_start) {
    for (const Edge& edge : graph_.edges(node)) {
      if (edge.from == no_node) return false;
      Lane& other = lanes_[graph_.lane(edge.from)];
      const std::vector<Node>& queue = graph_.queue(graph_.lane(edge.from));
      if (other.next == queue.size() || queue[other.next] > edge.from) continue;
      if (to_start && edge.trails && queue[other.next] == edge.from && other.phase != waiting) {
        continue;
      }
      other.waiters.push_back(lane);
      return false;
    }
    return true;
  }

  bool advance(int index) {
    Lane& lane = lanes_[index];
    const Node node = graph_.queue(index)[lane.next];
    const Instruction& instruction = recording_.code[node];
    const Phase phase = lane.phase;
    if (phase == waiting || phase == trailing) {
      if (!await_edges(index, node, phase == waiting)) return false;
      ready_.insert(ready_.end(), lane.waiters.begin(), lane.waiters.end());
      lane.waiters.clear();
      if (phase == waiting) return sleep_until(index, now_ + start(lane, instruction));
      finish(lane, instruction);
      return true;
    }
    lane.phase = static_cast<Phase>(phase + 1);
    if (lane.bank != nullptr && instruction.pipe == Pipe::mte2) {
      lane.bank->set_writing(phase < own_time, now_);
    }
    if (phase == own_time) return sleep_until(index, lane.own_end);
    if (phase == conflicts) {
      if (instruction.pipe != Pipe::mte1 || lane.bank == nullptr) return true;
      const double shared_us = lane.bank->written_us(now_) - lane.bank_written_before;
      return sleep_until(index, now_ + shared_us * chip_.bank_penalty);
    }
    if (lane.bytes[phase] == 0) return true;
    channels_[phase].start(now_, lane.bytes[phase], index);
    return false;
  }

  /// Returns the instruction's latency.
  double start(Lane& lane, const Instruction& instruction) {
    lane.begin = now_;
    if (!instruction.is_work()) {
      lane.phase = trailing;
      const bool travels = instruction.op == Op::cross_core_wait || instruction.op == Op::barrier;
      return travels ? chip_.l2_latency_us : 0;
    }
    lane.phase = from_memory;
    lane.own_end = now_ + own_cycles(instruction) / chip_.megahertz;
    lane.bytes = {};
    lane.bank = nullptr;
    // MMADs that run back to back keep the cube's pipeline full.
    if (instruction.op == Op::mmad && now_ > lane.last_work_end) {
      lane.own_end += chip_.setup_cycles / chip_.megahertz;
    }
    if (instruction.op == Op::mmad || instruction.op == Op::compute) return 0;

    double latency = 0;
    for (const Buffer& operand : recording_.operands_of(instruction)) {
      if (lane.bank == nullptr) lane.bank = bank_of(operand);
      if (recording_[operand].memory != Memory::global) continue;
      latency = std::max(latency, route(lane, instruction, operand));
    }
    if (lane.bank != nullptr) lane.bank_written_before = lane.bank->written_us(now_);
    return latency;
  }

  /// Shares a transfer out among the channels, and returns its latency.
  double route(Lane& lane, const Instruction& instruction, const Buffer& global) {
    using Use = L2Cache::Use;
    const bool reads = instruction.pipe == Pipe::mte2;
    const Use use = !reads ? Use::write : instruction.bypass_l2 ? Use::read_once : Use::read;
    const L2Cache::Traffic traffic = cache_.access(global, use);
    if (traffic.written_back > 0) channels_[from_memory].start(now_, traffic.written_back, no_lane);
    const auto bytes = static_cast<double>(recording_.bytes(global));
    const double missed = reads ? traffic.missed : 0;
    lane.bytes[from_memory] += bytes * missed;
    lane.bytes[instruction.op == Op::send ? on_link : in_l2] += bytes * (1 - missed);
    return chip_.l2_latency_us + (missed > 0 ? chip_.memory_latency_us : 0);
  }

  /// The bank that holds the middle of `buffer`, if that is in L1.
  BankClock* bank_of(const Buffer& buffer) {
    const Allocation& it = recording_[buffer];
    if (it.memory != Memory::l1) return nullptr;
    const Index middle =
        it.address + bytes_of(it.format, buffer.first_row + buffer.height / 2, it.width);
    return &banks_[it.core * 2 + (middle < chip_.l1 / 2 ? 0 : 1)];
  }

  Index written_bytes(const Instruction& instruction) const {
    Index bytes = 0;
    for (const Buffer& output : recording_.outputs_of(instruction))
      bytes += recording_.bytes(output);
    return bytes;
  }

  double own_cycles(const Instruction& instruction) const {
    if (instruction.pipe == Pipe::mmad) return instruction.work / chip_.multiply_adds_16bit;
    if (instruction.pipe == Pipe::vector) return instruction.work / chip_.vector_elements;
    if (instruction.pipe == Pipe::fixpipe) return instruction.work / chip_.fixpipe_elements;
    if (instruction.pipe != Pipe::mte1 || instruction.outputs == 0) return 0;
    const Memory to = recording_[recording_.outputs_of(instruction).front()].memory;
    const double rate = to == Memory::l0a   ? chip_.l0a_bytes
                        : to == Memory::l0b ? chip_.l0b_bytes
                                            : chip_.l0_scale_bytes;
    return chip_.setup_cycles + double(written_bytes(instruction)) / rate;
  }

  void finish(Lane& lane, const Instruction& instruction) {
    lane.phase = waiting;
    ++lane.next;
    if (!instruction.is_work()) return;
    lane.last_work_end = now_;
    if (contents_ != nullptr) contents_->apply(instruction);
    const Buffer& target = recording_.operands_of(instruction).front();
    PipeUse& use = result_.cores[instruction.core].pipes[static_cast<int>(instruction.pipe)];
    use.busy_us += now_ - lane.begin;
    use.bytes += written_bytes(instruction);
    ++use.instructions;
    if (options_.timeline) {
      result_.spans.push_back({instruction.core, instruction.pipe, recording_.name_of(instruction),
                               instruction.line, target, lane.begin, now_});
    }
  }

  const Recording& recording_;
  const Chip& chip_;
  SimulateOptions options_;
  Contents* contents_;
  Graph graph_;
  L2Cache cache_;
  std::array<Channel, 3> channels_;
  std::vector<Lane> lanes_;
  std::vector<BankClock> banks_;
  std::priority_queue<Timer, std::vector<Timer>, std::greater<>> timers_;
  std::vector<int> ready_;
  double now_;
  Simulation result_;
};

bool fits(const Recording& recording) {
  return std::ranges::all_of(
             recording.allocations,
             [&](const Allocation& it) { return it.used <= recording.chip.capacity(it.memory); }) &&
         std::ranges::all_of(recording.operands,
                             [&](const Buffer& it) { return recording[it].contains(it); });
}

Simulation run(const Program& program, const SimulateOptions& options, Contents* contents) {
  if (fits(program.internals())) {
    std::optional<Simulation> result = Simulator(program.internals(), options, contents).run();
    if (result) return std::move(*result);
  }
  std::string reports;
  for (const Fault& fault : check(program)) reports += "\n" + to_string(fault);
  fail("the kernel cannot run:", reports);
}

}  // namespace
}  // namespace detail

bool CoreUse::idle() const {
  return std::ranges::all_of(pipes, [](const PipeUse& use) { return use.instructions == 0; });
}

PipeSummary Simulation::summary(CoreKind kind, Pipe pipe) const {
  PipeSummary summary{kind, pipe};
  int working = 0;
  for (const CoreUse& core : cores) {
    if (core.kind != kind || core.idle()) continue;
    ++working;
    summary.mean_busy_us += core[pipe].busy_us;
    summary.max_busy_us = std::max(summary.max_busy_us, core[pipe].busy_us);
    summary.max_bytes = std::max(summary.max_bytes, core[pipe].bytes);
    summary.total_bytes += core[pipe].bytes;
  }
  summary.mean_busy_us /= std::max(working, 1);
  return summary;
}

std::vector<PipeSummary> Simulation::summaries() const {
  std::vector<PipeSummary> all;
  for (const CoreKind kind : {CoreKind::cube, CoreKind::vector}) {
    for (int pipe = 0; pipe < pipe_count; ++pipe) {
      const PipeSummary one = summary(kind, static_cast<Pipe>(pipe));
      if (one.max_busy_us > 0) all.push_back(one);
    }
  }
  return all;
}

PipeSummary Simulation::bound() const {
  const std::vector<PipeSummary> all = summaries();
  return all.empty() ? PipeSummary{} : std::ranges::max(all, {}, &PipeSummary::max_busy_us);
}

int Simulation::idle_cores(CoreKind kind) const {
  return static_cast<int>(std::ranges::count_if(
      cores, [&](const CoreUse& core) { return core.kind == kind && core.idle(); }));
}

Simulation simulate(const Program& program, const SimulateOptions& options) {
  return detail::run(program, options, nullptr);
}

Simulation execute(const Program& program, const SimulateOptions& options) {
  detail::Contents contents(program.internals());
  return detail::run(program, options, &contents);
}

}  // namespace tilefold::ascend
