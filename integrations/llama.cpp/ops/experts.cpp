// MUL_MAT_ID on weights, alone or as a whole expert layer.
#include <algorithm>
#include <bit>

#include "recorder.hpp"
#include "weights.hpp"

namespace tilefold::ggml {

/// Graphs are planned anew whenever the batch changes, and a layer's biases take megabytes.
struct KeptLayer {
  /// Everything but the biases that the layer was made from.
  std::vector<std::int64_t> description;
  Experts experts;
};

namespace {

bool is_indexed_product(const ggml_tensor& node) {
  if (node.op != GGML_OP_MUL_MAT_ID || node.type != GGML_TYPE_F32) return false;
  const ggml_tensor& x = *node.src[1];
  return is_weight(*node.src[0]) && has_float_rows(x) && (x.ne[1] == 1 || x.ne[1] == node.ne[1]);
}

std::optional<Match> match_indexed(Cursor& cursor) {
  const ggml_tensor* node = cursor.take(GGML_OP_MUL_MAT_ID);
  return Match{.run = [=, w = weight_of(*node->src[0])](Resources& resources) {
    gather(*node->src[2], resources.ids);
    indexed_matmul(float_rows(*node->src[1], resources.rows), w, resources.ids, result_rows(*node),
                   {}, *resources.context);
  }};
}

/// A MUL_MAT_ID, and the ADD_ID of its bias if one follows.
struct Projection {
  const ggml_tensor* x;
  const ggml_tensor* ids;
  const ggml_tensor* w;
  const ggml_tensor* bias;
  const ggml_tensor* result;
};

/// Whether a bias keeps its values from one run of a graph to the next, so that it can be copied.
bool is_constant(const ggml_tensor& bias) {
  return bias.type == GGML_TYPE_F32 && ggml_is_contiguous(&bias) && bias.op == GGML_OP_NONE &&
         bias.flags == 0 &&
         (bias.buffer == nullptr ||
          ggml_backend_buffer_get_usage(bias.buffer) != GGML_BACKEND_BUFFER_USAGE_COMPUTE);
}

std::optional<Projection> take_projection(Cursor& cursor) {
  const ggml_tensor* product = cursor.take(GGML_OP_MUL_MAT_ID);
  if (product == nullptr || !is_indexed_product(*product)) return std::nullopt;
  Projection projection = {product->src[1], product->src[2], product->src[0], nullptr, product};
  if (const ggml_tensor* sum = cursor.take(GGML_OP_ADD_ID)) {
    if (sum->src[0] != product || sum->src[2] != projection.ids || !is_constant(*sum->src[1]) ||
        sum->src[1]->ne[1] != projection.w->ne[2]) {
      return std::nullopt;
    }
    projection.bias = sum->src[1];
    projection.result = sum;
  }
  return projection;
}

/// Whether `view` is the first or the second half of each row of `whole`.
bool is_half(const ggml_tensor& view, const ggml_tensor& whole, int half) {
  return view.view_src == &whole && view.view_offs == half * whole.nb[1] / 2 &&
         2 * view.ne[0] == whole.ne[0] && std::equal(view.ne + 1, view.ne + 3, whole.ne + 1) &&
         std::equal(view.nb, view.nb + 3, whole.nb) && view.ne[3] == 1;
}

/// Whether `view` is one slot of each token of `slots`.
bool is_slot(const ggml_tensor& view, const ggml_tensor& slots, std::int64_t slot) {
  return view.view_src == &slots && view.view_offs == slot * slots.nb[1] && ggml_is_matrix(&view) &&
         view.ne[0] == slots.ne[0] && view.ne[1] == slots.ne[2] && view.nb[0] == slots.nb[0] &&
         view.nb[1] == slots.nb[2];
}

/// Takes the nodes that add up all the slots in order, and returns the last.
const ggml_tensor* take_sum(Cursor& cursor, const ggml_tensor& slots) {
  if (slots.ne[1] == 1) {
    const ggml_tensor* copy = cursor.take(GGML_OP_CONT);
    return copy != nullptr && is_slot(*copy->src[0], slots, 0) && copy->ne[0] == slots.ne[0]
               ? copy
               : nullptr;
  }
  const ggml_tensor* total = nullptr;
  for (std::int64_t slot = 1; slot < slots.ne[1]; ++slot) {
    const ggml_tensor* sum = cursor.take(GGML_OP_ADD);
    if (sum == nullptr || !is_slot(*sum->src[1], slots, slot) ||
        !(slot == 1 ? is_slot(*sum->src[0], slots, 0) : sum->src[0] == total)) {
      return nullptr;
    }
    total = sum;
  }
  return total;
}

struct Layer {
  Projection gate;
  /// Absent if `gate` holds both.
  std::optional<Projection> up;
  Projection down;
  Activation activation;

