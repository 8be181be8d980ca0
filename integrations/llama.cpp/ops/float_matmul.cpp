// MUL_MAT on floats, such as a router's weights. ggml's own gives other bits for a token alone than
// in a batch.
#include "recorder.hpp"
#include "tilefold/float_linear.hpp"
#include "weights.hpp"

namespace tilefold::ggml {
namespace {

bool is_float_product(const ggml_tensor& node) {
  const ggml_tensor& weights = *node.src[0];
  // A hint says that ggml has a faster way than a product.
  return float_format_of(weights) && (weights.op == GGML_OP_NONE || is_of_model(weights)) &&
         weights.ne[0] > 0 && has_float_rows(*node.src[1]) && node.type == GGML_TYPE_F32 &&
         ggml_is_contiguous(&node) && ggml_get_op_params_i32(&node, 1) == GGML_HINT_NONE;
}

std::optional<Match> match_float_product(Cursor& cursor) {
  const ggml_tensor* node = cursor.take(GGML_OP_MUL_MAT);
  if (ggml_is_matrix(node->src[0])) {
    return Match{.record = [=](Recorder& recorder) {
      const View x = recorder.rows_of(*node->src[1]);
      recorder.program().float_linear(x, slice_view(*node->src[0], 0), {}, result_rows(*node));
    }};
  }
  return Match{.run = [=](Resources& resources) {
    const ggml_tensor& weights = *node->src[0];
    const ggml_tensor& x = *node->src[1];
    // A matrix for each head. ggml repeats them if the input has more.
    for (std::int64_t slice = 0; slice < x.ne[3]; ++slice) {
      const View stack = slice_view(weights, slice * weights.ne[3] / x.ne[3]);
      for (std::int64_t head = 0; head < x.ne[2]; ++head) {
        float_linear(slice_view(x, slice).matrix(head),
                     stack.matrix(head * weights.ne[2] / x.ne[2]), {},
                     slice_view(*node, slice).matrix(head), *resources.context);
      }
    }
  }};
}

/// Pooling multiplies the transposed embeddings by an input with a share for each token of each
/// sequence.
bool is_mean_pooling(const ggml_tensor& node) {
  const ggml_tensor& embeddings = *node.src[0];
  const ggml_tensor& shares = *node.src[1];
  return embeddings.op == GGML_OP_CONT && embeddings.src[0]->op == GGML_OP_TRANSPOSE &&
         (shares.flags & GGML_TENSOR_FLAG_INPUT) != 0 && has_float_rows(embeddings) &&
         has_float_rows(shares) && ggml_is_matrix(&node) && ggml_is_contiguous(&node);
}

/// One sum through a sequence's own tokens, so that their place in the batch does not matter.
std::optional<Match> match_mean_pooling(Cursor& cursor) {
  const ggml_tensor* node = cursor.take(GGML_OP_MUL_MAT);
  return Match{.run = [=](Resources& resources) {
    const auto row_of = [](const ggml_tensor* tensor, std::int64_t row) {
      return reinterpret_cast<float*>(static_cast<char*>(tensor->data) + row * tensor->nb[1]);
    };
    for (std::int64_t sequence = 0; sequence < node->ne[1]; ++sequence) {
      const float* shares = row_of(node->src[1], sequence);
      resources.ids.clear();
      for (std::int32_t token = 0; token < node->src[1]->ne[0]; ++token) {
        if (shares[token] != 0) resources.ids.push_back(token);
      }
      for (std::int64_t column = 0; column < node->ne[0]; ++column) {
        const float* values = row_of(node->src[0], column);
        double sum = 0;
        for (const std::int32_t token : resources.ids) sum += double{shares[token]} * values[token];
        row_of(node, sequence)[column] = float(sum);
      }
    }
  }};
}

}  // namespace

const Op float_product = {"float matmul", GGML_OP_MUL_MAT, is_float_product, match_float_product};
const Op mean_pooling = {"mean pooling", GGML_OP_MUL_MAT, is_mean_pooling, match_mean_pooling};

}  // namespace tilefold::ggml
