// The suites of whole expert layers.
//
// The reference takes seconds for one token of a real layer, so the check has two links: one token
// run alone is held to the reference, and sampled tokens of each timed batch must have the bits
// that they get when run alone.
#include "reference/experts.hpp"

#include <algorithm>

#include "bench/peer.hpp"
#include "bench/suites/operands.hpp"
#include "bench/suites/parts.hpp"
#include "bench/words.hpp"
#include "support/arithmetic.hpp"

namespace tilefold::bench {
namespace {

struct Batch {
  std::string name;
  std::int64_t tokens;
  Skew skew;
};

std::string skew_name(Skew skew) { return skew == Skew::even ? "even" : "skewed"; }

/// A layer that fits a cache is held several times over, and the routing moves from copy to copy.
Model with_copies(Model model) {
  constexpr std::int64_t least_weights = 400'000'000;
  const std::int64_t weights = 3 * model.experts * model.intermediate * model.hidden;
  model.experts *= detail::divide_up(least_weights, weights);
  return model;
}

/// Our own layer of the same shape in another format, which runs in the same race.
struct Yardstick {
  Format format;
  Experts experts;
};

/// One generated layer, as we and each peer hold it.
class Layer {
 public:
  Layer(Runner& runner, const Model& model, Encoding format, InputFormat input)
      : Layer(runner, model,
              generate_experts(with_copies(model), Projection::gate_up, format, runner.context()),
              generate_experts(with_copies(model), Projection::down, format, runner.context()),
              input) {}

  Result measure(const Batch& batch, std::span<const Yardstick> yardsticks) {
    const Tensor x = generate_tokens(batch.tokens, model_.hidden, runner_.context());
    const Output out(Format::float32, x.shape());
    Rotation<Routes> routes(
        rotations(generate_routes(model_, batch.tokens, batch.skew), experts_.expert_count()));
    Routing last;
    const Call ours = [&](const Context& context) {
      last = routes.next().routing();
      experts_(x, last, out.view(), context);
    };
    const Work work = experts_work(experts_, routes.current().routing());
    std::vector<Entrant> entrants = enter_peers(x, routes);
    const Output other_out(Format::float32, x.shape());
    for (const Yardstick& other : yardsticks) {
      const auto own = std::make_shared<Rotation<Routes>>(routes);
      entrants.push_back({{std::string(to_string(other.format))}, [&, own] {
                            other.experts(x, own->next().routing(), other_out.view(),
                                          runner_.context());
                          }});
    }
    Result result = runner_.measure(batch.name, work, ours, entrants);
    result.fault = fault_ ? fault_ : check_batch(x, last, out.view());
    result.subject = model_.name;
    result.caption =
        counted(batch.tokens, "token") + (batch.tokens == 1 ? "" : '/' + skew_name(batch.skew));
    return result;
  }

 private:
  Layer(Runner& runner, const Model& model, const Tensor& gate_up, const Tensor& down,
        InputFormat input)
      : runner_(runner),
        model_(model),
        experts_(pack(gate_up, {.gated = Gated::halves}, runner.context()),
                 pack(down, {}, runner.context()), {.input_format = input}),
        peers_(PeerWeights::load(runner.settings().peers, gate_up, down.view())),
        fault_(check_one_token(gate_up, down)) {}

  std::vector<float> run_alone(const Experts& experts, const View& x, const Routing& routing,
                               std::int64_t token) const {
    std::vector<float> y(model_.hidden);
    experts(x.rows(token, 1), slots_of(routing, token), {y.data(), {1, model_.hidden}},
            runner_.context());
    return y;
  }

