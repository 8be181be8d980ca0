// What each instruction waits for. Pipes run in order and flags count, so the nth wait always meets
// the nth set: the order between instructions is one fixed graph, whatever their timing. The
// checker asks what this graph implies, and the simulator runs it.
#pragma once

#include <span>
#include <vector>

#include "ascend/recording.hpp"

namespace tilefold::ascend::detail {

/// The place of an instruction in `Recording::code`.
using Node = int;
inline constexpr Node no_node = -1;

struct Edge {
  /// `no_node` for a wait that nothing answers.
  Node from = no_node;
  /// By the unit flag: the instruction may start with `from`, and cannot end before it.
  bool trails = false;
};

/// One counter: an event between two pipes, or a cross-core flag from one core to one other.
struct Flag {
  std::vector<Node> sets;
  std::vector<Node> waits;
};

class Graph {
 public:
  /// `serialized` acts as PipeBarrier<ALL> after every instruction.
  explicit Graph(const Recording& recording, bool serialized = false);

  /// A lane is the queue of one pipe of one core. Only those in use are numbered.
  int lanes() const { return static_cast<int>(queues_.size()); }
  const std::vector<Node>& queue(int lane) const { return queues_[lane]; }
  int lane(Node node) const { return lanes_[node]; }
  /// Whether `node` may start before the earlier instructions of its lane have ended.
  bool overlaps(Node node) const { return overlaps_[node]; }

  /// Besides the instruction before it in its lane.
  std::span<const Edge> edges(Node node) const {
    return std::span(edges_).subspan(first_edge_[node], first_edge_[node + 1] - first_edge_[node]);
  }

  const std::vector<Flag>& flags() const { return flags_; }
  /// The barriers that a core joins among its own kind.
  const std::vector<Node>& barriers(int core) const { return barriers_[core]; }

 private:
  using Link = std::pair<Node, Edge>;

  void link_within_cores(const Recording& recording, bool serialized, std::vector<Link>& links);
  void link_flags(const Recording& recording, std::vector<Link>& links);
  void link_barriers(const Recording& recording, std::vector<Link>& links);

  std::vector<std::vector<Node>> queues_;
  std::vector<int> lanes_;
  std::vector<bool> overlaps_;
  std::vector<int> first_edge_;
  std::vector<Edge> edges_;
  std::vector<Flag> flags_;
  std::vector<std::vector<Node>> barriers_;
};

/// For each lane, the last of its instructions that is known to have ended, or `no_node`.
using Clock = std::vector<Node>;

/// Visits each instruction that can ever run, after all that happen before it, with the clock of
/// those. Returns the first instruction of each lane that cannot, or `no_node`.
std::vector<Node> walk(const Graph& graph, const std::function<void(Node, const Clock&)>& visit);

}  // namespace tilefold::ascend::detail