  const ggml_tensor* up_bias() const { return up ? up->bias : nullptr; }

  std::vector<std::int64_t> description() const {
    std::vector<std::int64_t> numbers = {std::int64_t(activation.kind)};
    for (const float number : {activation.alpha, activation.limit, activation.shift})
      numbers.push_back(std::bit_cast<std::int32_t>(number));
    for (const ggml_tensor* t :
         {gate.w, up ? up->w : nullptr, down.w, gate.bias, up_bias(), down.bias}) {
      numbers.push_back(t == nullptr ? 0 : reinterpret_cast<std::intptr_t>(t->data));
      if (t == nullptr) continue;
      numbers.push_back(t->type);
      numbers.insert(numbers.end(), t->ne, std::end(t->ne));
      numbers.insert(numbers.end(), t->nb, std::end(t->nb));
    }
    return numbers;
  }

  Experts make_experts() const {
    const std::int64_t count = down.w->ne[2];
    const std::int64_t width = 2 * down.w->ne[0];
    ExpertsOptions options = {activation};
    std::vector<float> bias;
    const auto place = [&](const ggml_tensor* part, std::int64_t column) {
      if (part == nullptr) return;
      bias.resize(count * width);
      for (std::int64_t expert = 0; expert < count; ++expert) {
        std::copy_n(static_cast<const float*>(part->data) + expert * part->ne[0], part->ne[0],
                    bias.data() + expert * width + column);
      }
      options.gate_up_bias = View(bias.data(), {count, width});
    };
    place(gate.bias, 0);
    place(up_bias(), width / 2);
    if (down.bias != nullptr)
      options.down_bias = View(Format::float32, {count, down.w->ne[1]}, down.bias->data);
    return {up ? join(weight_of(*gate.w), weight_of(*up->w)) : weight_of(*gate.w, Gated::halves),
            weight_of(*down.w), options};
  }

  /// Whether the copies of the biases still equal the host's. A host that frees a model may load
  /// another at the same addresses.
  bool has_biases_of(const Experts& experts) const {
    const ExpertsOptions copies = experts.options();
    const auto equals = [](const ggml_tensor* part, const std::optional<View>& copy,
                           std::int64_t column) {
      for (std::int64_t expert = 0; part != nullptr && expert < part->ne[1]; ++expert) {
        if (std::memcmp(static_cast<const char*>(part->data) + expert * part->nb[1],
                        copy->rows(expert, 1).columns(column, part->ne[0]).data, part->nb[1]) != 0)
          return false;
      }
      return true;
    };
    return equals(gate.bias, copies.gate_up_bias, 0) &&
           equals(up_bias(), copies.gate_up_bias, down.w->ne[0]) &&
           equals(down.bias, copies.down_bias, 0);
  }

