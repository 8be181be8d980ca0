// The nodes that Tilefold computes. To add some, write an Op in a file under ops/, and give it a
// row in the table below.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "graph.hpp"
#include "key_selection.hpp"
#include "tilefold/attention.hpp"
#include "tilefold/runtime.hpp"

namespace tilefold::ggml {

class Recorder;

/// What all the Ops of a back end share. The vectors are scratch space that keeps its capacity.
struct Resources {
  struct Buffer {
    std::shared_ptr<std::byte[]> bytes;
    std::size_t size = 0;
  };

  /// That of the `run` in progress.
  const Context* context = nullptr;
  /// Expert layers, by their down projection.
  std::map<const void*, std::shared_ptr<struct KeptLayer>> layers;
  /// For the large copies of a Recorder.
  std::vector<Buffer> buffers;
  std::vector<float> rows;
  std::vector<float> weights;
  std::vector<std::int32_t> ids;
  std::vector<AttentionSequence> sequences;
  KeySelections selections;
};

/// How to compute the nodes that a Cursor has taken, by one of two functions.
struct Match {
  /// Adds operators to a Program, which prepares them once.
  std::function<void(Recorder&)> record = {};
  /// For work whose shape depends on the values of tensors. It is called in each run of the graph,
  /// beside nothing else, and reports failure by throwing.
  std::function<void(Resources&)> run = {};
  /// For a match that leaves nodes unwritten: the tensor that it reads while it writes its last
  /// node. If ggml has given the two the same memory, the match reads a copy.
  const ggml_tensor* input = nullptr;
  /// Any other tensors that it reads meanwhile, and that are treated likewise.
  std::vector<const ggml_tensor*> kept = {};
};

struct Op {
  /// For the log, which counts the calls of each.
  const char* name;
  /// That of its first node.
  ggml_op op;
  /// Whether a node of that op may be the first. It sees only types, shapes and parameters.
  bool (*takes)(const ggml_tensor& node);
  /// Takes that node and any that follow it, or declines. The tensors may have no memory yet.
  std::optional<Match> (*match)(Cursor& cursor);
};

extern const Op expert_layer, expert_slots, indexed_product, gated_product, batched_product,
    products, float_product, flash_attention, plain_attention, mean_pooling, cached_delta_rule,
    delta_rule, scan, convolution, gated_norm, scaled_norm, top_k, sigmoid_gate;

/// The first row that matches wins. A node that none matches goes to ggml's CPU back end.
inline constexpr const Op* all_ops[] = {
    &expert_layer,
    &expert_slots,
    &indexed_product,
    &gated_product,
    &batched_product,
    &products,
    &flash_attention,
    &plain_attention,
    &mean_pooling,
    &float_product,
    &cached_delta_rule,
    &delta_rule,
    &scan,
    &convolution,
    &gated_norm,
    &scaled_norm,
    &top_k,
    &sigmoid_gate,
};

/// Makes neighbours of the nodes that the Ops of a recurrent layer take together.
void gather_recurrent_layers(ggml_cgraph& graph);

/// Whether a node multiplies float rows by one matrix of weights.
bool is_dense_product(const ggml_tensor& node);

}  // namespace tilefold::ggml
