// Reading ggml's graphs and tensors.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <vector>

#include "ggml.hpp"
#include "tilefold/epilogue.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold::ggml {

/// False for views, for nodes without elements, and for branches that are switched off.
bool computes(const ggml_tensor& node);

/// The tensor whose memory this is: itself, unless it is a view.
const ggml_tensor& owner_of(const ggml_tensor& tensor);

/// Whether its bytes are in the CPU's memory, as its type and strides say. A GPU's are not, nor are
/// those that another back end has repacked.
bool is_readable(const ggml_tensor& tensor);

bool has_readable_sources(const ggml_tensor& node);

/// Whether we know all that the node means and can read all its sources, and whether its result is
/// float32, unless it is a sort's.
bool is_plain(const ggml_tensor& node);

/// Walks over consecutive nodes that compute something, to recognize a pattern.
class Cursor {
 public:
  Cursor(const ggml_cgraph& graph, int first) : graph_(&graph), first_(first), end_(first) {}

  /// The next node, if it has this op and is plain.
  const ggml_tensor* peek(ggml_op op) const;

  /// The same, and moves past it.
  const ggml_tensor* take(ggml_op op);

  /// The index after the last node taken.
  int end() const { return end_; }

  /// Whether no node after those taken reads a node, except through views of its first `bytes`.
  bool is_unread_later(const ggml_tensor& node, std::size_t bytes = 0) const;

  /// Whether a node is among those taken, or the views between them.
  bool took(const ggml_tensor& node) const;

  /// The view that follows the last node taken, if nothing else reads that node.
  const ggml_tensor* only_view_of_last() const;

  /// Whether nothing else needs the nodes taken before the last, so that they may stay unwritten.
  bool only_last_is_needed() const;

 private:
  int next() const;

  const ggml_cgraph* graph_;
  int first_;
  int end_;
};

/// The format of a tensor of float32, float16 or bfloat16 with contiguous rows.
std::optional<Format> float_format_of(const ggml_tensor& tensor);

/// One slice, along the last axis, of a tensor with contiguous rows of this format.
MutableView slice_view(const ggml_tensor& tensor, Format format, std::int64_t slice);

/// The same for a tensor that has a `float_format_of`.
inline MutableView slice_view(const ggml_tensor& tensor, std::int64_t slice) {
  return slice_view(tensor, *float_format_of(tensor), slice);
}

/// Whether a tensor is float32 with contiguous rows.
bool has_float_rows(const ggml_tensor& tensor);

/// All the rows of such a tensor as one matrix, if they are evenly spaced.
std::optional<View> even_rows(const ggml_tensor& tensor);

/// The same, or else a copy of them.
View float_rows(const ggml_tensor& tensor, std::vector<float>& copy);

inline std::span<const std::byte> bytes_of(const ggml_tensor& tensor) {
  return {static_cast<const std::byte*>(tensor.data), ggml_nbytes(&tensor)};
}

/// All the rows of a node's own, contiguous memory.
MutableView result_rows(const ggml_tensor& node);

/// The elements of a tensor of any strides, in order.
template <typename T>
void gather(const ggml_tensor& tensor, T* next) {
  for (std::int64_t row = 0; row < ggml_nrows(&tensor); ++row) {
    const std::int64_t matrix = row / tensor.ne[1];
    const char* from = static_cast<const char*>(tensor.data) + row % tensor.ne[1] * tensor.nb[1] +
                       matrix % tensor.ne[2] * tensor.nb[2] + matrix / tensor.ne[2] * tensor.nb[3];
    for (std::int64_t i = 0; i < tensor.ne[0]; ++i)
      std::memcpy(next++, from + i * tensor.nb[0], sizeof(T));
  }
}

template <typename T>
void gather(const ggml_tensor& tensor, std::vector<T>& out) {
  out.resize(ggml_nelements(&tensor));
  gather(tensor, out.data());
}

/// What a GLU node computes from its two sources, if Tilefold has that activation.
std::optional<Activation> activation_of(const ggml_tensor& glu);

}  // namespace tilefold::ggml
