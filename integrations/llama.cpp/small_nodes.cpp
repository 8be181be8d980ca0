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
  static const auto plan =
      reinterpret_cast<ggml_graph_plan_t>(find_in_cpu_library("ggml_graph_plan"));
  SmallNodes small;
  for (ggml_tensor* node : std::span(part.nodes, part.n_nodes)) {
    if (!computes(*node)) continue;
    const ggml_compute_forward_t function = function_for(*node);
    if (plan == nullptr || function == nullptr || !has_readable_sources(*node)) return std::nullopt;
    small.nodes_.push_back({function, node});
  }
  small.scratch_.resize(plan(&part, 1, alone).work_size);
  small.pool_ = alone;
  return small;
}

void SmallNodes::add_to(Program& program) && {
  std::vector<std::span<const std::byte>> reads;
  std::vector<std::span<const std::byte>> writes;
  for (const Node& node : nodes_) {
    writes.push_back(bytes_of(*node.tensor));
    for (const ggml_tensor* source : node.tensor->src) {
      if (source != nullptr) reads.push_back(bytes_of(*source));
    }
  }
  program.call([self = std::move(*this)]() mutable { self.compute(); }, {reads, writes});
}

void SmallNodes::compute() {
  const ggml_compute_params alone = {0, 1, scratch_.size(), scratch_.data(), pool_, false, {}};
  for (const Node& node : nodes_) node.function(&alone, node.tensor);
}

}  // namespace tilefold::ggml
