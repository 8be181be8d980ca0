#include "tilefold/ascend/check.hpp"

#include <algorithm>
#include <map>

#include "ascend/accesses.hpp"

namespace tilefold::ascend {
namespace detail {
namespace {

bool same_line(const Line& a, const Line& b) {
  return a.number == b.number && std::string_view(a.file) == b.file;
}

// A flag's count is out by its end, but the instruction that lacks a partner may come far earlier.
// In program order a set comes before its wait, which shows where the pairing goes wrong.

/// The last set that finds the flag clear.
Node stray_set(const Flag& flag) {
  Node stray = flag.sets.front();
  for (std::size_t i = 1; i <= flag.waits.size(); ++i) {
    if (flag.waits[i - 1] < flag.sets[i]) stray = flag.sets[i];
  }
  return stray;
}

/// The first wait that finds the flag clear.
Node stray_wait(const Flag& flag) {
  std::size_t i = 0;
  while (i < flag.sets.size() && flag.sets[i] < flag.waits[i]) ++i;
  return flag.waits[i];
}

class Checker {
 public:
  explicit Checker(const Recording& recording)
      : recording_(recording), graph_(recording), accesses_(follow_accesses(recording, graph_)) {}

  std::vector<Fault> run() {
    find_overflows();
    find_barrier_faults();
    for (const Flag& flag : graph_.flags()) {
      if (flag.sets.size() > flag.waits.size()) report_left_set(flag);
      if (flag.sets.size() < flag.waits.size()) report_wait_in_vain(flag);
    }
    find_deadlocks();
    report_races();
    for (const UnwrittenRead& read : accesses_.unwritten) report_unwritten(read);
    return std::move(faults_);
  }

 private:
  const Instruction& at(Node node) const { return recording_.code[node]; }
  Line line(Node node) const { return at(node).line; }

  std::string core_name(int core) const {
    return concatenate(recording_.kind(core), " core ", recording_.index(core));
  }

  static std::string event(Pipe from, Pipe to) { return concatenate("<", from, ", ", to, ">"); }

  /// The set or the wait of the flag that `node` uses.
  std::string flag_call(Node node, const char* verb) const {
    const Instruction& it = at(node);
    if (it.op == Op::set) return concatenate(verb, event(it.pipe, it.peer), "(", it.id, ")");
    if (it.op == Op::wait) return concatenate(verb, event(it.peer, it.pipe), "(", it.id, ")");
    return concatenate("CrossCore", verb, "(", it.id, ")");
  }

  /// As in "the store on MTE3 at kernel.cpp:42".
  std::string describe(Node node) const {
    const Instruction& it = at(node);
    const std::string place = concatenate(" at ", it.line);
    if (it.is_work()) return concatenate("the ", recording_.name_of(it), " on ", it.pipe, place);
    if (it.op == Op::set || it.op == Op::cross_core_set) return flag_call(node, "SetFlag") + place;
    if (it.op == Op::wait || it.op == Op::cross_core_wait) {
      return flag_call(node, "WaitFlag") + place;
    }
    return "the barrier" + place;
  }

  std::string describe(const Buffer& part) const {
    return concatenate("rows [", part.first_row, ", ", rows_of(part).end, ") and columns [",
                       part.first_column, ", ", columns_of(part).end, ") of '",
                       recording_[part].name, "'");
  }

  void report(Fault fault) {
    const bool known = std::ranges::any_of(faults_, [&](const Fault& other) {
      return other.kind == fault.kind && same_line(other.first, fault.first) &&
             same_line(other.second, fault.second);
    });
    if (known) return;
    const auto place = std::ranges::upper_bound(faults_, fault.kind, {}, &Fault::kind);
    faults_.insert(place, std::move(fault));
  }

