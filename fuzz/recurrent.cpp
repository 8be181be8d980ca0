// Makes up a call of the delta rule, the Mamba-2 scan or the convolution, and holds it to the
// reference. Then it makes the call again with a view spoiled or with extreme values. A refused
// call must write nothing, and an accepted one must have the same bits on any instruction set.
#include <limits>

#include "fuzz/fuzz.hpp"
#include "reference/elements.hpp"
#include "reference/expected.hpp"
#include "tests/attention/recurrent_cases.hpp"
#include "tests/support/executors.hpp"

namespace tilefold::fuzz {
namespace {

using Inputs = std::vector<View*>;

Inputs with_present(Inputs inputs, std::initializer_list<std::optional<View>*> optional) {
  for (std::optional<View>* each : optional) {
    if (*each) inputs.push_back(&**each);
  }
  return inputs;
}

Inputs inputs_of(DeltaSequence& its, DeltaOptions& options) {
  return with_present({&its.query, &its.key, &its.value, &its.gate, &its.beta},
                      {&its.state.before, &options.rates, &options.gate_bias});
}
Inputs inputs_of(ScanSequence& its, ScanOptions& options) {
  return with_present({&its.x, &its.step, &its.b, &its.c, &options.rates},
                      {&its.state.before, &options.step_bias, &options.skip});
}
Inputs inputs_of(ConvolutionSequence& its, ConvolutionOptions& options) {
  return with_present({&its.x, &options.weights}, {&its.state.before, &options.bias});
}

View with_extreme_values(Choices& choose, test::Operands& make, const View& view) {
  using Limits = std::numeric_limits<float>;
  const MutableView copy = make.poisoned(view.format, view.shape);
  reference::copy(view, copy);
  const std::int64_t rows = reference::row_count(view.shape);
  for (int i = 0; i < 3 && rows * view.shape.columns > 0; ++i) {
    const float size = choose.among({0.F, Limits::denorm_min(), 1e-30F, 64.F, 89.F, 1e30F,
                                     Limits::max(), Limits::infinity(), Limits::quiet_NaN()});
    const std::int64_t row = choose.below(rows);
    const std::int64_t column = choose.below(view.shape.columns);
    reference::set_element(copy, row, column, choose.one_in(2) ? -size : size);
  }
  return copy;
}

template <typename Case>
void try_recurrent(Choices& choose, test::Operands& make, Case made) {
  const std::string fault = made.check(make);
  require(fault.empty(), fault);

  auto& sequence = made.sequence;
  sequence.state.before = make.filled(made.state, 1, Format::float32);
  const Inputs inputs = inputs_of(sequence, made.options);
  const std::int64_t victim = choose.below(std::ssize(inputs) + 2) - 2;
  const bool spoiled = victim < 0 || choose.one_in(2);
  if (victim >= 0 && spoiled) spoil(choose, *inputs[victim]);
  if (!spoiled) *inputs[victim] = with_extreme_values(choose, make, *inputs[victim]);

  test::TestExecutor executor(int(1 + choose.below(8)), test::Order::reversed);
  const View form = sequence.out;
  const test::Layout layout = choose.up_to(test::Layout::reversed);
  const auto run = [&](const Context& context, Choices same_choices) {
    std::array outputs = {test::Array(form.format, form.shape, 0, layout),
                          test::Array(Format::float32, made.state, 0, layout)};
    sequence.out = outputs[0];
    sequence.state.after = outputs[1];
    if (victim < 0) spoil(same_choices, victim == -1 ? sequence.out : *sequence.state.after);
    const bool accepted = succeeds([&] { made.call({&sequence, 1}, made.options, context); });
    require(accepted || spoiled, "that any values are accepted");
    for (const test::Array& each : outputs) {
      require(accepted ? each.gaps_untouched() : each.untouched(), "no stray writes");
    }
    return outputs;
  };
  const Isa isa = choose.isa();
  const auto want = run({.threads = 1, .isa = Isa::portable}, choose);
  const auto got = run({.executor = &executor, .isa = isa}, choose);
  for (const int i : {0, 1}) require_match(reference::mismatch(want[i].view(), got[i].view()));
}

}  // namespace

void recurrent(Bytes input) {
  Choices choose(input);
  test::Operands make(choose.seed());
  const auto width = [&] {
    return choose.one_in(2) ? 16 + 16 * choose.below(4) : 1 + choose.below(40);
  };
  const std::int64_t tokens = choose.among({1, 0, 2, 3, 5, 9, 18, 1, 2, 67});
  const std::int64_t groups = 1 + choose.below(2);
  const test::RecurrentSizes sizes = {tokens, groups, groups * (1 + choose.below(3)), width(),
                                      width()};
  const std::int64_t variant = choose.below(12);
  switch (choose.below(3)) {
    case 0:
      return try_recurrent(choose, make, delta_case(make, sizes, variant));
    case 1:
      return try_recurrent(choose, make, scan_case(make, sizes, variant));
    default:
      return try_recurrent(choose, make,
                           convolution_case(make, tokens, sizes.heads * sizes.rows, 1 + variant));
  }
}

}  // namespace tilefold::fuzz
