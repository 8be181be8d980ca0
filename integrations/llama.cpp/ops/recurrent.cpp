// The gated delta rule, the Mamba-2 scan, and their convolution and gated norm. Each takes the
// nodes that gather its states and copy them back, which recurrent_order.cpp has put beside it.
#include "tilefold/recurrent.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "ops.hpp"
#include "state_route.hpp"

namespace tilefold::ggml {
namespace {

bool all_have_float_rows(std::initializer_list<const ggml_tensor*> tensors) {
  return std::ranges::all_of(tensors,
                             [](const ggml_tensor* each) { return has_float_rows(*each); });
}

/// Takes the next node if it has this op and continues from `last`, which it then becomes.
bool take_after(Cursor& cursor, ggml_op op, const ggml_tensor*& last) {
  const ggml_tensor* node = cursor.peek(op);
  if (node == nullptr || node->src[0] != last) return false;
  last = cursor.take(op);
  return true;
}

bool is_silu(const ggml_tensor* node) {
  return node != nullptr && ggml_get_unary_op(node) == GGML_UNARY_OP_SILU;
}

bool is_float_vector(const ggml_tensor& tensor, std::int64_t size) {
  return float_format_of(tensor) && tensor.ne[0] == size && ggml_is_vector(&tensor);
}

/// The cache is reshaped into a row for each state.
bool may_gather_states(const ggml_tensor& node) {
  return node.src[0]->op == GGML_OP_RESHAPE && has_float_rows(*node.src[0]);
}

/// Lets the route read the cache, if `states` are the first rows of what was gathered from it.
bool read_in_place(StateRoute& route, const ggml_tensor& gather, const ggml_tensor& states) {
  route.source = {gather.src[0], 0, gather.src[0]->nb[1]};
  route.source_ids = gather.src[1];
  return &owner_of(states) == &gather && states.view_offs == 0 && ggml_is_contiguous(&states) &&
         ggml_nelements(&states) == gather.ne[0] * route.sequences;
}

/// A node of the delta rule or the scan holds its results, and then its states in slots. Takes the
/// CPY of those into the cache if it can, and otherwise leaves them in the node.
void choose_target(StateRoute& route, Cursor& cursor, const ggml_tensor& node,
                   const ggml_tensor& values) {
  const std::size_t results = ggml_nelements(&values) * sizeof(float);
  const std::int64_t size = route.shape.matrices * route.shape.rows * route.shape.columns;
  route.target = {&node, results, size * sizeof(float)};
  route.slots = std::min<std::int64_t>(state_slots(node), values.ne[2]);
  route.slot_stride = route.sequences * route.target.stride;

  Cursor further = cursor;
  const ggml_tensor* copy = further.take(GGML_OP_CPY);
  if (copy == nullptr || &owner_of(*copy->src[0]) != &node || copy->src[0]->view_offs != results ||
      !ggml_is_contiguous(copy->src[0]) || !has_float_rows(*copy) || copy->ne[0] != size ||
      copy->ne[1] != route.sequences || copy->ne[2] != route.slots || copy->ne[3] != 1 ||
      !further.is_unread_later(node, results)) {
    return;
  }
  cursor = further;
  route.target = {copy, 0, copy->nb[1]};
  route.slot_stride = copy->nb[2];
}

/// One sequence's `[T, H, width]` of the results.
MutableView results_of(const ggml_tensor& node, const ggml_tensor& values, std::int64_t sequence) {
  return {static_cast<float*>(node.data) + sequence * values.ne[2] * values.ne[1] * values.ne[0],
          {values.ne[2], values.ne[1], values.ne[0]}};
}

/// `[T, H]` of a contiguous tensor with a number for each head.
View numbers_of(const ggml_tensor& tensor, const ggml_tensor& values, std::int64_t sequence) {
  return {static_cast<const float*>(tensor.data) + sequence * values.ne[2] * values.ne[1],
          {values.ne[2], values.ne[1]}};
}

bool is_delta_rule(const ggml_tensor& node) {
  const auto& [query, key, values, gate, beta, state] =
      std::to_array({node.src[0], node.src[1], node.src[2], node.src[3], node.src[4], node.src[5]});
  return all_have_float_rows({query, key, values, gate, beta, state}) &&
         ggml_are_same_shape(query, key) && key->ne[0] == values->ne[0] &&
         values->ne[1] % key->ne[1] == 0 && ggml_is_contiguous(gate) && ggml_is_contiguous(beta) &&
         ggml_is_contiguous(state);
}

/// llama.cpp writes `x / sqrt(sum(x * x) + epsilon)` as an RMS norm and a scale.
struct UnitLength {
  const ggml_tensor* input = nullptr;
  const ggml_tensor* norm = nullptr;
  const ggml_tensor* result = nullptr;
  float epsilon = 0;

