#include <algorithm>
#include <cmath>

#include "cpu/float_environment.hpp"
#include "cpu/row_codec.hpp"
#include "cpu/team.hpp"
#include "ops/check_experts.hpp"

namespace tilefold {
namespace {

using namespace detail;

/// Fills `ids` by insertion, which is quick because most logits lose to the last at once. NaN wins,
/// so that it reaches the token's output.
void choose(std::span<const float> logits, std::span<std::int32_t> ids) {
  const auto beats = [&](std::int32_t id, std::int32_t other) {
    return !std::isnan(logits[other]) && !(logits[id] <= logits[other]);
  };
  const Index top_k = std::ssize(ids);
  for (std::int32_t id = 0; id < std::ssize(logits); ++id) {
    Index place = std::min<Index>(id, top_k);
    for (; place > 0 && beats(id, ids[place - 1]); --place) {
      if (place < top_k) ids[place] = ids[place - 1];
    }
    if (place < top_k) ids[place] = id;
  }
}

/// In float64, so that the rounded weights hardly depend on the C library's exponential.
void softmax(std::span<const float> logits, std::span<const std::int32_t> ids, bool normalize,
             float* weights) {
  const auto share = [&](Index id) { return std::exp(double{logits[id]} - logits[ids[0]]); };
  double total = 0;
  for (Index i = 0; i < (normalize ? std::ssize(ids) : std::ssize(logits)); ++i)
    total += share(normalize ? ids[i] : i);
  for (const Index id : ids) *weights++ = static_cast<float>(share(id) / total);
}

}  // namespace

Routing route(const View& logits, std::span<std::int32_t> ids, std::span<float> weights,
              const RouteOptions& options) {
  constexpr const char* op = "route";
  const Index tokens = logits.shape.rows;
  const Index experts = logits.shape.columns;
  const Index top_k = options.top_k;
  check_route(logits, ids, weights, top_k);

  const Context context = {.threads = 1};
  Team team(op, context);
  float* row = team.in_workspace([&](Arena& arena) { return arena.take<float>(experts); });
  const FloatEnvironment environment;
  for (Index token = 0; token < tokens && top_k > 0; ++token) {
    load_floats(team.kernels(), logits, token, row);
    const std::span<const float> values(row, experts);
    const std::span<std::int32_t> chosen = ids.subspan(token * top_k, top_k);
    choose(values, chosen);
    softmax(values, chosen, options.normalize, &weights[token * top_k]);
  }
  return {ids, weights, top_k};
}

}  // namespace tilefold
