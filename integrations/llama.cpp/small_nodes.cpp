#include "small_nodes.hpp"

#include <algorithm>
#include <string_view>

#include "host.hpp"

namespace tilefold::ggml {
namespace {

/// Null if the op is not on the list, or if the host hides its function.
ggml_compute_forward_t function_for(const ggml_tensor& node) {
  struct Row {
    std::string_view op;
    void* function;
  };
#define TILEFOLD_ROW(op, name) {#op, find_in_cpu_library("ggml_compute_forward_" #name)},
  static const Row rows[] = {TILEFOLD_GGML_SMALL_OPS(TILEFOLD_ROW)};
#undef TILEFOLD_ROW
  const Row* row = std::ranges::find(rows, ggml_op_name(node.op.number), &Row::op);
  return row == std::end(rows) ? nullptr : reinterpret_cast<ggml_compute_forward_t>(row->function);
}

}  // namespace

std::optional<SmallNodes> SmallNodes::find(const ggml_cgraph& part, ggml_threadpool* alone) {
  if (ggml_graph_plan == nullptr) return std::nullopt;
  SmallNodes small;
  small.nodes_.reserve(part.n_nodes);
  for (ggml_tensor* node : std::span(part.nodes, part.n_nodes)) {
    if (!computes(*node)) continue;
    const ggml_compute_forward_t function = function_for(*node);
    if (function == nullptr || !has_readable_sources(*node)) return std::nullopt;
    small.nodes_.push_back({function, node});
  }
  small.scratch_.resize(ggml_graph_plan(&part, 1, alone).work_size);
  small.pool_ = alone;
  return small;
}

/// The descriptions of the tensors count as read too, so that they are fetched in time.
void SmallNodes::add_to(Recorder recorder) && {
  std::vector<std::span<const std::byte>> reads = {std::as_bytes(std::span(nodes_))};
  std::vector<std::span<const std::byte>> writes = {scratch_};
  std::vector<const ggml_tensor*> noted = {nullptr};
  const auto note = [&](const ggml_tensor* tensor, auto& accesses) {
    if (std::ranges::count(noted, tensor) > 0) return;
    noted.push_back(tensor);
    accesses.push_back(bytes_of(*tensor));
    reads.push_back(std::as_bytes(std::span(tensor, 1)));
  };
  for (const Node& node : nodes_) {
    note(node.tensor, writes);
    for (const ggml_tensor* source : node.tensor->src) note(source, reads);
  }
  recorder.call([self = std::move(*this)]() mutable { self.compute(); }, {reads, writes});
}

void SmallNodes::compute() {
  const ggml_compute_params alone = {0, 1, scratch_.size(), scratch_.data(), pool_, false, {}};
  for (const Node& node : nodes_) node.function(&alone, node.tensor);
}

}  // namespace tilefold::ggml