  std::shared_ptr<KeptLayer> find_or_make(Resources& resources) const {
    std::shared_ptr<KeptLayer>& kept = resources.layers[down.w->data];
    if (!kept || kept->description != description() || !has_biases_of(kept->experts))
      kept = std::make_shared<KeptLayer>(KeptLayer{description(), make_experts()});
    return kept;
  }
};

/// Takes the nodes up to the down projection.
std::optional<Layer> take_layer(Cursor& cursor) {
  std::optional<Projection> gate = take_projection(cursor);
  if (!gate || gate->x->ne[1] != 1) return std::nullopt;
  const ggml_tensor* x = gate->x;
  const ggml_tensor* ids = gate->ids;
  std::optional<Projection> up;
  if (cursor.peek(GGML_OP_MUL_MAT_ID) != nullptr) {
    up = take_projection(cursor);
    if (!up || up->x != x || up->ids != ids || !can_join(*gate->w, *up->w)) return std::nullopt;
  }

  const ggml_tensor* glu = cursor.take(GGML_OP_GLU);
  const std::optional<Activation> activation = glu != nullptr ? activation_of(*glu) : std::nullopt;
  if (!activation) return std::nullopt;
  if (up && glu->src[0] == up->result) std::swap(gate, up);
  if (up ? glu->src[0] != gate->result || glu->src[1] != up->result
         : !is_half(*glu->src[0], *gate->result, 0) || !is_half(*glu->src[1], *gate->result, 1)) {
    return std::nullopt;
  }

  const std::optional<Projection> down = take_projection(cursor);
  if (!down || down->x != glu || down->ids != ids || down->w->ne[1] != x->ne[0] ||
      down->w->ne[2] != gate->w->ne[2]) {
    return std::nullopt;
  }
  return Layer{*gate, up, *down, *activation};
}

std::optional<Match> match_layer(Cursor& cursor) {
  const std::optional<Layer> layer = take_layer(cursor);
  if (!layer) return std::nullopt;
  const ggml_tensor* x = layer->gate.x;
  const ggml_tensor* ids = layer->gate.ids;
  const ggml_tensor* weighted = cursor.take(GGML_OP_MUL);
  if (weighted == nullptr || weighted->src[0] != layer->down.result) return std::nullopt;
  const ggml_tensor* weights = weighted->src[1];
  if (weights->type != GGML_TYPE_F32 || weights->ne[0] != 1 || weights->ne[1] != ids->ne[0] ||
      weights->ne[2] != ids->ne[1] || cursor.took(owner_of(*weights))) {
    return std::nullopt;
  }
  const ggml_tensor* total = take_sum(cursor, *weighted);
  if (total == nullptr || !cursor.only_last_is_needed()) return std::nullopt;

  const auto record = [=](Recorder& recorder) {
    const View rows = recorder.rows_of(*x);
    const Routing routing = {recorder.elements_of<std::int32_t>(*ids),
                             recorder.elements_of<float>(*weights), ids->ne[0]};
    const std::shared_ptr<KeptLayer> kept = layer->find_or_make(recorder.resources());
    recorder.keep(kept);
    recorder.program().experts(kept->experts, rows, routing, result_rows(*total));
  };
  return Match{.record = record, .input = x, .kept = {ids, weights}};
}

/// The same without the weighted sum, which llama.cpp gives to the GPU if there is one.
std::optional<Match> match_slots(Cursor& cursor) {
  const std::optional<Layer> layer = take_layer(cursor);
  if (!layer || !cursor.only_last_is_needed()) return std::nullopt;
  return Match{.run = [=, kept = std::shared_ptr<KeptLayer>()](Resources& resources) mutable {
    if (!kept) kept = layer->find_or_make(resources);
    const Experts& experts = kept->experts;
    const ExpertsOptions options = experts.options();
    gather(*layer->gate.ids, resources.ids);
    const Shape shape = {std::ssize(resources.ids), experts.intermediate_size()};
    resources.weights.resize(shape.rows * shape.columns);
    const MutableView between(resources.weights.data(), shape);
    indexed_matmul(float_rows(*layer->gate.x, resources.rows), experts.gate_up(), resources.ids,
                   between, {.bias = options.gate_up_bias, .activation = options.activation},
                   *resources.context);
    indexed_matmul(between, experts.down(), resources.ids, result_rows(*layer->down.result),
                   {.bias = options.down_bias}, *resources.context);
  }};
}

}  // namespace

const Op expert_slots = {"expert slots", GGML_OP_MUL_MAT_ID, is_indexed_product, match_slots};
const Op indexed_product = {"indexed matmul", GGML_OP_MUL_MAT_ID, is_indexed_product,
                            match_indexed};
const Op expert_layer = {"expert layer", GGML_OP_MUL_MAT_ID, is_indexed_product, match_layer};

}  // namespace tilefold::ggml
