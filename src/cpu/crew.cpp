#include "cpu/crew.hpp"

#include <utility>

#include "support/fail.hpp"

namespace tilefold::detail {
namespace {

constexpr const char* crew_op = "Crew";

/// The first of these calls is running. All workers will wait while its leader goes through the
/// next ones, whose memory a whole step's weights have driven out of the caches since their last
/// run.
void fetch_for_leader(std::span<const Call> calls) {
  constexpr std::size_t most = 10;
  const std::span<const Call> next = calls.first(std::min(most, calls.size())).subspan(1);
  fetch_lines(addresses_of(next.data(), std::ssize(next)));
  for (const Call& call : next) {
    if (call.prepared) return call.prepared->fetch_plan();
    call.uses.fetch(calls.front().uses);
  }
}

}  // namespace

/// Fetches a worker's first weights into L2, a little at a time.
class Fetcher {
 public:
  /// Whether it has been given this call's.
  bool is_for(const Call* call) const { return call == call_; }

  void begin(const Call* call, const FirstReads& reads) {
    call_ = call;
    reads_ = reads;
    fetched_ = 0;
    budget_ = host_caches().l2 / 4;
  }

  /// Returns false if there is no more.
  bool advance() {
    constexpr Index piece = 2048;
    const Index before = budget_;
    for (const std::span<const std::byte> bytes : reads_) {
      const Index end = std::min(fetched_ + std::min(piece, budget_), std::ssize(bytes));
      for (Index at = fetched_; at < end; at += cache_line, budget_ -= cache_line)
        __builtin_prefetch(&bytes[at], 0, 2);
    }
    fetched_ += piece;
    return budget_ < before;
  }

 private:
  const Call* call_ = nullptr;
  FirstReads reads_;
  Index fetched_ = 0;
  Index budget_ = 0;
};

/// One member's work in one run.
class CrewState::Shift {
 public:
  Shift(CrewState& crew, const CallList& calls, Index rank)
      : crew_(crew), calls_(calls), member_(rank, crew.seats_) {}

  void work() {
    while (!crew_.has_failed_.load(std::memory_order_relaxed)) {
      bool has_worked = false;
      for (Index track = 0; track < track_count; ++track) has_worked |= help(track);
      if (is_done(0) && is_done(1)) return;
      // The region ends only when every member has a core.
      if (member_.needs_rest() && !is_nearly_done()) member_.rest();
      for (Index track = 0; track < track_count && !has_worked; ++track) has_worked = lead(track);
      if (has_worked || fetch()) {
        member_.stop_waiting();
      } else {
        member_.wait();
      }
    }
  }

 private:
  Index progress(Index track) const {
    return crew_.lines_[track].progress.load(std::memory_order_acquire);
  }
  bool is_done(Index track) const {
    return progress(track) == 2 * std::ssize(calls_.on_track(track));
  }
  /// Whether no more operators will begin on the first track.
  bool is_nearly_done() const {
    const std::span<const Call> calls = calls_.on_track(0);
    return std::all_of(calls.begin() + std::min(progress(0) / 2 + 1, std::ssize(calls)),
                       calls.end(), [](const Call& call) { return bool(call.function); });
  }
  bool is_ready(Index track, Index call) const {
    const std::span<const Call> calls = calls_.on_track(track);
    return call < std::ssize(calls) && progress(1 - track) / 2 >= calls[call].waits_for;
  }

  bool help(Index track) {
    const Index call = progress(track) / 2;
    if (!crew_.lines_[track].track.help(member_, seen_[track])) return false;
    if (track == 0) helped_ = call;
    return true;
  }

  /// Runs the track's calls for as long as they are ready, unless another member is doing so.
  bool lead(Index track) {
    Line& line = crew_.lines_[track];
    Index state = progress(track);
    if (state % 2 != 0 || !is_ready(track, state / 2) ||
        !line.progress.compare_exchange_strong(state, state + 1, std::memory_order_acquire)) {
      return false;
    }
    for (Index index = state / 2;;) {
      const std::uint64_t before = line.track.posted();
      run(line.track, calls_.on_track(track).subspan(index++));
      seen_[track] = line.track.posted();
      // Most calls without phases are too short to ask the clock after them.
      const bool goes_on = is_ready(track, index) &&
                           (seen_[track] == before || !member_.needs_rest()) &&
                           !crew_.has_failed_.load(std::memory_order_relaxed);
      line.progress.store(2 * index + (goes_on ? 1 : 0), std::memory_order_release);
      if (!goes_on) return true;
    }
  }

