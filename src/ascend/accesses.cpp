#include "ascend/accesses.hpp"

#include <algorithm>
#include <set>

namespace tilefold::ascend::detail {
namespace {

/// Large buffers keep a history for each band of rows, so that every history stays short.
constexpr Index band_rows = 64;

struct Rectangle {
  Range rows;
  Range columns;

  Rectangle intersect(const Rectangle& other) const {
    return {rows.intersect(other.rows), columns.intersect(other.columns)};
  }
  bool empty() const { return rows.empty() || columns.empty(); }
  bool covers(const Rectangle& other) const { return intersect(other) == other; }

  friend bool operator==(const Rectangle&, const Rectangle&) = default;
};

struct Access {
  Rectangle area;
  Node node;
  bool writes;
  bool atomic;
  bool found_unwritten = false;
};

using History = std::vector<Access>;

/// A part of `area` that no write in `history` covers.
std::optional<Rectangle> find_gap(const Rectangle& area, std::span<const Access> history) {
  if (area.empty()) return std::nullopt;
  for (std::size_t i = history.size(); i-- > 0;) {
    const Rectangle cut = area.intersect(history[i].area);
    if (!history[i].writes || cut.empty()) continue;
    for (const Rectangle& rest : {Rectangle{{area.rows.begin, cut.rows.begin}, area.columns},
                                  Rectangle{{cut.rows.end, area.rows.end}, area.columns},
                                  Rectangle{cut.rows, {area.columns.begin, cut.columns.begin}},
                                  Rectangle{cut.rows, {cut.columns.end, area.columns.end}}}) {
      if (const auto gap = find_gap(rest, history.first(i))) return gap;
    }
    return std::nullopt;
  }
  return area;
}

class Tracker {
 public:
  Tracker(const Recording& recording, const Graph& graph)
      : recording_(recording), graph_(graph), histories_(recording.allocations.size()) {}

  void visit(Node node, const Clock& clock) {
    const Instruction& instruction = recording_.code[node];
    if (!instruction.is_work()) return;
    const std::span<const Buffer> reads = instruction.accumulate
                                              ? recording_.operands_of(instruction)
                                              : recording_.inputs_of(instruction);
    for (const Buffer& input : reads) touch(input, node, false, clock);
    for (const Buffer& output : recording_.outputs_of(instruction)) {
      touch(output, node, true, clock);
    }
  }

  Accesses finish(std::vector<Node> stuck) {
    // A read that only overtook its write is reported as that race.
    std::erase_if(found_.unwritten, [&](const UnwrittenRead& unwritten) {
      return overtaking_.contains(site(unwritten.read));
    });
    found_.stuck = std::move(stuck);
    return std::move(found_);
  }

 private:
  using Site = std::pair<std::string_view, int>;

  Site site(Node node) const {
    return {recording_.code[node].line.file, recording_.code[node].line.number};
  }

  void touch(const Buffer& buffer, Node node, bool writes, const Clock& clock) {
    const Allocation& allocation = recording_[buffer];
    if (allocation.role == Role::input) return;
    const Range all{0, allocation.height};
    const Rectangle area =
        Rectangle{all, {0, allocation.width}}.intersect({rows_of(buffer), columns_of(buffer)});
    if (area.empty()) return;
    const Index step = allocation.memory == Memory::global || allocation.is_whole_memory
                           ? band_rows
                           : allocation.height;
    std::vector<History>& bands = histories_[buffer.allocation];
    bands.resize(divide_up(allocation.height, step));
    for (Index band = area.rows.begin / step; band * step < area.rows.end; ++band) {
      const Rectangle part{area.rows.intersect(all.chunk(band, step)), area.columns};
      add({part, node, writes, writes && recording_.code[node].atomic}, buffer.allocation,
          bands[band], clock);
    }
  }

  void add(Access access, int allocation, History& history, const Clock& clock) {
    if (!access.writes && !recording_.allocations[allocation].is_whole_memory) {
      access.found_unwritten = note_if_unwritten(access, allocation, history);
    }
    std::erase_if(history, [&](const Access& earlier) {
      if (access.area.intersect(earlier.area).empty()) return false;
      const bool ordered =
          earlier.node == access.node || clock[graph_.lane(earlier.node)] >= earlier.node;
      const bool conflicts =
          (access.writes || earlier.writes) && !(access.atomic && earlier.atomic);
      if (!ordered && conflicts) note_race(earlier, access, allocation);
      // Whatever would race with the earlier access now races with this one.
      return access.area.covers(earlier.area) &&
             ((access.writes && !access.atomic) || (ordered && !conflicts));
    });
    history.push_back(access);
  }

  bool note_if_unwritten(const Access& read, int allocation, const History& history) {
    const std::optional<Rectangle> gap = find_gap(read.area, history);
    if (gap && unwritten_sites_.insert(site(read.node)).second) {
      const auto write = std::ranges::find_if(history, &Access::writes);
      found_.unwritten.push_back(
          {read.node,
           {allocation, gap->rows.begin, gap->columns.begin, gap->rows.size(), gap->columns.size()},
           write == history.end() ? no_node : write->node});
    }
    return gap.has_value();
  }

  void note_race(const Access& earlier, const Access& later, int allocation) {
    if (earlier.found_unwritten) overtaking_.insert(site(earlier.node));
    const bool one_core = recording_.code[earlier.node].core == recording_.code[later.node].core;
    const Rectangle both = earlier.area.intersect(later.area);
    const Allocation& whole = recording_.allocations[allocation];
    Race race{earlier.node,   later.node,   allocation,
              earlier.writes, later.writes, both.rows.begin * whole.width + both.columns.begin};
    if (one_core ? race.first > race.second : earlier.found_unwritten) {
      std::swap(race.first, race.second);
      std::swap(race.first_writes, race.second_writes);
    }
    if (race_sites_.emplace(site(race.first), site(race.second)).second) {
      found_.races.push_back(race);
    }
  }

  const Recording& recording_;
  const Graph& graph_;
  std::vector<std::vector<History>> histories_;
  std::set<std::pair<Site, Site>> race_sites_;
  std::set<Site> unwritten_sites_;
  std::set<Site> overtaking_;
  Accesses found_;
};

}  // namespace

Accesses follow_accesses(const Recording& recording, const Graph& graph) {
  Tracker tracker(recording, graph);
  return tracker.finish(
      walk(graph, [&](Node node, const Clock& clock) { tracker.visit(node, clock); }));
}

}  // namespace tilefold::ascend::detail
