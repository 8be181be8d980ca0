// llama.cpp's order of nodes puts other work between the parts of a recurrent layer. This moves the
// earlier parts down to the last one. What it does must not depend on the size of the batch,
// because ggml reuses one plan of memory for all graphs that have as many nodes.
#include <algorithm>

#include "ops.hpp"

namespace tilefold::ggml {
namespace {

using Nodes = std::vector<const ggml_tensor*>;

/// The parts of a layer lie within so many nodes of its SSM_CONV or GATED_DELTA_NET.
constexpr int layer_reach = 96;

bool holds(const Nodes& nodes, const ggml_tensor* node) {
  return std::ranges::find(nodes, node) != nodes.end();
}

/// Adds the nodes that store a part of `tensor` in a cache.
void add_stores(Nodes& parts, std::span<ggml_tensor*> nearby, const ggml_tensor* tensor) {
  for (const ggml_tensor* node : nearby) {
    if ((node->op == GGML_OP_CPY || node->op == GGML_OP_SET_ROWS) &&
        &owner_of(*node->src[0]) == tensor)
      parts.push_back(node);
  }
}

/// Moves the parts and their views behind the other nodes between them, unless one of those reads
/// or writes what a part writes.
void sink_together(std::span<ggml_tensor*> nearby, Nodes parts) {
  const auto is_part = [&](const ggml_tensor* node) { return holds(parts, node); };
  if (std::ranges::count_if(nearby, is_part) != std::ssize(parts)) return;
  const std::span stretch(std::ranges::find_if(nearby, is_part),
                          std::find_if(nearby.rbegin(), nearby.rend(), is_part).base());
  Nodes written;
  for (const ggml_tensor* part : parts) written.push_back(&owner_of(*part));
  const auto is_written = [&](const ggml_tensor* source) {
    return source != nullptr && holds(written, &owner_of(*source));
  };
  for (const ggml_tensor* node : stretch) {
    if (is_part(node)) continue;
    if (!ggml_op_is_empty(node->op)) {
      if (std::ranges::any_of(node->src, is_written)) return;
    } else if (is_part(node->src[0])) {
      parts.push_back(node);
    }
  }
  std::ranges::stable_partition(stretch, std::not_fn(is_part));
}

/// The GET_ROWS that some states come from and its stores, or nothing.
Nodes gather_of(const ggml_tensor& states, std::span<ggml_tensor*> nearby) {
  if (owner_of(states).op != GGML_OP_GET_ROWS) return {};
  Nodes parts = {&owner_of(states)};
  add_stores(parts, nearby, parts[0]);
  return parts;
}

void order_convolution(const ggml_tensor& node, std::span<ggml_tensor*> nearby) {
  const ggml_tensor* window = node.src[0];
  Nodes parts = window->op == GGML_OP_CONCAT ? gather_of(*window->src[0], nearby) : Nodes();
  if (parts.empty()) return;
  parts.insert(parts.end(), {window, &node});
  add_stores(parts, nearby, window);
  sink_together(nearby, parts);
}

void order_delta_rule(const ggml_tensor& node, std::span<ggml_tensor*> nearby) {
  Nodes parts = gather_of(*node.src[5], nearby);
  if (parts.empty()) return;
  parts.push_back(&node);
  const auto is_fusable_norm = [&](const ggml_tensor* scale) {
    return scale->op == GGML_OP_SCALE && scale->src[0]->op == GGML_OP_RMS_NORM &&
           &owner_of(*scale->src[0]->src[0]) == &owner_of(*node.src[2]);
  };
  if (is_fusable_norm(node.src[0]) && is_fusable_norm(node.src[1])) {
    parts.insert(parts.end(), {node.src[0], node.src[0]->src[0], node.src[1], node.src[1]->src[0]});
  }
  sink_together(nearby, parts);
}

}  // namespace

void gather_recurrent_layers(ggml_cgraph& graph) {
  for (int index = 0; index < graph.n_nodes; ++index) {
    const ggml_tensor& node = *graph.nodes[index];
    const std::span nearby(graph.nodes + std::max(0, index - layer_reach), graph.nodes + index + 1);
    if (node.op == GGML_OP_SSM_CONV) order_convolution(node, nearby);
    if (node.op == GGML_OP_GATED_DELTA_NET) order_delta_rule(node, nearby);
  }
}

}  // namespace tilefold::ggml
