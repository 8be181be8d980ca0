#include "tests/ops/layer.hpp"

#include <sstream>

#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

std::int64_t gate_up_rows(const LayerCase& spec) {
  return spec.intermediate * (is_gated(spec.activation.kind) ? 2 : 1);
}

Tensor random_weights(Random& random, const Operand& operand, const Shape& shape) {
  return random_tensor(random, operand.format, shape, Texture::mixed, operand.group);
}

}  // namespace

Layer::Layer(const LayerCase& its_case)
    : random_(its_case.seed + its_case.tokens * 1009),
      spec(its_case),
      x(random_tensor(random_, spec.x, {spec.tokens, spec.hidden}, spec.texture), spec.layout),
      gate_up(
          random_weights(random_, spec.gate_up, {spec.experts, gate_up_rows(spec), spec.hidden})),
      down(random_weights(random_, spec.down.value_or(spec.gate_up),
                          {spec.experts, spec.hidden, spec.intermediate})),
      gate_up_bias(random_tensor(random_, Format::bfloat16, {spec.experts, gate_up_rows(spec)},
                                 Texture::normal)),
      down_bias(
          random_tensor(random_, Format::float32, {spec.experts, spec.hidden}, Texture::normal)),
      experts(pack(gate_up, {.gated = spec.gated}), pack(down), options()) {
  for (std::int64_t slot = 0; slot < spec.tokens * spec.top_k; ++slot) {
    const std::int64_t popular = random_.between(0, spec.experts - 1);  // skews the load
    ids.push_back(static_cast<std::int32_t>(random_.between(0, popular)));
    weights.push_back(random_.normal());
  }
}

ExpertsOptions Layer::options() const {
  ExpertsOptions result{
      .activation = spec.activation, .input_format = spec.input, .scale_rule = spec.rule};
  result.weigh_inputs = spec.weigh_inputs;
  if (spec.biases) {
    result.gate_up_bias = gate_up_bias.view();
    result.down_bias = down_bias.view();
  }
  return result;
}

Array Layer::run(const Context& context) const {
  Array out(spec.x, x.view().shape, 0, spec.layout);
  const Guarded workspace(experts.workspace_size(spec.tokens, spec.top_k, context));
  Context with_workspace = context;
  with_workspace.workspace = workspace.bytes();
  experts(x, routing(), out, with_workspace);
  EXPECT_TRUE(spec.layout == Layout::contiguous || out.gaps_untouched()) << describe();
  return out;
}

Tensor Layer::compose(const Context& context) const {
  const MatmulOptions first{spec.input, spec.rule, options().gate_up_bias, spec.activation};
  const MatmulOptions second{spec.input, spec.rule, options().down_bias};
  Tensor hidden(Format::float32, {1, spec.intermediate});
  std::vector<float> result(spec.hidden);
  std::vector<float> total(spec.tokens * spec.hidden);
  for (std::int64_t slot = 0; slot < std::ssize(ids); ++slot) {
    if (ids[slot] == -1 || ids[slot] == spec.experts) continue;
    const std::int64_t token = slot / spec.top_k;
    const std::array<std::int64_t, 2> pair = {ids[slot], 1};
    grouped_matmul(x.view().rows(token, 1), experts.gate_up(), Groups::pairs(pair), hidden, first,
                   context);
    grouped_matmul(hidden, experts.down(), Groups::pairs(pair), {result.data(), {1, spec.hidden}},
                   second, context);
    for (std::int64_t n = 0; n < spec.hidden; ++n) {
      total[token * spec.hidden + n] += weights[slot] * result[n];
    }
  }
  return reference::quantize(View(total.data(), x.view().shape), spec.x);
}

void Layer::check(const Context& base) const {
  SCOPED_TRACE(describe());
  const auto want = reference::experts(x, gate_up, down, routing(), options(), spec.gated);
  const bool integer = Pairing{{}, spec.gate_up, spec.input}.integer() &&
                       Pairing{{}, {down.format()}, spec.input}.integer();
  std::optional<Array> previous;
  on_every_isa([&](const Context& chosen) {
    Context context = base;
    context.isa = chosen.isa;
    const Array result = run(context);
    if (previous && integer) {
      EXPECT_TRUE(same(*previous, result)) << "against the instruction set before";
    } else {
      EXPECT_TRUE(same(want, result));
      EXPECT_TRUE(same(compose(chosen), result)) << "against the composition";
    }
    previous = result;
  });
  if (integer) record_digest(describe(), *previous);
}

std::string Layer::describe() const {
  std::ostringstream text;
  text << to_string(spec.x) << ' ' << to_string(x.view().shape) << " as " << to_string(spec.input)
       << ", gate_up " << to_string(gate_up.format()) << '/' << gate_up.group() << ' '
       << to_string(gate_up.shape()) << ", down " << to_string(down.format()) << '/' << down.group()
       << ", top_k " << spec.top_k << ", " << to_string(spec.activation.kind) << ", gated "
       << to_string(spec.gated) << ", biases " << spec.biases << ", layout "
       << static_cast<int>(spec.layout) << ", seed " << spec.seed;
  return text.str();
}

}  // namespace tilefold::test
