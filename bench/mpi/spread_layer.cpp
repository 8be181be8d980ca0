#include "bench/mpi/spread_layer.hpp"

#include <algorithm>

#include "reference/expected.hpp"
#include "tilefold/distributed.hpp"

namespace tilefold::bench {
namespace {

using std::int64_t;

constexpr int64_t costed_rows[] = {1, 4, 16, 64, 256};
/// What each rank sends to measure the link's speed.
constexpr int link_probe_bytes = 4 << 20;

/// Every rank generates the same experts, so its own are enough to check a token's result.
void check_token(const distributed::Experts& layer, const View& x, const Routing& routing,
                 const View& y) {
  std::vector<std::int32_t> ids;
  for (const std::int32_t id : routing.ids.first(routing.top_k)) {
    ids.push_back(std::int32_t(id % layer.local().expert_count()));
  }
  Tensor expected(y.format, {1, y.shape.columns});
  layer.local()(x.rows(0, 1), {ids, routing.weights.first(routing.top_k), routing.top_k}, expected);
  if (const auto why = reference::mismatch(expected, y.rows(0, 1))) {
    throw std::runtime_error("wrong result: " + *why);
  }
}

}  // namespace

SpreadResult measure_spread_layer(const Job& job, const SpreadCase& its_case) {
  Model model = its_case.model;
  model.experts = model.top_k;
  std::optional<Experts> local;
  Tensor x;
  Tensor y;
  distributed::together(MPI_COMM_WORLD, [&] {
    local = generate_layer(model, its_case.format);
    x = generate_tokens(std::max(std::ranges::max(its_case.tokens), std::ranges::max(costed_rows)),
                        model.hidden);
    y = x;
  });
  const distributed::Experts layer(*local, MPI_COMM_WORLD);
  model.experts = layer.expert_count();

  const int block = link_probe_bytes / job.ranks();
  std::vector<std::byte> sent(link_probe_bytes);
  std::vector<std::byte> received(link_probe_bytes);
  std::vector<std::function<void()>> calls;
  for (const int bytes : {block, 1}) {
    calls.emplace_back([&, bytes] {
      MPI_Alltoall(sent.data(), bytes, MPI_BYTE, received.data(), bytes, MPI_BYTE, MPI_COMM_WORLD);
    });
  }
  int64_t turn = 0;
  for (const int64_t rows : costed_rows) {
    calls.emplace_back([&, rows] {
      const std::vector<std::int32_t> ids(rows, std::int32_t(turn++ % local->expert_count()));
      const std::vector<float> weights(rows, 1);
      (*local)(x.view().rows(0, rows), {ids, weights, 1}, y.view().rows(0, rows));
    });
  }
  std::vector<Routes> routes;
  routes.reserve(its_case.tokens.size());
  std::function<void(const Context&)> call;
  for (const int64_t tokens : its_case.tokens) {
    const Routes& all =
        routes.emplace_back(generate_routes(model, tokens * job.ranks(), Skew::even));
    const Routing own = slots_of(all.routing(), job.rank() * tokens, tokens);
    call = [&, own, tokens](const Context& context) {
      layer(x.view().rows(0, tokens), own, y.view().rows(0, tokens), context);
    };
    call({});
    distributed::together(MPI_COMM_WORLD, [&] { check_token(layer, x, own, y); });
    calls.emplace_back([call] { call({}); });
  }

  const std::vector<Timing> timings = job.race(calls, its_case.seconds);
  SpreadResult result;
  result.link = {double(block) * (job.ranks() - 1) / timings[0].seconds, timings[1].seconds};
  auto timing = timings.begin() + 2;
  for (const int64_t rows : costed_rows) {
    result.cost.points.push_back({double(rows), timing++->seconds});
  }
  result.timings.assign(timing, timings.end());
  for (const Routes& all : routes) {
    result.forecasts.push_back(forecast(model, all.ids, job.ranks(), result.cost, result.link));
  }
  if (its_case.trace) result.traces = job.trace(std::string(model.name), call);
  return result;
}

}  // namespace tilefold::bench