  void find_overflows() {
    for (const Allocation& last : recording_.allocations) {
      const Index capacity = recording_.chip.capacity(last.memory);
      if (last.used <= capacity) continue;
      const Allocation* largest = &last;
      for (const Allocation& other : recording_.allocations) {
        const bool beside = other.core == last.core && other.memory == last.memory;
        if (beside && other.bytes() >= largest->bytes() && &other < &last) largest = &other;
      }
      report(
          {FaultKind::overflow, largest->line, last.line,
           concatenate("with '", last.name, "' at ", last.line, ", ", core_name(last.core),
                       " needs ", last.used, " bytes of ", last.memory, " and has ", capacity,
                       "; the largest buffer so far is '", largest->name, "' at ", largest->line),
           concatenate("free ", last.used - capacity,
                       " bytes with smaller tiles or fewer stages")});
    }
    for (Node node = 0; node < std::ssize(recording_.code); ++node) {
      for (const Buffer& part : recording_.operands_of(at(node))) {
        const Allocation& whole = recording_[part];
        if (whole.contains(part)) continue;
        report({FaultKind::overflow, whole.line, line(node),
                concatenate(describe(node), " touches ", describe(part), ", which has ",
                            whole.height, " rows and ", whole.width, " columns from ", whole.line),
                "clip the access at the edge, or allocate more"});
      }
    }
  }

  void find_barrier_faults() {
    for (Node node = 0; node < std::ssize(recording_.code); ++node) {
      if (at(node).op != Op::barrier) continue;
      const int core = at(node).core;
      const auto among = static_cast<CoreKind>(at(node).id);
      if (among == recording_.kind(core)) continue;
      const auto& members = graph_.barriers(among == CoreKind::cube ? 0 : recording_.cores() - 1);
      const Line theirs = members.empty() ? line(node) : line(members.front());
      report({FaultKind::wrong_core, theirs, line(node),
              concatenate(core_name(core), " joins at ", line(node), " the barrier of the ", among,
                          " cores at ", theirs, ", which spans no other kind, and hangs"),
              concatenate(
                  "leave the barrier to the ", among,
                  " cores, and pass its news on with CrossCoreSetFlag and CrossCoreWaitFlag")});
    }
    for (int core = 0; core < recording_.cores(); ++core) {
      for (int other = 0; other < recording_.cores(); ++other) {
        const std::vector<Node>& joined = graph_.barriers(other);
        if (recording_.kind(other) != recording_.kind(core)) continue;
        if (graph_.barriers(core).size() <= joined.size()) continue;
        const Node lonely = graph_.barriers(core)[joined.size()];
        report({FaultKind::wait_in_vain, line(joined.empty() ? lonely : joined.back()),
                line(lonely),
                concatenate(core_name(core), " hangs in ", describe(lonely), ", which ",
                            core_name(other), " never joins"),
                concatenate("let every ", recording_.kind(core),
                            " core join, even one with no work")});
      }
    }
  }

  /// The wait of `flag` that stands between the two sides of a race and would order them, had it
  /// not been let through by an earlier set.
  Node early_wait(const Flag& flag, const Race& race) const {
    if (flag.sets.empty() || flag.waits.empty()) return no_node;
    if (graph_.lane(flag.sets.front()) != graph_.lane(race.first) ||
        graph_.lane(flag.waits.front()) != graph_.lane(race.second) ||
        at(race.first).core != at(race.second).core) {
      return no_node;
    }
    const auto set = std::ranges::upper_bound(flag.sets, race.first);
    if (set == flag.sets.end()) return no_node;
    const auto wait = std::ranges::upper_bound(flag.waits, *set);
    return wait != flag.waits.end() && *wait < race.second ? *wait : no_node;
  }

