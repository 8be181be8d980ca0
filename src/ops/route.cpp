#include <algorithm>
#include <cmath>

#include "cpu/float_environment.hpp"
#include "cpu/row_codec.hpp"
#include "cpu/team.hpp"
#include "ops/check_experts.hpp"

namespace tilefold {
namespace {

using namespace detail;

/// Fills `ids` by insertion, which is quick because most keys lose to the last at once. NaN wins,
/// so that it reaches the token's output.
void choose(std::span<const double> keys, std::span<std::int32_t> ids) {
  const auto beats = [&](std::int32_t id, std::int32_t other) {
    return !std::isnan(keys[other]) && !(keys[id] <= keys[other]);
  };
  const Index top_k = std::ssize(ids);
  for (std::int32_t id = 0; id < std::ssize(keys); ++id) {
    Index place = std::min<Index>(id, top_k);
    for (; place > 0 && beats(id, ids[place - 1]); --place) {
      if (place < top_k) ids[place] = ids[place - 1];
    }
    if (place < top_k) ids[place] = id;
  }
}

/// Routes one token at a time. In float64, so that the rounded weights hardly depend on the C
/// library's exponential.
class TokenRouter {
 public:
  TokenRouter(Arena& arena, const RouteOptions& options, Index experts)
      : options_(options),
        logits_(arena.take<float>(experts), experts),
        keys_(arena.take<double>(experts), experts),
        group_keys_(arena.take<double>(options.groups), options.groups),
        best_(arena.take<std::int32_t>(experts), experts) {}

  /// For the caller to fill.
  float* logits() const { return logits_.data(); }

  void route(std::span<std::int32_t> ids, float* weights) {
    largest_ = *std::ranges::max_element(logits_);
    fill_keys();
    if (options_.top_groups < options_.groups) drop_groups();
    choose(keys_, ids);

    double total = 0;
    if (options_.normalize) {
      for (const Index id : ids) total += share(id);
      if (total == 0) total = 1;  // every score has underflowed
    } else {
      total = shares_per_score();
    }
    for (const Index id : ids) {
      const double own = options_.expert_scales.empty() ? 1 : options_.expert_scales[id];
      *weights++ = static_cast<float>(share(id) / total * options_.scale * own);
    }
  }

 private:
  /// The score, but for a softmax's denominator.
  double share(Index id) const {
    const double x = logits_[id];
    if (options_.scores == Scores::softmax) return std::exp(x - largest_);
    if (options_.scores == Scores::sigmoid) return 1 / (1 + std::exp(-x));
    return std::sqrt(std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))));
  }

  double shares_per_score() const {
    if (options_.scores != Scores::softmax) return 1;
    double total = 0;
    for (Index id = 0; id < std::ssize(logits_); ++id) total += share(id);
    return total;
  }

  void fill_keys() {
    const std::span<const float> bias = options_.selection_bias;
    // Scores rise with their logits, so only sums of them need computing.
    if (options_.select_by_logits || (bias.empty() && options_.top_groups == options_.groups)) {
      std::ranges::copy(logits_, keys_.begin());
    } else {
      const double total = shares_per_score();
      for (Index id = 0; id < std::ssize(keys_); ++id) keys_[id] = share(id) / total;
    }
    for (Index id = 0; id < std::ssize(bias); ++id) keys_[id] += bias[id];
  }

  void drop_groups() {
    const Index size = std::ssize(keys_) / options_.groups;
    const auto keys_of = [&](Index group) { return keys_.subspan(group * size, size); };
    const std::span<std::int32_t> members = best_.first(std::min(options_.group_top_k, size));
    for (Index group = 0; group < options_.groups; ++group) {
      choose(keys_of(group), members);
      group_keys_[group] = 0;
      for (const Index id : members) group_keys_[group] += keys_of(group)[id];
    }
    const std::span<std::int32_t> kept = best_.first(options_.top_groups);
    choose(group_keys_, kept);
    for (Index group = 0; group < options_.groups; ++group) {
      if (std::ranges::find(kept, group) == kept.end())
        std::ranges::fill(keys_of(group), -HUGE_VAL);
    }
  }

  const RouteOptions& options_;
  std::span<float> logits_;
  /// What the experts are chosen by.
  std::span<double> keys_;
  std::span<double> group_keys_;
  std::span<std::int32_t> best_;
  double largest_ = 0;
};

}  // namespace

Routing route(const View& logits, std::span<std::int32_t> ids, std::span<float> weights,
              const RouteOptions& options) {
  constexpr const char* op = "route";
  const Index tokens = logits.shape.rows;
  const Index experts = logits.shape.columns;
  const Index top_k = options.top_k;
  check_route(logits, ids, weights, top_k);
  check_route_options(op, options, experts);

  const Context context = {.threads = 1};
  Team team(op, context);
  TokenRouter router =
      team.in_workspace([&](Arena& arena) { return TokenRouter(arena, options, experts); });
  const FloatEnvironment environment;
  for (Index token = 0; token < tokens && top_k > 0; ++token) {
    load_floats(team.kernels(), logits, token, router.logits());
    router.route(ids.subspan(token * top_k, top_k), &weights[token * top_k]);
  }
  return {ids, weights, top_k};
}

}  // namespace tilefold
