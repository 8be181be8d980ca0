#include "weights.hpp"

#include "graph.hpp"
#include "weight_types.hpp"

namespace tilefold::ggml {

std::optional<Format> format_of(ggml_type type) {
  const std::optional<Format> format = format_named(ggml_type_name(type));
  if (!format) return std::nullopt;
  const FormatTraits ours = traits(*format);
  if (ggml_blck_size(type) != ours.block_values ||
      std::int64_t(ggml_type_size(type)) != ours.block_elements * ours.element_size)
    return std::nullopt;
  return format;
}

bool is_of_model(const ggml_tensor& tensor) {
  ggml_backend_buffer* buffer = owner_of(tensor).buffer;
  return buffer != nullptr &&
         ggml_backend_buffer_get_usage(buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

bool can_borrow(const ggml_tensor& tensor) {
  const std::optional<Format> format = format_of(tensor.type);
  if (!format) return false;
  const std::size_t element = element_size(*format);
  return tensor.nb[0] == ggml_type_size(tensor.type) && tensor.nb[1] % element == 0 &&
         tensor.nb[2] % element == 0 &&
         (tensor.ne[3] == 1 || tensor.nb[3] == tensor.ne[2] * tensor.nb[2]) &&
         !ggml_is_empty(&tensor) && tensor.ne[0] <= max_k &&
         tensor.ne[2] * tensor.ne[3] <= max_groups;
}

bool is_weight(const ggml_tensor& tensor) {
  return (tensor.op == GGML_OP_NONE || is_of_model(tensor)) && can_borrow(tensor);
}

bool can_join(const ggml_tensor& gate, const ggml_tensor& up) {
  const auto in_blocks = [](const ggml_tensor& w) { return is_blocks(*format_of(w.type)); };
  return ggml_are_same_shape(&gate, &up) &&
         (gate.type == up.type || (in_blocks(gate) && in_blocks(up)));
}

PackedWeights weight_of(const ggml_tensor& tensor, Gated gated) {
  View view(*format_of(tensor.type), {tensor.ne[2] * tensor.ne[3], tensor.ne[1], tensor.ne[0]},
            tensor.data);
  const std::int64_t element = element_size(view.format);
  view.strides = {std::int64_t(tensor.nb[2]) / element, std::int64_t(tensor.nb[1]) / element, 1};
  return borrow(view, {gated});
}

}  // namespace tilefold::ggml
