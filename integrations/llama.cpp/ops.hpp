// The nodes that Tilefold computes. To add some, write an Op in a file under ops/, and give it a
// row in the table below.
#pragma once

#include <functional>
#include <map>

#include "graph.hpp"
#include "key_order.hpp"
#include "tilefold/runtime.hpp"

namespace tilefold::ggml {

/// What an Op may use while it runs. The vectors are scratch space that keeps its capacity.
struct Resources {
  Context context;
  std::vector<float> rows;
  std::vector<float> weights;
  std::vector<std::int32_t> ids;
  /// By the address of a cache of keys, and by the mask that some layers share.
  std::map<const void*, KeyOrder> key_orders;
  std::map<const ggml_tensor*, std::vector<KeySelection>> selections;
};

/// How to compute the nodes that a Cursor has taken.
struct Match {
  /// May be called many times, with other values in the tensors. It reports failure by throwing.
  std::function<void(Resources&)> run;
  /// For a match that leaves nodes unwritten: the tensor that it reads while it writes its last
  /// node. ggml is told to keep the two apart.
  const ggml_tensor* input = nullptr;
  /// Tensors that it reads although they are no sources of its nodes. ggml is told to keep them.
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

extern const Op expert_layer, indexed_product, gated_product, batched_product, products,
    float_product, float_attention;

/// The first row that matches wins. A node that none matches goes to ggml's CPU back end.
inline constexpr const Op* all_ops[] = {
    &expert_layer, &indexed_product, &gated_product,   &batched_product,
    &products,     &float_product,   &float_attention,
};

/// Whether a node multiplies float rows by one packed matrix.
bool is_dense_product(const ggml_tensor& node);

}  // namespace tilefold::ggml
