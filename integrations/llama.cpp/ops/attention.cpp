// Attention, as one FLASH_ATTN_EXT node or as the products and the softmax of `-fa off`. ggml's own
// gives other bits for a token alone than in a batch, and for keys in other cells.
#include "tilefold/attention.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ops.hpp"

namespace tilefold::ggml {
namespace {

std::optional<Format> cache_format_of(const ggml_tensor& tensor) {
  if (tensor.nb[0] != ggml_type_size(tensor.type)) return std::nullopt;
  switch (tensor.type) {
    case GGML_TYPE_Q8_0:
      return Format::q8_0;
    case GGML_TYPE_Q4_0:
      return Format::q4_0;
    case GGML_TYPE_Q4_1:
      return Format::q4_1;
    case GGML_TYPE_Q5_0:
      return Format::q5_0;
    case GGML_TYPE_Q5_1:
      return Format::q5_1;
    case GGML_TYPE_IQ4_NL:
      return Format::iq4_nl;
    default:
      return float_format_of(tensor);
  }
}

/// ALiBi's slopes fall geometrically. The heads beyond a power of two take those in between.
std::vector<float> alibi_slopes(std::int64_t heads, float max_bias) {
  const auto regular = std::int64_t(std::bit_floor(std::uint64_t(heads)));
  std::vector<float> slopes;
  for (std::int64_t head = 0; max_bias > 0 && head < heads; ++head) {
    const double place = head < regular ? double(head + 1) : double(head - regular) + 0.5;
    slopes.push_back(float(std::exp2(-max_bias * place / double(regular))));
  }
  return slopes;
}

/// The tensors of either form. Their last axis counts slices, such as the streams of a cache.
struct AttentionNodes {
  const ggml_tensor* query;
  const ggml_tensor* key;
  const ggml_tensor* value;
  const ggml_tensor* out;
  const ggml_tensor* mask;
  const ggml_tensor* sinks;
  const ggml_tensor* cells;
  float scale;
  float soft_cap;
  std::vector<float> slopes;
  /// From the first run on.
  std::vector<AttentionSequence> slices = {};
  MaskedKeys masked = {};

  bool is_flash() const { return out->op == GGML_OP_FLASH_ATTN_EXT; }

  bool are_supported() const {
    const bool mask_fits = mask == nullptr || (float_format_of(*mask) &&
                                               mask->type != GGML_TYPE_BF16 && mask->ne[2] == 1);
    return float_format_of(*query) && cache_format_of(*key) &&
           (is_flash() ? cache_format_of(*value) : float_format_of(*value)) &&
           key->ne[2] == value->ne[2] && mask_fits && (cells == nullptr || mask != nullptr);
  }

  AttentionSequence whole_slice(std::int64_t slice) const {
    const auto cached = [&](const ggml_tensor& cache) {
      return slice_view(cache, *cache_format_of(cache), slice / (query->ne[3] / cache.ne[3]));
    };
    AttentionSequence sequence = {slice_view(*query, slice), cached(*key), cached(*value),
                                  slice_view(*out, slice)};
    if (is_flash()) {
      // The result has the heads of a query together.
      std::swap(sequence.out.shape.matrices, sequence.out.shape.rows);
      std::swap(sequence.out.strides.matrix, sequence.out.strides.row);
    } else {
      std::swap(sequence.value.shape.rows, sequence.value.shape.columns);
      std::swap(sequence.value.strides.row, sequence.value.strides.column);
    }
    return sequence;
  }

  /// Narrows a whole slice.
  void select(const KeySelection& run, bool is_causal, AttentionSequence& sequence) const {
    sequence.query = sequence.query.rows(run.first_query, run.queries);
    sequence.out = sequence.out.rows(run.first_query, run.queries);
    if (run.rows.empty()) {
      const std::int64_t first = run.keys == 0 ? 0 : run.first_column;
      sequence.key = sequence.key.rows(first, run.keys);
      sequence.value = sequence.value.rows(first, run.keys);
    } else {
      sequence.cache_rows = run.rows;
    }
    if (is_causal) return;
    const View whole = slice_view(*mask, run.slice % mask->ne[3]);
    sequence.bias =
        run.mask.empty()
            ? whole.rows(run.first_query, run.queries).columns(run.first_column, run.keys)
            : View(whole.format, {run.queries, run.keys}, run.mask.data());
  }

