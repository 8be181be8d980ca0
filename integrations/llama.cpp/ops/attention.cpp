// FLASH_ATTN_EXT on a float cache, and MUL_MAT on float weights such as a router's. ggml's own give
// other bits for a token alone than in a batch.
#include "tilefold/attention.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "key_order.hpp"
#include "ops.hpp"
#include "tilefold/float_linear.hpp"

namespace tilefold::ggml {
namespace {

std::optional<Format> float_format_of(const ggml_tensor& tensor) {
  if (tensor.nb[0] != ggml_type_size(tensor.type)) return std::nullopt;
  if (tensor.type == GGML_TYPE_F32) return Format::float32;
  if (tensor.type == GGML_TYPE_F16) return Format::float16;
  if (tensor.type == GGML_TYPE_BF16) return Format::bfloat16;
  return std::nullopt;
}

/// One slice of a float tensor.
MutableView slice_view(const ggml_tensor& tensor, std::int64_t slice) {
  MutableView view(*float_format_of(tensor), {tensor.ne[2], tensor.ne[1], tensor.ne[0]},
                   static_cast<char*>(tensor.data) + slice * tensor.nb[3]);
  view.strides = {std::int64_t(tensor.nb[2] / tensor.nb[0]),
                  std::int64_t(tensor.nb[1] / tensor.nb[0]), 1};
  return view;
}

bool is_float_attention(const ggml_tensor& node) {
  if (node.op != GGML_OP_FLASH_ATTN_EXT) return false;
  const ggml_tensor* mask = node.src[3];
  const bool has_slopes = ggml_get_op_params_f32(&node, 1) != 0;
  const auto is_absent = [](const ggml_tensor* source) { return source == nullptr; };
  return float_format_of(*node.src[0]) && float_format_of(*node.src[1]) &&
         float_format_of(*node.src[2]) && node.src[1]->ne[2] == node.src[2]->ne[2] && !has_slopes &&
         (mask == nullptr || (mask->type == GGML_TYPE_F16 && mask->ne[2] == 1)) &&
         std::all_of(node.src + 6, std::end(node.src), is_absent);
}

AttentionSequence whole_slice(const ggml_tensor& node, std::int64_t slice) {
  const ggml_tensor& key = *node.src[1];
  const ggml_tensor& value = *node.src[2];
  // The result has the heads of a query together.
  MutableView out = slice_view(node, slice);
  std::swap(out.shape.matrices, out.shape.rows);
  std::swap(out.strides.matrix, out.strides.row);
  return {slice_view(*node.src[0], slice), slice_view(key, slice_of(key, node, slice)),
          slice_view(value, slice_of(value, node, slice)), out};
}

AttentionSequence selected(const ggml_tensor& node, const KeySelection& run) {
  AttentionSequence sequence = whole_slice(node, run.slice);
  sequence.query = sequence.query.rows(run.first_query, run.queries);
  sequence.out = sequence.out.rows(run.first_query, run.queries);
  sequence.cache_rows = run.rows;
  const ggml_tensor& mask = *node.src[3];
  const std::int64_t keys = std::ssize(run.rows);
  sequence.bias = run.mask.empty() ? View(slice_view(mask, run.slice % mask.ne[3]))
                                         .rows(run.first_query, run.queries)
                                         .columns(run.first_column, keys)
                                   : View(Format::float16, {run.queries, keys}, run.mask.data());
  return sequence;
}

/// What a selection of keys depends on, beside the mask.
auto extent_of(const ggml_tensor& node) {
  return std::tuple(node.src[5], node.src[0]->ne[1], node.src[0]->ne[3], node.src[1]->ne[1]);
}

std::optional<Match> match_attention(Cursor& cursor) {
  const std::span<ggml_tensor* const> earlier = cursor.earlier();
  const ggml_tensor* node = cursor.take(GGML_OP_FLASH_ATTN_EXT);
  const ggml_tensor* mask = node->src[3];
  // Layers with one mask have their tokens in the same cells, so the first selects keys for all.
  const auto last = std::find_if(earlier.rbegin(), earlier.rend(), [&](const ggml_tensor* other) {
    return computes(*other) && is_float_attention(*other) && other->src[3] == mask;
  });
  const bool selects =
      mask != nullptr && (last == earlier.rend() || extent_of(**last) != extent_of(*node));
  const NewTokens tokens = selects ? NewTokens::find(*node, earlier) : NewTokens{};

  Match match = {[=](Resources& resources) {
    std::vector<AttentionSequence> batch;
    if (mask == nullptr) {
      for (std::int64_t i = 0; i < node->ne[3]; ++i) batch.push_back(whole_slice(*node, i));
    } else {
      std::vector<KeySelection>& runs = resources.selections[mask];
      if (selects) runs = resources.key_orders[owner_of(*node->src[1]).data].select(*node, tokens);
      for (const KeySelection& run : runs) batch.push_back(selected(*node, run));
    }
    AttentionOptions options = {.scale = ggml_get_op_params_f32(node, 0),
                                .soft_cap = std::abs(ggml_get_op_params_f32(node, 2))};
    if (const ggml_tensor* sinks = node->src[4]) options.sinks = slice_view(*sinks, 0);
    attention(batch, options, resources.context);
  }};
  if (tokens.cells != nullptr) match.kept = {tokens.cells, tokens.positions};
  return match;
}

bool is_float_product(const ggml_tensor& node) {
  const ggml_tensor& weights = *node.src[0];
  // A hint says that ggml has a faster way than a product.
  return float_format_of(weights) && ggml_is_matrix(&weights) && weights.op == GGML_OP_NONE &&
         weights.ne[0] > 0 && has_float_rows(*node.src[1]) && node.type == GGML_TYPE_F32 &&
         ggml_is_contiguous(&node) && ggml_get_op_params_i32(&node, 1) == GGML_HINT_NONE;
}

std::optional<Match> match_float_product(Cursor& cursor) {
  const ggml_tensor* node = cursor.take(GGML_OP_MUL_MAT);
  return Match{[=](Resources& resources) {
    float_linear(float_rows(*node->src[1], resources.rows), slice_view(*node->src[0], 0), {},
                 result_rows(*node), resources.context);
  }};
}

}  // namespace

const Op float_attention = {"attention", GGML_OP_FLASH_ATTN_EXT, is_float_attention,
                            match_attention};
const Op float_product = {"float matmul", GGML_OP_MUL_MAT, is_float_product, match_float_product};

}  // namespace tilefold::ggml