  /// Takes over the races that the stray set causes.
  void report_left_set(const Flag& flag) {
    const Node stray = at(flag.sets[0]).op == Op::set ? stray_set(flag) : flag.sets.back();
    const auto next = std::ranges::upper_bound(flag.waits, stray);
    Node partner = flag.waits.empty() ? stray : flag.waits.back();
    std::string message = concatenate("on ", core_name(at(stray).core), ", ", describe(stray),
                                      " has no wait of its own (sets: ", std::ssize(flag.sets),
                                      ", waits: ", std::ssize(flag.waits), ")");
    if (at(stray).op == Op::set && next != flag.waits.end()) {
      partner = *next;
      message +=
          concatenate(", so from ", describe(partner), " on, every wait passes one step early");
    } else {
      message += ", so the next code to use the event will pass its wait early";
    }
    std::erase_if(accesses_.races, [&](const Race& race) {
      if (early_wait(flag, race) == no_node) return false;
      message += concatenate("; ", describe(race.second), " can overtake ", describe(race.first),
                             " in '", recording_.allocations[race.allocation].name, "'");
      return true;
    });
    report(
        {FaultKind::flag_left_set, line(stray), line(partner), message,
         concatenate("add ", flag_call(stray, "WaitFlag"), " for the last set at ", line(stray))});
  }

  void report_wait_in_vain(const Flag& flag) {
    const Node stray = at(flag.waits[0]).op == Op::wait ? stray_wait(flag) : flag.waits.back();
    const Node partner = flag.sets.empty() ? stray : flag.sets.back();
    report(
        {FaultKind::wait_in_vain, line(partner), line(stray),
         concatenate("on ", core_name(at(stray).core), ", ", describe(stray),
                     " has no set of its own (sets: ", std::ssize(flag.sets),
                     ", waits: ", std::ssize(flag.waits), "), and the core hangs",
                     flag.sets.empty() ? "" : concatenate("; the last set is at ", line(partner))),
         concatenate("add ", flag_call(stray, "SetFlag"), " for the wait at ", line(stray))});
  }

  /// What a stuck instruction waits for, or `no_node` if nothing would ever answer it.
  Node blocker(Node node) const {
    for (const Edge& edge : graph_.edges(node)) {
      if (edge.from == no_node) return no_node;
      const Node head = accesses_.stuck[graph_.lane(edge.from)];
      if (head != no_node && head <= edge.from) return edge.from;
    }
    return no_node;
  }

  void find_deadlocks() {
    // A missing set shifts every later pairing, and any cycle is then its effect.
    if (std::ranges::count(faults_, FaultKind::wait_in_vain, &Fault::kind) > 0) return;
    for (Node node : accesses_.stuck) {
      std::vector<Node> path;
      while (node != no_node && std::ranges::find(path, node) == path.end()) {
        path.push_back(node);
        const Node awaited = blocker(node);
        node = awaited == no_node ? no_node : accesses_.stuck[graph_.lane(awaited)];
      }
      if (node == no_node) continue;
      path.erase(path.begin(), std::ranges::find(path, node));
      std::rotate(path.begin(), std::ranges::min_element(path), path.end());
      std::string message = "on " + core_name(at(path.front()).core);
      for (const Node wait : path) {
        message += concatenate(", ", describe(wait), " needs ", describe(blocker(wait)),
                               ", which is queued behind the next wait");
      }
      const Node set = blocker(path.back());
      report({FaultKind::deadlock, line(path.front()), line(set), message + ", which is the first",
              concatenate("move ", describe(set), " before ", describe(path.front()),
                          ", or set that flag once more at the start")});
    }
  }

  std::string mend(const Race& race) const {
    const Instruction& first = at(race.first);
    const Instruction& second = at(race.second);
    if (first.core == second.core && first.pipe == second.pipe) {
      return concatenate("add PipeBarrier<", first.pipe, "> before ", second.line);
    }
    if (first.core == second.core) {
      const std::string pair = event(first.pipe, second.pipe);
      return concatenate("add SetFlag", pair, " after ", first.line, " and WaitFlag", pair,
                         " before ", second.line);
    }
    const CoreKind kind = recording_.kind(first.core);
    const std::string barrier = concatenate("a barrier of the ", kind, " cores after ", first.line);
    if (kind == recording_.kind(second.core)) {
      return concatenate("add ", barrier, " and before ", second.line);
    }
    const bool linked = recording_.cluster(first.core) == recording_.cluster(second.core);
    return concatenate("add ", linked ? "" : barrier + ", then ", "CrossCoreSetFlag on ",
                       first.pipe, " after ", first.line, " and CrossCoreWaitFlag before ",
                       second.line);
  }