  void operator()(Resources& resources) {
    // Reading the tensors' descriptions would miss every cache in every run.
    if (slices.empty()) {
      for (std::int64_t slice = 0; slice < query->ne[3]; ++slice)
        slices.push_back(whole_slice(slice));
      if (mask != nullptr)
        masked = {mask, cells, cells == nullptr ? key->ne[1] : cells->ne[0], query->ne[1],
                  query->ne[3]};
    }
    AttentionOptions options = {.scale = scale, .soft_cap = std::abs(soft_cap)};
    std::vector<AttentionSequence>& batch = resources.sequences;
    if (mask == nullptr) {
      batch = slices;
    } else {
      const auto& runs = resources.selections.of(masked);
      options.causal = std::ranges::all_of(runs, &KeySelection::is_causal);
      batch.clear();
      for (const KeySelection& run : runs)
        select(run, options.causal, batch.emplace_back(slices[run.slice]));
    }
    if (sinks != nullptr) options.sinks = slice_view(*sinks, 0);
    if (!slopes.empty()) options.slopes = View(slopes.data(), {std::ssize(slopes)});
    attention(batch, options, *resources.context);
  }
};

AttentionNodes flash_nodes(const ggml_tensor& node) {
  return {.query = node.src[0],
          .key = node.src[1],
          .value = node.src[2],
          .out = &node,
          .mask = node.src[3],
          .sinks = node.src[4],
          .cells = node.src[5],
          .scale = ggml_get_op_params_f32(&node, 0),
          .soft_cap = ggml_get_op_params_f32(&node, 2),
          .slopes = alibi_slopes(node.src[0]->ne[2], ggml_get_op_params_f32(&node, 1))};
}

bool is_flash_attention(const ggml_tensor& node) {
  const auto is_absent = [](const ggml_tensor* source) { return source == nullptr; };
  return flash_nodes(node).are_supported() &&
         std::all_of(node.src + 6, std::end(node.src), is_absent);
}

std::optional<Match> match_flash_attention(Cursor& cursor) {
  return Match{.run = flash_nodes(*cursor.take(GGML_OP_FLASH_ATTN_EXT))};
}

/// Keys are a view of a cache, or of the batch's own.
bool may_be_scores(const ggml_tensor& node) {
  return node.src[0]->op == GGML_OP_PERMUTE && cache_format_of(*node.src[0]) &&
         float_format_of(*node.src[1]);
}

std::optional<Match> match_plain_attention(Cursor& cursor) {
  const ggml_tensor* dots = cursor.take(GGML_OP_MUL_MAT);
  const ggml_tensor* scores = dots;
  const auto take_next = [&](ggml_op op) {
    const ggml_tensor* node = cursor.peek(op);
    if (node == nullptr || node->src[0] != scores) return false;
    scores = cursor.take(op);
    return true;
  };
  // A soft cap is `outer * tanh(inner * x)`.
  float inner = 1;
  float outer = 0;
  if (take_next(GGML_OP_SCALE)) {
    const ggml_tensor* before = scores;
    if (!take_next(GGML_OP_UNARY) || ggml_get_unary_op(scores) != GGML_UNARY_OP_TANH ||
        !take_next(GGML_OP_SCALE) || ggml_get_op_params_f32(before, 1) != 0 ||
        ggml_get_op_params_f32(scores, 1) != 0) {
      return std::nullopt;
    }
    inner = ggml_get_op_params_f32(before, 0);
    outer = ggml_get_op_params_f32(scores, 0);
  }
  if (!take_next(GGML_OP_SOFT_MAX)) return std::nullopt;
  const ggml_tensor* out = cursor.take(GGML_OP_MUL_MAT);
  if (out == nullptr || out->src[1] != scores || !cursor.only_last_is_needed()) return std::nullopt;
  const float scale = ggml_get_op_params_f32(scores, 0);
  const AttentionNodes nodes = {
      .query = dots->src[1],
      .key = dots->src[0],
      .value = out->src[0],
      .out = out,
      .mask = scores->src[1],
      .sinks = scores->src[2],
      .cells = nullptr,
      .scale = outer == 0 ? scale : scale * outer * inner,
      .soft_cap = scale * outer,
      .slopes = alibi_slopes(dots->ne[2], ggml_get_op_params_f32(scores, 1))};
  if (!nodes.are_supported()) return std::nullopt;
  Match match = {.run = nodes, .input = nodes.query, .kept = {nodes.key}};
  if (nodes.mask != nullptr) match.kept.push_back(nodes.mask);
  if (nodes.sinks != nullptr) match.kept.push_back(nodes.sinks);
  return match;
}

}  // namespace

const Op flash_attention = {"attention", GGML_OP_FLASH_ATTN_EXT, is_flash_attention,
                            match_flash_attention};
const Op plain_attention = {"plain attention", GGML_OP_MUL_MAT, may_be_scores,
                            match_plain_attention};

}  // namespace tilefold::ggml
