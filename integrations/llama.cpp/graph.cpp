#include "graph.hpp"

#include <algorithm>
#include <span>

namespace tilefold::ggml {

bool computes(const ggml_tensor& node) {
  return !ggml_op_is_empty(node.op) && (node.flags & GGML_TENSOR_FLAG_COMPUTE) != 0 &&
         !ggml_is_empty(&node);
}

const ggml_tensor& owner_of(const ggml_tensor& tensor) {
  return *(tensor.view_src == nullptr ? &tensor : tensor.view_src);
}

bool is_readable(const ggml_tensor& tensor) {
  ggml_backend_buffer* buffer = owner_of(tensor).buffer;
  return buffer == nullptr || ggml_backend_buffer_is_host(buffer);
}

bool has_readable_sources(const ggml_tensor& node) {
  return std::ranges::all_of(node.src, [](const ggml_tensor* source) {
    return source == nullptr || is_readable(*source);
  });
}

bool is_plain(const ggml_tensor& node) {
  return (node.type == GGML_TYPE_F32 || node.op == GGML_OP_ARGSORT) && is_described(node) &&
         has_readable_sources(node);
}

int Cursor::next() const {
  int index = end_;
  while (index < graph_->n_nodes && !computes(*graph_->nodes[index])) ++index;
  return index;
}

const ggml_tensor* Cursor::peek(ggml_op op) const {
  const int index = next();
  if (index == graph_->n_nodes) return nullptr;
  const ggml_tensor* node = graph_->nodes[index];
  return node->op == op && is_plain(*node) ? node : nullptr;
}

const ggml_tensor* Cursor::take(ggml_op op) {
  const ggml_tensor* node = peek(op);
  if (node != nullptr) end_ = next() + 1;
  return node;
}

bool Cursor::took(const ggml_tensor& node) const {
  return std::find(graph_->nodes + first_, graph_->nodes + end_, &node) != graph_->nodes + end_;
}

bool Cursor::is_unread_later(const ggml_tensor& node, std::size_t bytes) const {
  // Views follow their source closely. A use that lies further on is missed, and so counts as a
  // read.
  const int end = std::min(graph_->n_nodes, end_ + 16);
  const int place =
      int(std::find(graph_->nodes + first_, graph_->nodes + end, &node) - graph_->nodes);
  if (place == end || (node.flags & GGML_TENSOR_FLAG_OUTPUT) != 0) return false;
  std::int64_t uses = 0;
  for (int index = place + 1; index < end; ++index) {
    const ggml_tensor& user = *graph_->nodes[index];
    const std::int64_t count = std::ranges::count(user.src, &node);
    uses += count;
    if (count == 0) continue;
    if (!ggml_op_is_empty(user.op)) {
      if (index >= end_ && computes(user)) return false;
    } else if (user.view_offs + ggml_nbytes(&user) > bytes && !is_unread_later(user, bytes)) {
      return false;
    }
  }
  return uses == ggml_node_get_use_count(graph_, place);
}

const ggml_tensor* Cursor::only_view_of_last() const {
  const ggml_tensor* last = graph_->nodes[end_ - 1];
  if (end_ == graph_->n_nodes || (last->flags & GGML_TENSOR_FLAG_OUTPUT) != 0) return nullptr;
  const ggml_tensor* view = graph_->nodes[end_];
  const bool is_only = ggml_node_get_use_count(graph_, end_ - 1) == 1;
  return view->op == GGML_OP_VIEW && view->src[0] == last && is_only ? view : nullptr;
}

bool Cursor::only_last_is_needed() const {
  const std::span<ggml_tensor* const> nodes(graph_->nodes + first_, graph_->nodes + end_);
  // A last node that works in place on one of ours is fine, but not one that changes an input.
  if (!ggml_is_contiguous(nodes.back()) || !took(owner_of(*nodes.back()))) return false;
  for (int index = first_; index < end_ - 1; ++index) {
    const ggml_tensor* node = graph_->nodes[index];
    if (!took(owner_of(*node))) {
      if (computes(*node)) return false;
      continue;
    }
    std::int64_t uses = 0;
    for (const ggml_tensor* user : nodes) uses += std::ranges::count(user->src, node);
    if (uses != ggml_node_get_use_count(graph_, index) ||
        (node->flags & GGML_TENSOR_FLAG_OUTPUT) != 0)
      return false;
  }
  return true;
}

std::optional<Format> float_format_of(const ggml_tensor& tensor) {
  if (tensor.nb[0] != ggml_type_size(tensor.type)) return std::nullopt;
  if (tensor.type == GGML_TYPE_F32) return Format::float32;
  if (tensor.type == GGML_TYPE_F16) return Format::float16;
  if (tensor.type == GGML_TYPE_BF16) return Format::bfloat16;
  return std::nullopt;
}

MutableView slice_view(const ggml_tensor& tensor, Format format, std::int64_t slice) {
  MutableView view(format, {tensor.ne[2], tensor.ne[1], tensor.ne[0]},
                   static_cast<char*>(tensor.data) + slice * tensor.nb[3]);
  const std::int64_t size = element_size(format);
  view.strides = {std::int64_t(tensor.nb[2]) / size, std::int64_t(tensor.nb[1]) / size, 1};
  return view;
}

bool has_float_rows(const ggml_tensor& tensor) {
  return tensor.type == GGML_TYPE_F32 && tensor.nb[0] == sizeof(float);
}

std::optional<View> even_rows(const ggml_tensor& tensor) {
  View view(static_cast<const float*>(tensor.data), {ggml_nrows(&tensor), tensor.ne[0]});
  std::int64_t rows = 1;
  for (int axis = 1; axis < GGML_MAX_DIMS; rows *= tensor.ne[axis++]) {
    if (tensor.ne[axis] == 1) continue;
    const auto stride = std::int64_t(tensor.nb[axis] / sizeof(float));
    if (rows == 1) view.strides.row = stride;
    if (stride != rows * view.strides.row) return std::nullopt;
  }
  return view;
}

View float_rows(const ggml_tensor& tensor, std::vector<float>& copy) {
  if (const std::optional<View> rows = even_rows(tensor)) return *rows;
  gather(tensor, copy);
  return {copy.data(), {ggml_nrows(&tensor), tensor.ne[0]}};
}

MutableView result_rows(const ggml_tensor& node) {
  return {static_cast<float*>(node.data), {ggml_nrows(&node), node.ne[0]}};
}

std::optional<Activation> activation_of(const ggml_tensor& glu) {
  if (glu.src[1] == nullptr) return std::nullopt;
  const float alpha = ggml_get_op_params_f32(&glu, 2);
  const float limit = ggml_get_op_params_f32(&glu, 3);
  switch (ggml_get_glu_op(&glu)) {
    case GGML_GLU_OP_SWIGLU:
      return ActivationKind::swiglu;
    case GGML_GLU_OP_GEGLU:
      return ActivationKind::geglu_tanh;
    case GGML_GLU_OP_GEGLU_ERF:
      return ActivationKind::geglu;
    case GGML_GLU_OP_SWIGLU_OAI:
      return Activation(ActivationKind::swiglu_clamped, alpha, limit, 1);
    case GGML_GLU_OP_SWIGLU_CLAMP:
      return Activation(ActivationKind::swiglu_clamped, 1, limit, 0);
    default:
      return std::nullopt;
  }
}

}  // namespace tilefold::ggml
