#include "backend.hpp"

#include <algorithm>

#include "report.hpp"
#include "small_nodes.hpp"

namespace tilefold::ggml {

void Backend::optimize(ggml_cgraph& graph) {
  recordings_.clear();
  prepare(graph);
}

ggml_status Backend::compute(ggml_cgraph& graph) {
  if (cpu_.wants_reference()) return cpu_.compute_whole(graph);
  return trace_.of_graph([&] {
    // A graph without a uid, such as a part cut out for a callback, cannot be recognized again.
    Recording once;
    Recording& recording = graph.uid == 0 ? once : recordings_[graph.uid];
    if (recording.threads != cpu_.workers()) recording = record(graph);
    return run(graph, recording);
  });
}

Backend::Recording Backend::record(const ggml_cgraph& graph) {
  const std::vector<Piece> pieces = plan(graph);
  if (!reported_) reported_ = report(graph, pieces);
  Recording recording = {cpu_.workers()};
  if (std::ranges::none_of(pieces, &Piece::op)) return recording;

  const Context context = trace_.attach({.threads = cpu_.workers(), .executor = &cpu_});
  Crew& crew = crews_.try_emplace(cpu_.workers(), context).first->second;
  std::vector<Stretch>& stretches = recording.stretches;
  const auto program = [&]() -> Program& {
    if (stretches.empty() || !stretches.back().program) stretches.push_back({Program(crew)});
    return *stretches.back().program;
  };
  for (const Piece& piece : pieces) {
    if (piece.op != nullptr) {
      Recorder(program(), resources_, recording.kept).add(piece);
      ++recording.calls[piece.op];
      continue;
    }
    ggml_cgraph part = graph;
    part.nodes += piece.begin;
    part.n_nodes = piece.end - piece.begin;
    part.uid = 0;
    if (auto small = piece.parallel ? std::nullopt : SmallNodes::find(part, cpu_.pool_of_one())) {
      std::move(*small).add_to({program(), resources_, recording.kept});
    } else {
      stretches.push_back({std::nullopt, part, piece.parallel});
    }
  }
  return recording;
}

ggml_status Backend::run(ggml_cgraph& graph, Recording& recording) {
  if (recording.stretches.empty()) return cpu_.compute_whole(graph);
  resources_.selections.forget();
  for (Stretch& stretch : recording.stretches) {
    const ggml_status status = stretch.program ? cpu_.compute(*stretch.program)
                                               : cpu_.compute_part(stretch.nodes, stretch.parallel);
    if (status != GGML_STATUS_SUCCESS) return status;
  }
  for (const auto& [op, count] : recording.calls) calls_[op] += count;
  return GGML_STATUS_SUCCESS;
}

std::string Backend::calls() const {
  std::string text;
  for (const Op* op : all_ops) {
    if (const auto found = calls_.find(op); found != calls_.end())
      text += (text.empty() ? "ran " : ", ") + std::to_string(found->second) + " " + op->name;
  }
  return text;
}

}  // namespace tilefold::ggml
