#include "ops/check_experts.hpp"

#include <algorithm>
#include <cmath>

namespace tilefold::detail {
namespace {

void check_bias(Argument argument, const std::optional<View>& bias, const Shape& weights) {
  if (!bias) return;
  check_input(argument, *bias);
  check_floats(argument, *bias);
  check_same_shape(argument, bias->shape, {weights.matrices, weights.rows});
}

}  // namespace

void check_layer(const char* op, const WeightsInfo& gate_up, const WeightsInfo& down,
                 const ExpertsOptions& options) {
  check_activation(op, options.activation);
  const Index width = is_gated(options.activation.kind) ? 2 : 1;
  if (gate_up.shape.matrices != down.shape.matrices || gate_up.shape.columns != down.shape.rows ||
      gate_up.shape.rows != width * down.shape.columns) {
    fail(op, ": gate_up is ", gate_up.shape, " and down is ", down.shape, ", but with ",
         options.activation.kind, " they must be [E, ", width == 2 ? "2I" : "I",
         ", H] and [E, H, I]");
  }
  check_bias({op, "gate_up_bias"}, options.gate_up_bias, gate_up.shape);
  check_bias({op, "down_bias"}, options.down_bias, down.shape);
  for (const WeightsInfo& w : {gate_up, down}) {
    check_matmul_shapes(op, View(Format::float32, {0, w.shape.columns}, nullptr), w,
                        View(Format::float32, {0, w.shape.rows}, nullptr),
                        {options.input_format, options.scale_rule}, Grouping::along_m);
  }
}

void check_slots(const char* op, Index tokens, Index top_k) {
  constexpr Index max_slots = Index{1} << 40;
  if (top_k < 0 || top_k > max_groups)
    fail(op, ": top_k must be from 0 to ", max_groups, ", not ", top_k);
  if (tokens < 0 || tokens > max_slots / std::max<Index>(top_k, 1)) {
    fail(op, ": cannot route ", tokens, " tokens to ", top_k, " experts each");
  }
}

void check_layer_call(const char* op, const WeightsInfo& gate_up, const WeightsInfo& down,
                      const View& x, const Routing& routing, const View& out) {
  check_input({op, "x"}, x);
  check_floats({op, "x"}, x);
  check_output({op, "out"}, out);
  check_floats({op, "out"}, out);
  const Index tokens = x.shape.rows;
  const Index hidden_size = down.shape.rows;
  check_same_shape({op, "x"}, x.shape, {tokens, hidden_size});
  check_same_shape({op, "out"}, out.shape, {tokens, hidden_size});
  check_slots(op, tokens, routing.top_k);
  const auto check_list = [&](const char* name, Index size, const void* data) {
    if (size != tokens * routing.top_k) {
      fail(op, ": there are ", size, " ", name, ", but ", tokens, " tokens with top_k ",
           routing.top_k, " need ", tokens * routing.top_k);
    }
    check_apart({op, "out"}, out, name, View(Format::int32, {size}, data));
  };
  check_list("ids", std::ssize(routing.ids), routing.ids.data());
  check_list("weights", std::ssize(routing.weights), routing.weights.data());
  if (!same_view(out, x)) check_apart({op, "out"}, out, "x", x);
  check_apart_from_weights({op, "out"}, out, "gate_up", gate_up);
  check_apart_from_weights({op, "out"}, out, "down", down);
}

void check_expert_ids(const char* op, const Routing& routing, Index experts) {
  for (Index slot = 0; slot < std::ssize(routing.ids); ++slot) {
    if (const Index id = routing.ids[slot]; id < -1 || id > experts) {
      fail(op, ": token ", slot / routing.top_k, " has the expert id ", id, ", but there are ",
           experts, " experts (-1 or ", experts, " skips a slot)");
    }
  }
}

void check_route(const View& logits, std::span<std::int32_t> ids, std::span<float> weights,
                 Index top_k) {
  constexpr const char* op = "route";
  const Index tokens = logits.shape.rows;
  const Index experts = logits.shape.columns;
  check_input({op, "logits"}, logits);
  check_floats({op, "logits"}, logits);
  check_same_shape({op, "logits"}, logits.shape, {tokens, experts});
  check_slots(op, tokens, top_k);
  if (experts > max_groups)
    fail(op, ": there are ", experts, " experts, but the limit is ", max_groups);
  if (top_k > experts) fail(op, ": top_k is ", top_k, ", but there are only ", experts, " experts");
  const View id_view(ids.data(), {std::ssize(ids)});
  const View weight_view(weights.data(), {std::ssize(weights)});
  check_same_shape({op, "ids"}, id_view.shape, {tokens * top_k});
  check_same_shape({op, "weights"}, weight_view.shape, {tokens * top_k});
  check_apart({op, "ids"}, id_view, "logits", logits);
  check_apart({op, "weights"}, weight_view, "logits", logits);
  check_apart({op, "weights"}, weight_view, "ids", id_view);
}

void check_route_options(const char* op, const RouteOptions& options, Index experts) {
  check_enum({op, "scores"}, options.scores);
  if (!std::isfinite(options.scale)) fail(op, ": scale must be finite, not ", options.scale);
  const auto check_list = [&](const char* name, std::span<const float> values) {
    if (!values.empty()) check_same_shape({op, name}, {std::ssize(values)}, {experts});
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      fail(op, ": ", name, " holds Inf or NaN");
    }
  };
  check_list("selection_bias", options.selection_bias);
  check_list("expert_scales", options.expert_scales);

  const Index groups = options.groups;
  if (groups < 1 || groups > std::max<Index>(experts, 1) || experts % groups != 0) {
    fail(op, ": ", experts, " experts do not form ", groups, " equal groups");
  }
  if (options.top_groups < 1 || options.top_groups > groups) {
    fail(op, ": top_groups is ", options.top_groups, ", and must be from 1 to ", groups);
  }
  if (options.group_top_k < 1)
    fail(op, ": group_top_k must be positive, not ", options.group_top_k);
  if (options.top_k > experts / groups * options.top_groups) {
    fail(op, ": top_k is ", options.top_k, ", but the best ", options.top_groups, " of ", groups,
         " groups have only ", experts / groups * options.top_groups, " experts");
  }
}

bool is_plain_softmax(const RouteOptions& options) {
  return options.scores == Scores::softmax && options.selection_bias.empty() &&
         options.groups == 1 && options.top_groups == 1 && options.scale == 1 &&
         options.expert_scales.empty();
}

}  // namespace tilefold::detail
