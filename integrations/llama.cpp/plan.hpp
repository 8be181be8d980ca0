// Cuts a graph into calls of Tilefold, and runs of nodes for ggml's CPU back end between them.
#pragma once

#include "ops.hpp"

namespace tilefold::ggml {

struct Piece {
  int begin;
  int end;
  /// Null for a run of ggml's.
  const Op* op = nullptr;
  Match match = {};
  /// For a run of ggml's: whether it has enough work to repay waking the other threads.
  bool parallel = false;
};

/// Whether some Op can begin with this node.
bool has_op(const ggml_tensor& node);

/// Whether ggml could not read or write one of the node's tensors.
bool touches_packed(const ggml_tensor& node);

/// Before the graph has memory: makes neighbours of the matmuls that share an input, and keeps the
/// inputs of fused calls apart from their outputs.
void prepare(ggml_cgraph& graph, const ggml_backend_graph_optimize_params& allocator);

std::vector<Piece> plan(const ggml_cgraph& graph);

}  // namespace tilefold::ggml
