// The buffer type for a model's weights. It packs those that we can multiply as they arrive, and
// keeps any other tensor, such as a LoRA adapter's, as ordinary memory.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "host.hpp"
#include "tilefold/tilefold.hpp"

namespace tilefold::ggml {

struct WeightType {
  ggml_type type;
  const char* name;
  Format format;
};

std::span<const WeightType> weight_types();

/// An expert layer, with the tensors other than `down` that it was made of.
struct Layer {
  std::array<const ggml_tensor*, 5> tensors;
  Experts experts;
};

/// What `extra` points to in a packed tensor.
struct Weight {
  PackedWeights packed;
  /// For a down projection: its layer, which is kept because it holds copies of the biases.
  std::shared_ptr<const Layer> layer = {};
};

ggml_backend_buffer_type_t weights_buffer_type(ggml_backend_dev_t device);

bool can_pack(const ggml_tensor& tensor);

/// Whether the tensor's memory is in one of our buffers.
bool in_our_buffer(const ggml_tensor& tensor);

/// Whether the tensor is packed, or is a view of one that is. Its `data` then cannot be read.
bool is_opaque(const ggml_tensor& tensor);

/// Whether `weight_of` has an answer.
bool is_weight(const ggml_tensor& tensor);
std::shared_ptr<Weight> weight_of(const ggml_tensor& tensor);

/// Whether any tensor in the process is packed.
bool any_weights();

/// Logs one line for the tensors that were loaded since the last call, if there are any.
void report_weights();

}  // namespace tilefold::ggml
