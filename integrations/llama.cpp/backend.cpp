#include "backend.hpp"

#include <algorithm>
#include <list>
#include <utility>

#include "report.hpp"

namespace tilefold::ggml {
namespace {

/// While this lives, a tensor's data is a copy.
class SetAside {
 public:
  SetAside(ggml_tensor& tensor, std::vector<std::byte>& copy, Executor& threads)
      : tensor_(&tensor) {
    const std::size_t size = ggml_nbytes(&tensor);
    if (copy.size() < size) copy.resize(size);
    const int parts = int(std::min<std::size_t>(size / bytes_for_a_thread, threads.workers()));
    if (parts > 1) {
      threads.run(parts, [&](int part) {
        const std::size_t first = size * part / parts, end = size * (part + 1) / parts;
        std::memcpy(&copy[first], static_cast<std::byte*>(tensor.data) + first, end - first);
      });
    } else {
      std::memcpy(copy.data(), tensor.data, size);
    }
    original_ = std::exchange(tensor.data, copy.data());
  }
  SetAside(const SetAside&) = delete;
  SetAside& operator=(const SetAside&) = delete;
  ~SetAside() { tensor_->data = original_; }

 private:
  static constexpr std::size_t bytes_for_a_thread = 1 << 18;

  ggml_tensor* tensor_;
  void* original_;
};

}  // namespace

void Backend::optimize(ggml_cgraph& graph) {
  plans_.clear();
  prepare(graph);
}

ggml_status Backend::compute(ggml_cgraph& graph) {
  if (cpu_.wants_reference()) return cpu_.compute_whole(graph);
  // A graph without a uid, such as a part cut out for a callback, cannot be recognized again.
  if (graph.uid == 0) return run(graph, plan(graph));
  auto found = plans_.find(graph.uid);
  if (found == plans_.end()) found = plans_.emplace(graph.uid, plan(graph)).first;
  return run(graph, found->second);
}

ggml_status Backend::run(ggml_cgraph& graph, const std::vector<Piece>& pieces) {
  if (!reported_) reported_ = report(graph, pieces);
  if (std::ranges::none_of(pieces, &Piece::op)) return cpu_.compute_whole(graph);
  resources_.context = cpu_.context();
  resources_.selections.forget();
  for (const Piece& piece : pieces) {
    if (piece.op != nullptr) {
      run(piece);
      continue;
    }
    ggml_cgraph part = graph;
    part.nodes += piece.begin;
    part.n_nodes = piece.end - piece.begin;
    part.uid = 0;
    const ggml_status status = cpu_.compute_part(part, piece.parallel);
    if (status != GGML_STATUS_SUCCESS) return status;
  }
  return GGML_STATUS_SUCCESS;
}

void Backend::run(const Piece& piece) {
  if (copies_.size() < piece.overwritten.size()) copies_.resize(piece.overwritten.size());
  // The last in is the first out, in case a tensor is listed twice.
  std::list<SetAside> inputs;
  for (ggml_tensor* input : piece.overwritten)
    inputs.emplace_front(*input, copies_[inputs.size()], cpu_);
  piece.match.run(resources_);
  ++calls_[piece.op];
}

std::string Backend::calls() const {
  std::string text;
  for (const Op* op : all_ops) {
    if (const auto found = calls_.find(op); found != calls_.end())
      text += (text.empty() ? "ran " : ", ") + std::to_string(found->second) + " " + op->name;
  }
  if (text.empty()) return text;
  return text + (resources_.context.executor == nullptr ? ", on OpenMP's" : ", on ggml's") +
         " threads";
}

}  // namespace tilefold::ggml
