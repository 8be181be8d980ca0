#include "plan.hpp"

#include <algorithm>

namespace tilefold::ggml {
namespace {

/// One thread takes about as long over this many elements as a parallel region takes to start, to
/// pass a barrier for each node and to end.
constexpr std::int64_t parallel_work = 1 << 16;

/// In elements of a cheap operation.
std::int64_t work_of(const ggml_tensor& node) {
  switch (node.op) {
    case GGML_OP_MUL_MAT:
    case GGML_OP_MUL_MAT_ID:
      return ggml_nelements(&node) * node.src[0]->ne[0];
    case GGML_OP_FLASH_ATTN_EXT:
      return ggml_nelements(&node) * node.src[1]->ne[1];
    case GGML_OP_GET_ROWS:
      return ggml_nelements(&node);
    case GGML_OP_SET_ROWS:
      return ggml_nelements(node.src[0]);
    default:
      std::int64_t work = ggml_nelements(&node);
      for (const ggml_tensor* source : node.src) {
        if (source != nullptr) work = std::max(work, ggml_nelements(source));
      }
      return work;
  }
}

bool overlap(const ggml_tensor& a, const ggml_tensor& b) {
  const auto* first = static_cast<const char*>(a.data);
  const auto* second = static_cast<const char*>(b.data);
  return first < second + ggml_nbytes(&b) && second < first + ggml_nbytes(&a);
}

bool may_begin(const Op& op, const ggml_tensor& node) {
  return op.op == node.op && is_plain(node) && op.takes(node);
}

std::optional<Piece> match_at(const ggml_cgraph& graph, int index) {
  const ggml_tensor& node = *graph.nodes[index];
  const ggml_op first = node.op;
  for (const Op* op : all_ops) {
    if (op->op != first || !may_begin(*op, node)) continue;
    Cursor cursor(graph, index);
    std::optional<Match> match = op->match(cursor);
    if (!match) continue;
    Piece piece = {index, cursor.end(), op, std::move(*match)};
    const auto note = [&](const ggml_tensor* input) {
      if (input != nullptr && overlap(*input, *graph.nodes[piece.end - 1]) &&
          std::ranges::count(piece.overwritten, input) == 0)
        piece.overwritten.push_back(const_cast<ggml_tensor*>(input));
    };
    note(piece.match.input);
    std::ranges::for_each(piece.match.kept, note);
    return piece;
  }
  return std::nullopt;
}

/// Moves the later products of the same input up behind the one at `index`.
void gather_products(ggml_cgraph& graph, int& index) {
  const ggml_tensor* x = graph.nodes[index]->src[1];
  // Q, K and V lie within a few nodes. A result that moved far would hold its memory for long.
  const int end = std::min(graph.n_nodes, index + 64);
  for (int later = index + 1; later < end; ++later) {
    const ggml_tensor& node = *graph.nodes[later];
    if (!ggml_op_is_empty(node.op) && node.view_src == &owner_of(*x)) return;
    if (node.src[1] == x && is_dense_product(node))
      std::rotate(graph.nodes + ++index, graph.nodes + later, graph.nodes + later + 1);
  }
}

}  // namespace

bool has_op(const ggml_tensor& node) {
  return std::ranges::any_of(all_ops, [&](const Op* op) { return may_begin(*op, node); });
}

void prepare(ggml_cgraph& graph) {
  for (int index = 0; index < graph.n_nodes; ++index) {
    if (is_dense_product(*graph.nodes[index])) gather_products(graph, index);
  }
  gather_recurrent_layers(graph);
}

std::vector<Piece> plan(const ggml_cgraph& graph) {
  std::vector<Piece> pieces;
  std::int64_t work = 0;
  for (int index = 0; index < graph.n_nodes; ++index) {
    const ggml_tensor& node = *graph.nodes[index];
    if (!computes(node)) continue;
    if (std::optional<Piece> piece = match_at(graph, index)) {
      index = piece->end - 1;
      pieces.push_back(std::move(*piece));
      continue;
    }
    if (pieces.empty() || pieces.back().op != nullptr) {
      pieces.push_back({index, index});
      work = 0;
    }
    work += work_of(node);
    pieces.back().end = index + 1;
    pieces.back().parallel = work >= parallel_work;
  }
  return pieces;
}

}  // namespace tilefold::ggml
