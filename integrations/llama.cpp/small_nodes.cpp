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

void SmallNodes::add_to(Program& program) && {
  std::vector<std::span<const std::byte>> reads;
  std::vector<std::span<const std::byte>> writes;
  reads.reserve(3 * nodes_.size());
  writes.reserve(nodes_.size());
  lines_.reserve(24 * nodes_.size());
  const auto note = [this](const ggml_tensor* tensor, auto& accesses) {
    if (tensor == nullptr) return;
    accesses.push_back(bytes_of(*tensor));
    if (std::ranges::count(lines_, tensor) > 0) return;
    for (std::size_t at = 0; at < sizeof(ggml_tensor) + 63; at += 64)
      lines_.push_back(reinterpret_cast<const std::byte*>(tensor) + at);
    lines_.push_back(tensor->data);
  };
  for (const Node& node : nodes_) {
    note(node.tensor, writes);
    for (const ggml_tensor* source : node.tensor->src) note(source, reads);
  }
  program.call([self = std::move(*this)]() mutable { self.compute(); }, {reads, writes});
}

void SmallNodes::compute() {
  const ggml_compute_params alone = {0, 1, scratch_.size(), scratch_.data(), pool_, false, {}};
  // The weights have driven everything out of the caches. Fetching it all at once is much faster.
  for (const void* line : lines_) __builtin_prefetch(line);
  for (const Node& node : nodes_) node.function(&alone, node.tensor);
}

}  // namespace tilefold::ggml
