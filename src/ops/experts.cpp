#include "cpu/experts.hpp"

#include <utility>

#include "ops/check_experts.hpp"
#include "tilefold/program.hpp"

namespace tilefold {
namespace {

using namespace detail;

constexpr const char* experts_op = "Experts";

struct LayerCall {
  LayerCall(Arena& arena, const Team& team, const Experts& layer, const View& x, Index top_k,
            Arena* plans = nullptr)
      : weigh_inputs(layer.options().weigh_inputs),
        weighted(arena, weigh_inputs ? x.shape.rows * top_k : 0, layer.hidden_size()),
        slots(arena, layer.expert_count(), x.shape.rows * top_k),
        rows(arena, team, layer,
             {weigh_inputs ? View(weighted.tokens()) : x, layer.options().scale_rule,
              slots.token_of_row()},
             x.shape.rows * top_k, {}, plans),
        sum(arena, team, layer.hidden_size()) {}

  void run(const Team& team, const View& x, const Routing& routing, const MutableView& out) {
    const Routing summed = weigh_inputs ? weighted.fill(team, x, routing) : routing;
    slots.sort({summed.ids, summed.weights, weigh_inputs ? 1 : summed.top_k});
    rows.run(slots.ends());
    sum.run(rows.results(), slots.row_of_slot(), summed, out);
  }

  bool weigh_inputs;
  WeightedInputs weighted;
  SortedSlots slots;
  ExpertRows rows;
  WeightedSum sum;
};

class PreparedExperts final : public Prepared {
 public:
  PreparedExperts(const Experts& layer, const View& x, const Routing& routing,
                  const MutableView& out)
      : layer_(layer), x_(x), routing_(routing), out_(out) {}

  void lay_out(Arena& plans, Arena& scratch, const Team& team) override {
    team_ = &team;
    call_.emplace(scratch, team, layer_, x_, routing_.top_k, &plans);
  }

  void run() override {
    check_expert_ids(experts_op, routing_, layer_.expert_count());
    call_->run(*team_, x_, routing_, out_);
  }

  void fetch_plan() const override {
    fetch_lines(addresses_of(this));
    fetch_lines(addresses_of(&layer_));
    call_->rows.fetch_plan();
  }

 private:
  const Experts& layer_;
  View x_;
  Routing routing_;
  MutableView out_;
  const Team* team_ = nullptr;
  std::optional<LayerCall> call_;
};

/// The most tokens that run at once.
Index piece_tokens(const Experts& layer, Index top_k) {
  return plan_piece_tokens(
      top_k, layer.expert_count(),
      (layer.hidden_size() + layer.intermediate_size()) * Index{sizeof(float)});
}

void run_piece(const Experts& layer, const View& x, const Routing& routing, const MutableView& out,
               const Context& context) {
  Team team(experts_op, context);
  team.in_workspace([&](Arena& arena) { return LayerCall(arena, team, layer, x, routing.top_k); })
      .run(team, x, routing, out);
}

/// On the calling thread, since a host with an Executor wants no team of OpenMP's beside its own.
std::optional<Tensor> copy_of(std::optional<View>& bias) {
  if (!bias) return std::nullopt;
  return dequantize(*std::exchange(bias, std::nullopt), {.threads = 1});
}

}  // namespace

Experts::Experts(PackedWeights gate_up, PackedWeights down, const ExpertsOptions& options)
    : gate_up_(std::move(gate_up)), down_(std::move(down)), options_(options) {
  check_layer(experts_op, gate_up_, down_, options);
  gate_up_bias_ = copy_of(options_.gate_up_bias);
  down_bias_ = copy_of(options_.down_bias);
}

ExpertsOptions Experts::options() const {
  ExpertsOptions options = options_;
  if (gate_up_bias_) options.gate_up_bias = gate_up_bias_->view();
  if (down_bias_) options.down_bias = down_bias_->view();
  return options;
}

void Experts::operator()(const View& x, const Routing& routing, const MutableView& out,
                         const Context& context) const {
  check_layer_call(experts_op, gate_up_, down_, x, routing, out);
  check_expert_ids(experts_op, routing, expert_count());
  const Index tokens = x.shape.rows;
  const Index top_k = routing.top_k;
  const Index pieces = divide_up(tokens, piece_tokens(*this, top_k));
  if (pieces <= 1) return run_piece(*this, x, routing, out, context);
  for (Index index = 0; index < pieces; ++index) {
    const auto [first, end] = Range{0, tokens}.share(index, pieces);
    const Index count = end - first;
    run_piece(*this, x.rows(first, count),
              {routing.ids.subspan(first * top_k, count * top_k),
               routing.weights.subspan(first * top_k, count * top_k), top_k},
              out.rows(first, count), context);
  }
}

void Program::experts(const Experts& layer, const View& x, const Routing& routing,
                      const MutableView& out) {
  check_layer_call(experts_op, layer.gate_up(), layer.down(), x, routing, out);
  // Planning is nothing beside a batch that runs in pieces.
  if (x.shape.rows > piece_tokens(layer, routing.top_k))
    return call([=, &layer](const Context& context) { layer(x, routing, out, context); });
  Uses uses = Uses::for_rows(x.shape.rows);
  uses.read(x);
  uses.read(std::as_bytes(routing.ids));
  uses.read(std::as_bytes(routing.weights));
  uses.read(layer.gate_up());
  uses.read(layer.down());
  uses.write(out);
  calls_->add(std::make_unique<PreparedExperts>(layer, x, routing, out), std::move(uses));
}

std::size_t Experts::workspace_size(std::int64_t tokens, std::int64_t top_k,
                                    const Context& context) const {
  check_slots(experts_op, tokens, top_k);
  const Team team(experts_op, context);
  const auto size_for = [&](Index count) {
    const View x(Format::float32, {count, hidden_size()}, nullptr);
    return Team::workspace_size(
        [&](Arena& arena) { return LayerCall(arena, team, *this, x, top_k); });
  };
  const Index most = piece_tokens(*this, top_k);
  if (tokens <= most) return size_for(tokens);
  // Callers size a workspace for their largest batch, and a smaller one may be one full piece.
  const Index pieces = divide_up(tokens, most);
  return std::max({size_for(most), size_for(tokens / pieces), size_for(divide_up(tokens, pieces))});
}

}  // namespace tilefold
