#include "ggml.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <string_view>

namespace tilefold::ggml {
namespace {

#define TILEFOLD_NAME(name, ...) #name,
constexpr std::string_view op_names[] = {TILEFOLD_GGML_OPS(TILEFOLD_NAME)};
constexpr std::string_view glu_op_names[] = {TILEFOLD_GGML_GLU_OPS(TILEFOLD_NAME)};
constexpr std::string_view unary_op_names[] = {TILEFOLD_GGML_UNARY_OPS(TILEFOLD_NAME)};
#undef TILEFOLD_NAME

#define TILEFOLD_COUNTS(name, sources, parameters) {sources, parameters},
constexpr struct {
  int sources;
  int parameters;
} op_counts[] = {TILEFOLD_GGML_OPS(TILEFOLD_COUNTS)};
#undef TILEFOLD_COUNTS

}  // namespace

// The host does not say how many ops it has, so it is asked only about those that its nodes have.
HostOp::operator ggml_op() const {
  // Our number plus one, once it is known.
  static std::array<std::atomic<std::uint8_t>, 512> known;
  if (std::size_t(number) >= known.size()) return other_op;
  int found = known[number].load(std::memory_order_relaxed);
  if (found == 0) {
    found = int(std::ranges::find(op_names, ggml_op_name(number)) - op_names) + 1;
    known[number].store(found, std::memory_order_relaxed);
  }
  return ggml_op(found - 1);
}

ggml_glu_op ggml_get_glu_op(const ggml_tensor* t) {
  return ggml_glu_op(std::ranges::find(glu_op_names, ggml_glu_op_name(t->op_params[0])) -
                     glu_op_names);
}

ggml_unary_op ggml_get_unary_op(const ggml_tensor* t) {
  return ggml_unary_op(std::ranges::find(unary_op_names, ggml_unary_op_name(t->op_params[0])) -
                       unary_op_names);
}

std::int32_t ggml_node_get_use_count(const ggml_cgraph* graph, int index) {
  const ggml_hash_set& set = graph->visited_hash_set;
  const ggml_tensor* node = graph->nodes[index];
  const std::size_t first = reinterpret_cast<std::uintptr_t>(node) / 16;
  for (std::size_t step = 0; step < set.size; ++step) {
    const std::size_t slot = (first + step) % set.size;
    if (!set.holds(slot)) break;
    if (set.keys[slot] == node) return graph->use_counts[slot];
  }
  return -1;
}

bool is_described(const ggml_tensor& node) {
  if (node.op == other_op) return false;
  if (node.op == GGML_OP_GATED_DELTA_NET &&
      ggml_nelements(node.src[5]) != node.ne[0] * node.src[2]->ne[0] * node.src[2]->ne[3])
    return false;
  const auto [sources, parameters] = op_counts[ggml_op(node.op)];
  const auto is_unset = [](auto value) { return !value; };
  return std::all_of(node.src + sources, std::end(node.src), is_unset) &&
         std::all_of(node.op_params + parameters, std::end(node.op_params), is_unset);
}

}  // namespace tilefold::ggml
