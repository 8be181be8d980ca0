// Checks for an expert layer, which serve every back end.
#pragma once

#include "ops/check_matmul.hpp"
#include "tilefold/experts.hpp"

namespace tilefold::detail {

/// That the weights and options make a layer. Reads no data.
void check_layer(const char* op, const WeightsInfo& gate_up, const WeightsInfo& down,
                 const ExpertsOptions& options);

void check_slots(const char* op, Index tokens, Index top_k);

/// The arguments of a call. Reads no data.
void check_layer_call(const char* op, const WeightsInfo& gate_up, const WeightsInfo& down,
                      const View& x, const Routing& routing, const View& out);

void check_expert_ids(const char* op, const Routing& routing, Index experts);

void check_route(const View& logits, std::span<std::int32_t> ids, std::span<float> weights,
                 Index top_k);

/// All but `top_k`. Reads the biases and scales, which are on the host.
void check_route_options(const char* op, const RouteOptions& options, Index experts);

/// Whether the options ask for nothing but `top_k` and `normalize`.
bool is_plain_softmax(const RouteOptions& options);

}  // namespace tilefold::detail