  /// Tries the barriers, and sees which races they order.
  std::vector<bool> hidden_by_barriers() const {
    const std::vector<Race>& races = accesses_.races;
    std::multimap<Node, std::size_t> ending_at;
    for (std::size_t i = 0; i < races.size(); ++i) ending_at.emplace(races[i].second, i);
    std::vector<bool> hidden(races.size());
    const Graph serial(recording_, true);
    walk(serial, [&](Node node, const Clock& clock) {
      for (auto [it, end] = ending_at.equal_range(node); it != end; ++it) {
        const Node first = races[it->second].first;
        hidden[it->second] = clock[serial.lane(first)] >= first;
      }
    });
    return hidden;
  }

  void report_races() {
    if (accesses_.races.empty()) return;
    const std::vector<bool> hidden = hidden_by_barriers();
    for (std::size_t i = 0; i < hidden.size(); ++i) {
      const Race& race = accesses_.races[i];
      const auto side = [&](Node node, bool writes) {
        return concatenate(describe(node), " (", core_name(at(node).core),
                           writes ? ", writes" : ", reads", ")");
      };
      const Allocation& buffer = recording_.allocations[race.allocation];
      std::string message =
          concatenate("nothing orders ", side(race.first, race.first_writes), " and ",
                      side(race.second, race.second_writes),
                      buffer.is_whole_memory ? concatenate(" at byte ", race.element, " of ")
                                             : concatenate(" in '", buffer.name, "' in "),
                      buffer.memory);
      for (const Flag& flag : graph_.flags()) {
        const Node wait = early_wait(flag, race);
        if (wait != no_node) {
          message += concatenate("; ", describe(wait), " passes on an earlier set");
        }
      }
      const auto between =
          std::span(recording_.code).subspan(race.first, std::max(race.second - race.first, 0));
      const auto barrier = std::ranges::find_if(between, [&](const Instruction& it) {
        return it.op == Op::pipe_barrier && it.core == at(race.first).core;
      });
      if (barrier != between.end()) {
        message += concatenate("; PipeBarrier<", barrier->pipe, "> at ", barrier->line,
                               " orders that pipe only");
      }
      report({FaultKind::unordered_access, line(race.first), line(race.second), message, mend(race),
              hidden[i]});
    }
  }

  void report_unwritten(const UnwrittenRead& found) {
    const Line allocated = recording_[found.part].line;
    std::string message =
        concatenate("on ", core_name(at(found.read).core), ", ", describe(found.read), " reads ",
                    describe(found.part), " from ", allocated, ", which nothing has written");
    if (found.neighbour != no_node) {
      message += concatenate("; ", describe(found.neighbour), " writes only other parts");
    }
    report({FaultKind::unwritten_read, allocated, line(found.read), message,
            "no flag helps: clear that part first, or read only what is written"});
  }

  const Recording& recording_;
  Graph graph_;
  Accesses accesses_;
  std::vector<Fault> faults_;
};

}  // namespace
}  // namespace detail

std::string_view to_string(FaultKind kind) {
  constexpr std::array names = {"buffer overflow",
                                "barrier joined by the wrong kind of core",
                                "flag left set",
                                "wait in vain",
                                "deadlock",
                                "unordered access",
                                "read of unwritten memory"};
  return names.at(static_cast<std::size_t>(kind));
}

std::string to_string(const Fault& fault) {
  const bool miscounted =
      fault.kind == FaultKind::flag_left_set || fault.kind == FaultKind::wait_in_vain;
  const char* verdict = fault.hidden_by_barrier ? "would hide it: this is a race"
                        : miscounted            ? "would not hide it: this is a miscounted flag"
                                                : "would not hide it";
  return detail::concatenate(to_string(fault.kind), ": ", fault.message, "\n  mend: ", fault.mend,
                             "\n  PipeBarrier<ALL> ", verdict);
}

std::vector<Fault> check(const Program& program) {
  return detail::Checker(program.internals()).run();
}

}  // namespace tilefold::ascend
