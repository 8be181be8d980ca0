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
  /// The inputs of the match that share memory with its result. ggml takes them to be dead by the
  /// time of the last node.
  std::vector<ggml_tensor*> overwritten = {};
  /// For a run of ggml's: whether it has enough work to repay waking the other threads.
  bool parallel = false;
};

/// Whether some Op can begin with this node.
bool has_op(const ggml_tensor& node);

/// Before the graph has memory: makes neighbours of the matmuls that share an input. The order must
/// not depend on the batch, or ggml would lay out the graph's memory anew for each.
void prepare(ggml_cgraph& graph);

std::vector<Piece> plan(const ggml_cgraph& graph);

}  // namespace tilefold::ggml