  /// Runs the first of these calls.
  void run(Track& track, std::span<const Call> calls) {
    const Call& call = calls.front();
    const auto meanwhile = [calls] { fetch_for_leader(calls); };
    track.lead(member_, call.number, meanwhile);
    try {
      crew_.host_.traced("call", member_.rank(), call.number, {}, {}, [&] {
        if (call.prepared) return call.prepared->run();
        if (call.with_operators) return call.with_operators(track.context());
        call.uses.fetch({});
        call.function();
      });
    } catch (...) {
      crew_.has_failed_ = true;
      throw;
    }
  }

  /// Looks along the first track, past the host's functions and the call that this member is done
  /// with. An operator whose weights are not foreseen would drive out what was fetched.
  bool fetch() {
    const std::span<const Call> calls = calls_.on_track(0);
    const auto next =
        std::find_if(calls.begin() + progress(0) / 2, calls.end(), [&](const Call& call) {
          return call.prepared &&
                 (&call != calls.data() + helped_ || call.prepared->foreseen_tasks() == 0);
        });
    if (next == calls.end()) return false;
    if (!fetcher_.is_for(&*next)) {
      if (next->prepared->foreseen_tasks() > 0) next->prepared->fetch_plan();
      const std::optional<Index> task =
          own_task(member_.rank(), next->prepared->foreseen_tasks(), crew_.workers());
      fetcher_.begin(&*next, task ? next->prepared->first_reads(*task) : FirstReads());
    }
    return fetcher_.advance();
  }

  CrewState& crew_;
  const CallList& calls_;
  Member member_;
  std::array<std::uint64_t, track_count> seen_{};
  /// The latest call of the first track in which this member has had work.
  Index helped_ = std::ssize(calls_.on_track(0));
  Fetcher fetcher_;
};

CrewState::Line::Line(const Context& context, Nodes& nodes)
    : track(context, nodes), team(crew_op, track.context()) {}

CrewState::CrewState(const Context& context, std::function<int(Index)> node_of)
    : context_(context),
      host_(crew_op, context_),
      node_of_(node_of ? std::move(node_of) : [](Index) { return current_node(); }),
      nodes_(call_roll()),
      ranks_(workers()),
      // A move could take a worker away from its node.
      seats_(workers(), nodes_.count() == 1),
      lines_{{{settled(), nodes_}, {settled(), nodes_}}} {
  if (!context.workspace.empty()) fail(crew_op, ": it keeps its own workspace, and takes none");
}

std::vector<int> CrewState::call_roll() const {
  std::vector<int> nodes(workers());
  host_.run(workers(), [&](Index task) { nodes[task] = node_of_(task); });
  return nodes;
}

/// Later changes to the process-wide settings do not reach a Crew.
Context CrewState::settled() const {
  Context context = context_;
  context.threads = int(workers());
  context.isa = host_.isa();
  return context;
}

CrewState::Turn::Turn(CrewState& crew) : crew_(crew) {
  if (crew.is_running_.exchange(true)) fail("Program: its Crew is already running one");
}

std::span<std::byte> CrewState::scratch(Index track, std::size_t size) {
  Pages& pages = lines_[track].scratch;
  if (pages.size() < size) {
    pages = {};
    pages = Pages(size);
  }
  return pages.bytes();
}

/// Threads may have changed places since the last run. One that finds its node's ranks taken gets
/// another node's.
Index CrewState::take_rank(Index task) {
  if (nodes_.count() == 1) return task;
  const Index node = nodes_.index_of(node_of_(task));
  for (Index rank = divide_up(node * workers(), nodes_.count());; ++rank) {
    std::atomic<std::uint64_t>& run = ranks_[rank % workers()].run;
    if (run.load(std::memory_order_relaxed) != runs_ && run.exchange(runs_) != runs_)
      return rank % workers();
  }
}

void CrewState::run(const CallList& calls) {
  ++runs_;
  has_failed_ = false;
  seats_.clear();
  for (Line& line : lines_) line.progress = 0;
  host_.run(workers(), [&](Index task) { Shift(*this, calls, take_rank(task)).work(); });
}

}  // namespace tilefold::detail