  static UnitLength take(Cursor& cursor) {
    const ggml_tensor* norm = cursor.take(GGML_OP_RMS_NORM);
    const ggml_tensor* result = norm;
    if (norm == nullptr || !take_after(cursor, GGML_OP_SCALE, result)) return {};
    const auto width = float(norm->ne[0]);
    if (ggml_get_op_params_f32(result, 0) != 1 / std::sqrt(width) ||
        ggml_get_op_params_f32(result, 1) != 0)
      return {};
    return {norm->src[0], norm, result, ggml_get_op_params_f32(norm, 0) * width};
  }

  /// The input must lie in the same tensor as the values, which keeps it alive.
  bool can_fuse(const Cursor& cursor, const ggml_tensor* operand, const ggml_tensor& values) const {
    return result == operand && has_float_rows(*input) && &owner_of(*input) == &owner_of(values) &&
           cursor.is_unread_later(*norm) && cursor.is_unread_later(*result);
  }
};

std::optional<Match> match_delta_rule(Cursor& cursor) {
  StateRoute route;
  const bool is_cached = cursor.peek(GGML_OP_GET_ROWS) != nullptr;
  const ggml_tensor* gather = route.take_gather(cursor);
  const bool has_norms = cursor.peek(GGML_OP_RMS_NORM) != nullptr;
  const UnitLength unit_query = UnitLength::take(cursor);
  const UnitLength unit_key = UnitLength::take(cursor);
  const ggml_tensor* node = cursor.take(GGML_OP_GATED_DELTA_NET);
  if (node == nullptr || !is_delta_rule(*node)) return std::nullopt;
  const ggml_tensor* values = node->src[2];
  route.shape = {values->ne[1], values->ne[0], values->ne[0]};
  route.sequences = values->ne[3];
  route.source = {node->src[5], 0, ggml_nbytes(node->src[5]) / route.sequences};
  if (is_cached && (gather == nullptr || !read_in_place(route, *gather, *node->src[5]) ||
                    !cursor.is_unread_later(*gather))) {
    return std::nullopt;
  }
  if (has_norms && (!unit_query.can_fuse(cursor, node->src[0], *values) ||
                    !unit_key.can_fuse(cursor, node->src[1], *values) ||
                    unit_query.epsilon != unit_key.epsilon)) {
    return std::nullopt;
  }
  choose_target(route, cursor, *node, *values);
  const ggml_tensor* query = has_norms ? unit_query.input : node->src[0];
  const ggml_tensor* key = has_norms ? unit_key.input : node->src[1];
  DeltaOptions options = {.cyclic_heads = true};
  if (has_norms) options.norm_epsilon = unit_key.epsilon;

  return Match{.run = [=, batch = std::vector<DeltaSequence>()](Resources& resources) mutable {
    const ggml_tensor& gate = *node->src[3];
    batch.clear();
    for (const RecurrentState& state : route.begin(resources.rows)) {
      const auto i = std::ssize(batch);
      const std::int64_t shared = i / (values->ne[3] / key->ne[3]);
      batch.push_back({slice_view(*query, shared), slice_view(*key, shared), slice_view(*values, i),
                       gate.ne[0] == 1 ? numbers_of(gate, *values, i) : slice_view(gate, i),
                       numbers_of(*node->src[4], *values, i), results_of(*node, *values, i),
                       state});
    }
    gated_delta_rule(batch, options, *resources.context);
    route.end();
  }};
}

/// Mamba-1 has a rate for each column of the state, and stays with ggml.
bool is_mamba2_scan(const ggml_tensor& node) {
  return all_have_float_rows(
             {node.src[0], node.src[1], node.src[2], node.src[3], node.src[4], node.src[5]}) &&
         node.src[3]->ne[0] == 1 && ggml_is_contiguous(node.src[0]) &&
         ggml_is_contiguous(node.src[2]) && ggml_is_contiguous(node.src[3]) &&
         ggml_is_contiguous(node.src[6]);
}

std::optional<Match> match_scan(Cursor& cursor) {
  const ggml_tensor* node = cursor.take(GGML_OP_SSM_SCAN);
  const ggml_tensor* states = node->src[0];
  const ggml_tensor* x = node->src[1];
  StateRoute route;
  Cursor further = cursor;
  const ggml_tensor* gather = route.take_gather(further);
  if (gather != nullptr && &owner_of(*gather->src[0]) == &owner_of(*states) &&
      gather->ne[0] == states->ne[0] * states->ne[1] * states->ne[2] &&
      further.is_unread_later(*gather)) {
    cursor = further;
  } else {
    route = {};
  }
  route.shape = {states->ne[2], states->ne[1], states->ne[0]};
  route.sequences = x->ne[3];
  route.source = {states, 0, states->nb[3]};
  route.source_ids = node->src[6];
  choose_target(route, cursor, *node, *x);

  return Match{.run = [=, batch = std::vector<ScanSequence>()](Resources& resources) mutable {
    batch.clear();
    for (const RecurrentState& state : route.begin(resources.rows)) {
      const auto i = std::ssize(batch);
      batch.push_back({slice_view(*x, i), numbers_of(*node->src[2], *x, i),
                       slice_view(*node->src[4], i), slice_view(*node->src[5], i),
                       results_of(*node, *x, i), state});
    }
    mamba2_scan(batch, {.rates = View(static_cast<const float*>(node->src[3]->data), {x->ne[1]})},
                *resources.context);
    route.end();
  }};
}

/// Takes the node that stores the last columns of `window`, which are the states and then the
/// tokens: a CPY, or with snapshots a SET_ROWS of overlapping stretches.
bool take_window_store(StateRoute& route, Cursor& cursor, const ggml_tensor& window) {
  const std::int64_t channels = route.shape.rows;
  const std::int64_t kept = route.shape.columns;
  const std::int64_t tokens = window.ne[0] - kept;
  const auto ends_the_window = [&](const ggml_tensor& view, int axis) {
    return &owner_of(view) == &window &&
           view.view_offs == (tokens + 1 - route.slots) * sizeof(float) && view.ne[0] == kept &&
           view.ne[axis] == channels && view.nb[axis] == window.nb[1] &&
           view.ne[axis + 1] == route.sequences && view.nb[axis + 1] == window.nb[2];
  };
  if (const ggml_tensor* copy = cursor.take(GGML_OP_CPY)) {
    route.target = {copy, 0, copy->nb[1]};
    return ends_the_window(*copy->src[0], 1) && has_float_rows(*copy) &&
           copy->ne[0] == channels * kept && copy->ne[1] == route.sequences;
  }
  const ggml_tensor* store = cursor.take(GGML_OP_SET_ROWS);
  if (store == nullptr) return false;
  route.target = {store, 0, store->nb[3]};
  route.slots = store->src[0]->ne[1];
  route.slot_stride = store->nb[1];
  route.slot_ids = store->src[1];
  return ends_the_window(*store->src[0], 2) && store->src[0]->nb[1] == sizeof(float) &&
         route.slots <= tokens && store->nb[2] == kept * sizeof(float) &&
         route.slot_ids->type == GGML_TYPE_I32 && ggml_is_vector(route.slot_ids) &&
         ggml_is_contiguous(route.slot_ids);
}

std::optional<Match> match_convolution(Cursor& cursor) {
  StateRoute route;
  const ggml_tensor* gather = route.take_gather(cursor);
  const ggml_tensor* window = cursor.take(GGML_OP_CONCAT);
  if (gather == nullptr || window == nullptr || ggml_get_op_params_i32(window, 0) != 0 ||
      window->ne[3] != 1)
    return std::nullopt;
  // It has been transposed, so that tokens are its first axis.
  const ggml_tensor* x = window->src[1];
  route.shape = {window->ne[1], window->src[0]->ne[0]};
  route.sequences = window->ne[2];
  if (!read_in_place(route, *gather, *window->src[0]) || !take_window_store(route, cursor, *window))
    return std::nullopt;
  const ggml_tensor* out = window;
  if (!take_after(cursor, GGML_OP_SSM_CONV, out)) return std::nullopt;
  const ggml_tensor* weights = out->src[1];
  std::vector<const ggml_tensor*> unwritten = {gather, window};
  const ggml_tensor* bias = nullptr;
  if (const ggml_tensor* add = cursor.peek(GGML_OP_ADD);
      add != nullptr && add->src[0] == out && is_float_vector(*add->src[1], out->ne[0])) {
    unwritten.push_back(std::exchange(out, cursor.take(GGML_OP_ADD)));
    bias = add->src[1];
  }
  const bool has_silu =
      is_silu(cursor.peek(GGML_OP_UNARY)) && take_after(cursor, GGML_OP_UNARY, out);
  if (has_silu) unwritten.push_back(out->src[0]);
  if (!float_format_of(*weights) || weights->ne[0] != route.shape.columns + 1 ||
      !ggml_is_contiguous(out) || !std::ranges::all_of(unwritten, [&](const ggml_tensor* each) {
        return cursor.is_unread_later(*each);
      })) {
    return std::nullopt;
  }

  const auto run = [=, batch = std::vector<ConvolutionSequence>()](Resources& resources) mutable {
    const Shape shape = {x->ne[0], x->ne[1]};
    batch.clear();
    for (const RecurrentState& state : route.begin(resources.rows)) {
      const auto i = std::ssize(batch);
      View rows(StatePlaces{x, 0, x->nb[2]}.at(i), shape);
      rows.strides = {0, std::int64_t(x->nb[0] / sizeof(float)),
                      std::int64_t(x->nb[1] / sizeof(float))};
      batch.push_back({rows, {StatePlaces{out, 0, out->nb[2]}.at(i), shape}, state});
    }
    ConvolutionOptions options = {.weights = slice_view(*weights, 0).matrix(0), .silu = has_silu};
    if (bias != nullptr) options.bias = slice_view(*bias, 0);
    causal_convolution(batch, options, *resources.context);
    route.end();
  };
  return Match{.run = run, .input = x};
}

bool may_be_gated_norm(const ggml_tensor& node) {
  return owner_of(*node.src[0]).op == GGML_OP_GATED_DELTA_NET && has_float_rows(*node.src[0]) &&
         ggml_is_contiguous(node.src[0]);
}

std::optional<Match> match_gated_norm(Cursor& cursor) {
  const ggml_tensor* norm = cursor.take(GGML_OP_RMS_NORM);
  const ggml_tensor* scaled = norm;
  if (!take_after(cursor, GGML_OP_MUL, scaled)) return std::nullopt;
  const ggml_tensor* activated = cursor.take(GGML_OP_UNARY);
  const ggml_tensor* out = scaled;
  if (!is_silu(activated) || !take_after(cursor, GGML_OP_MUL, out) || out->src[1] != activated)
    return std::nullopt;
  const ggml_tensor* gains = scaled->src[1];
  const ggml_tensor* gate = activated->src[0];
  if (!is_float_vector(*gains, norm->ne[0]) || !has_float_rows(*gate) ||
      !ggml_are_same_shape(gate, out) || cursor.took(owner_of(*gate)) ||
      !cursor.only_last_is_needed()) {
    return std::nullopt;
  }
  const auto run = [=](Resources& resources) {
    gated_rms_norm(result_rows(*norm->src[0]), slice_view(*gains, 0),
                   float_rows(*gate, resources.rows), ggml_get_op_params_f32(norm, 0),
                   result_rows(*out), *resources.context);
  };
  return Match{.run = run, .input = norm->src[0], .kept = {gate}};
}

}  // namespace

const Op cached_delta_rule = {"delta rule in place", GGML_OP_GET_ROWS, may_gather_states,
                              match_delta_rule};
const Op delta_rule = {"delta rule", GGML_OP_GATED_DELTA_NET, is_delta_rule, match_delta_rule};
const Op scan = {"scan", GGML_OP_SSM_SCAN, is_mamba2_scan, match_scan};
const Op convolution = {"convolution", GGML_OP_GET_ROWS, may_gather_states, match_convolution};
const Op gated_norm = {"gated norm", GGML_OP_RMS_NORM, may_be_gated_norm, match_gated_norm};

}  // namespace tilefold::ggml
