// MUL_MAT on weights.
#include "recorder.hpp"
#include "weights.hpp"

namespace tilefold::ggml {
namespace {

/// Small float matrices, such as a router's, are left to `float_product`, which rounds no input.
bool is_small_float(const ggml_tensor& w) { return is_float(*format_of(w.type)) && w.ne[1] <= 512; }

bool is_product(const ggml_tensor& node) {
  return node.op == GGML_OP_MUL_MAT && node.type == GGML_TYPE_F32 && is_weight(*node.src[0]) &&
         !is_small_float(*node.src[0]) && has_float_rows(*node.src[1]) &&
         ggml_is_contiguous(&node) &&
         // A hint says that ggml has a faster way than a product.
         ggml_get_op_params_i32(&node, 1) == GGML_HINT_NONE;
}

bool is_batched_product(const ggml_tensor& node) {
  return is_product(node) && !ggml_is_matrix(node.src[0]) && node.ne[2] * node.ne[3] <= max_groups;
}

/// Neighbours that share their input, as Q, K and V do, run as one job.
std::optional<Match> match_products(Cursor& cursor) {
  const ggml_tensor* x = cursor.peek(GGML_OP_MUL_MAT)->src[1];
  std::vector<const ggml_tensor*> nodes;
  for (const ggml_tensor* node = cursor.peek(GGML_OP_MUL_MAT);
       node != nullptr && is_dense_product(*node) && node->src[1] == x;
       node = cursor.peek(GGML_OP_MUL_MAT)) {
    nodes.push_back(cursor.take(GGML_OP_MUL_MAT));
  }
  return Match{.record = [=](Recorder& recorder) {
    const View a = recorder.rows_of(*x);
    std::vector<Problem> problems;
    problems.reserve(nodes.size());
    for (const ggml_tensor* node : nodes)
      problems.push_back({a, weight_of(*node->src[0]), result_rows(*node)});
    recorder.program().matmul(problems);
  }};
}

/// Gate, up and their activation.
std::optional<Match> match_gated(Cursor& cursor) {
  const ggml_tensor* first = cursor.take(GGML_OP_MUL_MAT);
  const ggml_tensor* second = cursor.take(GGML_OP_MUL_MAT);
  const ggml_tensor* glu = cursor.take(GGML_OP_GLU);
  if (second == nullptr || glu == nullptr || !is_dense_product(*second)) return std::nullopt;
  const ggml_tensor* gate = glu->src[0];
  const ggml_tensor* up = glu->src[1];
  const ggml_tensor* x = first->src[1];
  const std::optional<Activation> activation = activation_of(*glu);
  if (std::minmax(gate, up) != std::minmax(first, second) || second->src[1] != x || !activation ||
      !can_join(*first->src[0], *second->src[0]) || !cursor.only_last_is_needed()) {
    return std::nullopt;
  }
  const auto record = [=](Recorder& recorder) {
    const View a = recorder.rows_of(*x);
    recorder.program().matmul(a, join(weight_of(*gate->src[0]), weight_of(*up->src[0])),
                              result_rows(*glu), {.activation = *activation});
  };
  return Match{.record = record, .input = x};
}

/// A matrix for each head. ggml repeats them if the input has more.
std::optional<Match> match_batched(Cursor& cursor) {
  const ggml_tensor* node = cursor.take(GGML_OP_MUL_MAT);
  const std::int64_t* matrices = node->src[0]->ne;
  std::vector<std::int64_t> pairs;
  for (std::int64_t outer = 0; outer < node->ne[3]; ++outer) {
    for (std::int64_t inner = 0; inner < node->ne[2]; ++inner) {
      pairs.push_back(outer * matrices[3] / node->ne[3] * matrices[2] +
                      inner * matrices[2] / node->ne[2]);
      pairs.push_back(node->ne[1]);
    }
  }
  return Match{.record = [=](Recorder& recorder) {
    const View a = recorder.rows_of(*node->src[1]);
    recorder.program().grouped_matmul(a, weight_of(*node->src[0]), Groups::pairs(pairs),
                                      result_rows(*node));
  }};
}

}  // namespace

bool is_dense_product(const ggml_tensor& node) {
  return is_product(node) && ggml_is_matrix(node.src[0]);
}

const Op products = {"matmul", GGML_OP_MUL_MAT, is_dense_product, match_products};
const Op gated_product = {"gated matmul", GGML_OP_MUL_MAT, is_dense_product, match_gated};
const Op batched_product = {"batched matmul", GGML_OP_MUL_MAT, is_batched_product, match_batched};

}  // namespace tilefold::ggml
