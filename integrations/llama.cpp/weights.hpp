// Weights stay wherever llama.cpp put them, and Tilefold reads them there.
#pragma once

#include <optional>

#include "ggml.hpp"
#include "tilefold/tilefold.hpp"

namespace tilefold::ggml {

/// Nothing if Tilefold lacks the type, or if the host means another by that number. The type must
/// be that of one of the host's tensors.
std::optional<Format> format_of(ggml_type type);

/// Whether the tensor is, or is a view of, one that the host has loaded as a model's.
bool is_of_model(const ggml_tensor& tensor);

/// Whether Tilefold can multiply by a tensor of this type, shape and strides.
bool can_borrow(const ggml_tensor& tensor);

/// The same, unless it is computed or is a part of a cache.
bool is_weight(const ggml_tensor& tensor);

/// Whether `join` takes a gate and an up of these types.
bool can_join(const ggml_tensor& gate, const ggml_tensor& up);

/// It reads none of the tensor's data.
PackedWeights weight_of(const ggml_tensor& tensor, Gated gated = Gated::none);

}  // namespace tilefold::ggml
