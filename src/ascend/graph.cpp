#include "ascend/graph.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>
#include <unordered_map>
#include <utility>

namespace tilefold::ascend::detail {

Graph::Graph(const Recording& recording, bool serialized)
    : first_edge_(recording.code.size() + 2), barriers_(recording.cores()) {
  std::vector<Link> links;
  link_within_cores(recording, serialized, links);
  link_flags(recording, links);
  link_barriers(recording, links);

  // A counting sort by instruction.
  for (const Link& link : links) ++first_edge_[link.first + 2];
  std::partial_sum(first_edge_.begin(), first_edge_.end(), first_edge_.begin());
  edges_.resize(links.size());
  for (const auto& [node, edge] : links) edges_[first_edge_[node + 1]++] = edge;
}

void Graph::link_within_cores(const Recording& recording, bool serialized,
                              std::vector<Link>& links) {
  std::vector<Node> latest(recording.cores() * pipe_count, no_node);
  std::vector<Node> latest_with_unit_flag(recording.allocations.size(), no_node);
  for (Node node = 0; node < std::ssize(recording.code); ++node) {
    const Instruction& instruction = recording.code[node];
    const auto pipes = std::span(latest).subspan(instruction.core * pipe_count, pipe_count);
    Node& before = pipes[static_cast<int>(instruction.pipe)];
    lanes_.push_back(before == no_node ? lanes() : lanes_[before]);
    if (before == no_node) queues_.emplace_back();
    queues_[lanes_.back()].push_back(node);
    overlaps_.push_back(recording.chip.vector_overlaps && instruction.pipe == Pipe::vector &&
                        instruction.op != Op::pipe_barrier && !serialized);

    const bool drains = serialized || instruction.op == Op::drain;
    for (const Node other : drains ? pipes : pipes.first(1)) {
      if (other > before) links.push_back({node, {other}});
    }
    before = node;

    if (instruction.unit_flag) {
      const Buffer& sums = instruction.op == Op::mmad ? recording.outputs_of(instruction).front()
                                                      : recording.inputs_of(instruction).front();
      const Node other = std::exchange(latest_with_unit_flag[sums.allocation], node);
      if (other != no_node && lane(other) != lane(node)) links.push_back({node, {other, true}});
    }
  }
}

void Graph::link_flags(const Recording& recording, std::vector<Link>& links) {
  // From which core and pipe, to which, and the event.
  std::map<std::tuple<int, Pipe, int, Pipe, int>, Flag> counters;
  for (Node node = 0; node < std::ssize(recording.code); ++node) {
    const Instruction& it = recording.code[node];
    if (it.op == Op::set) {
      counters[{it.core, it.pipe, it.core, it.peer, it.id}].sets.push_back(node);
    } else if (it.op == Op::wait) {
      counters[{it.core, it.peer, it.core, it.pipe, it.id}].waits.push_back(node);
    } else if (it.op == Op::cross_core_set || it.op == Op::cross_core_wait) {
      for (const int other : recording.peers(it.core, it.reach)) {
        if (it.op == Op::cross_core_set) {
          counters[{it.core, {}, other, {}, it.id}].sets.push_back(node);
        } else {
          counters[{other, {}, it.core, {}, it.id}].waits.push_back(node);
        }
      }
    }
  }
  for (auto& [key, flag] : counters) {
    for (std::size_t i = 0; i < flag.waits.size(); ++i) {
      links.push_back({flag.waits[i], {i < flag.sets.size() ? flag.sets[i] : no_node}});
    }
    flags_.push_back(std::move(flag));
  }
}

void Graph::link_barriers(const Recording& recording, std::vector<Link>& links) {
  for (Node node = 0; node < std::ssize(recording.code); ++node) {
    const Instruction& instruction = recording.code[node];
    if (instruction.op != Op::barrier) continue;
    if (static_cast<CoreKind>(instruction.id) == recording.kind(instruction.core)) {
      barriers_[instruction.core].push_back(node);
    } else {
      links.push_back({node, {no_node}});
    }
  }
  for (int core = 0; core < recording.cores(); ++core) {
    for (int other = 0; other < recording.cores(); ++other) {
      if (other == core || recording.kind(other) != recording.kind(core)) continue;
      for (std::size_t i = 0; i < barriers_[core].size(); ++i) {
        const Node arrival = i < barriers_[other].size() ? barriers_[other][i] - 1 : no_node;
        links.push_back({barriers_[core][i], {arrival}});
      }
    }
  }
}

std::vector<Node> walk(const Graph& graph, const std::function<void(Node, const Clock&)>& visit) {
  std::vector<int> followers;
  for (int lane = 0; lane < graph.lanes(); ++lane) {
    followers.resize(std::max<std::size_t>(followers.size(), graph.queue(lane).back() + 1));
  }
  for (Node node = 0; node < std::ssize(followers); ++node) {
    for (const Edge& edge : graph.edges(node)) {
      if (edge.from != no_node) ++followers[edge.from];
    }
  }

  std::vector<Clock> clocks(graph.lanes(), Clock(graph.lanes(), no_node));
  std::unordered_map<Node, Clock> awaited;  // kept until the last follower has taken it
  const auto has_ended = [&](const Edge& edge) { return awaited.contains(edge.from); };
  const auto run = [&](Node node, Clock& clock) {
    for (const Edge& edge : graph.edges(node)) {
      const Clock& other = awaited[edge.from];
      for (std::size_t i = 0; i < clock.size(); ++i) clock[i] = std::max(clock[i], other[i]);
      if (--followers[edge.from] == 0) awaited.erase(edge.from);
    }
    if (!graph.overlaps(node)) clock[graph.lane(node)] = node;
    visit(node, clock);
    if (followers[node] > 0) (awaited[node] = clock)[graph.lane(node)] = node;
  };

  std::vector<std::size_t> done(graph.lanes());
  std::vector<Node> stuck(graph.lanes());
  for (bool progress = true; std::exchange(progress, false);) {
    for (int lane = 0; lane < graph.lanes(); ++lane) {
      const std::vector<Node>& queue = graph.queue(lane);
      std::size_t& next = done[lane];
      while (next < queue.size() && std::ranges::all_of(graph.edges(queue[next]), has_ended)) {
        run(queue[next++], clocks[lane]);
        progress = true;
      }
      stuck[lane] = next < queue.size() ? queue[next] : no_node;
    }
  }
  return stuck;
}

}  // namespace tilefold::ascend::detail