  /// One slot and some of the columns keep the reference quick.
  Fault check_one_token(const View& gate_up, const View& down) const {
    const Tensor x = generate_tokens(1, model_.hidden, runner_.context());
    const Routes routes{{static_cast<std::int32_t>(model_.experts - 1)}, {0.75F}, 1};
    const std::int64_t width = std::min<std::int64_t>(model_.hidden, 256);
    const std::int64_t first = model_.hidden - width;
    const std::vector<float> y = run_alone(experts_, x, routes.routing(), 0);
    return reference::mismatch(
        reference::experts(x, gate_up, down.rows(first, width), routes.routing(),
                           experts_.options(), Gated::halves),
        View(&y[first], {1, width}));
  }

  Fault check_batch(const View& x, const Routing& routing, const View& out) const {
    for (const std::int64_t token : samples_of(x.shape.rows)) {
      const std::vector<float> y = run_alone(experts_, x, routing, token);
      if (const Fault fault = bits_differ({y.data(), {1, model_.hidden}}, out.rows(token, 1))) {
        return "token " + std::to_string(token) + " differs from its result alone: " + *fault;
      }
    }
    return {};
  }

  Fault check_peer(const PeerWeights& peer, const View& x, const Routing& routing) const {
    const std::int64_t token = x.shape.rows - 1;
    std::vector<float> sum(model_.hidden);
    for (std::int64_t slot = token * routing.top_k; slot < (token + 1) * routing.top_k; ++slot) {
      const std::vector<float> row = peer.row(slot);
      for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += routing.weights[slot] * row[i];
    }
    const Experts precise(experts_.gate_up(), experts_.down());
    return peer_fault(relative_error(run_alone(precise, x, routing, token), sum));
  }

  std::vector<Entrant> enter_peers(const View& x, const Rotation<Routes>& routes) {
    std::vector<Entrant> entrants;
    for (PeerWeights& peer : peers_) {
      const auto path = peer.prepare(x, model_.top_k, runner_.context().threads);
      if (!path) continue;
      const auto own = std::make_shared<Rotation<Routes>>(routes);
      entrants.push_back(
          {{.name = peer.name(), .is_peer = true, .path = *path},
           [&peer, own] { peer.run(own->next().ids.data()); },
           [this, &peer, own, x] { return check_peer(peer, x, own->current().routing()); }});
    }
    return entrants;
  }

  Runner& runner_;
  Model model_;
  Experts experts_;
  std::vector<PeerWeights> peers_;
  Fault fault_;
};

std::vector<Batch> wanted_batches(const Runner& runner, const Model& model, Encoding format) {
  std::vector<Batch> batches;
  for (const std::int64_t tokens : runner.settings().tokens) {
    for (const Skew skew : {Skew::even, Skew::skewed}) {
      if (tokens == 1 && skew == Skew::skewed) continue;  // one token has no skew
      const std::string name = std::string(model.name) + "/" + label(format) + "/" +
                               std::to_string(tokens) + "/" + skew_name(skew);
      if (runner.wants(name)) batches.push_back({name, tokens, skew});
    }
  }
  return batches;
}

}  // namespace

void run_layers(Runner& runner, std::initializer_list<Model> chosen,
                std::initializer_list<Encoding> formats, InputFormat input,
                std::initializer_list<Format> others) {
  const Encoding first = *formats.begin();
  const std::string weights = formats.size() == 1       ? label(first)
                              : is_blocks(first.format) ? "GGUF"
                                                        : "scaled";
  Table table{"Expert layers: " + weights + " weights, " + std::string(to_string(input)) +
              " activations"};
  for (const Model& model : chosen) {
    std::vector<Yardstick> yardsticks;
    for (const Encoding format : formats) {
      const std::vector<Batch> batches = wanted_batches(runner, model, format);
      if (batches.empty()) continue;
      for (const Format other : std::span(others).subspan(yardsticks.size())) {
        yardsticks.push_back(
            {other, generate_layer(with_copies(model), other, {}, runner.context())});
      }
      Layer layer(runner, model, format, input);
      for (const Batch& batch : batches) table.results.push_back(layer.measure(batch, yardsticks));
    }
  }
  runner.add(table);
}

}  // namespace tilefold::bench
