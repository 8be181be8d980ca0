#include "tests/attention/recurrent_cases.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "reference/elements.hpp"
#include "reference/recurrent.hpp"
#include "tests/attention/cases.hpp"
#include "tests/support/executors.hpp"
#include "tests/support/isas.hpp"

namespace tilefold::test {
namespace {

using std::int64_t;

template <typename Void>
BasicView<Void> token_of(BasicView<Void> view, int64_t token) {
  if (view.shape.rank < 3) return view.rows(token, 1);
  view = view.matrix(token);
  view.shape.rank = 3;
  return view;
}

DeltaSequence token_of(const DeltaSequence& all, int64_t t) {
  return {token_of(all.query, t), token_of(all.key, t),  token_of(all.value, t),
          token_of(all.gate, t),  token_of(all.beta, t), token_of(all.out, t)};
}
ScanSequence token_of(const ScanSequence& all, int64_t t) {
  return {token_of(all.x, t), token_of(all.step, t), token_of(all.b, t), token_of(all.c, t),
          token_of(all.out, t)};
}
ConvolutionSequence token_of(const ConvolutionSequence& all, int64_t t) {
  return {token_of(all.x, t), token_of(all.out, t)};
}

}  // namespace

Format Operands::any_format() {
  return random.pick({Format::float32, Format::float32, Format::bfloat16, Format::float16});
}

MutableView Operands::poisoned(Format format, const Shape& shape) {
  const Layout layout = random.one_in(2) ? Layout::contiguous : random.pick(all_layouts);
  return arrays_.emplace_back(format, shape, 0, layout);
}

MutableView Operands::filled(const Shape& shape, double size, std::optional<Format> format) {
  const MutableView view = poisoned(format ? *format : any_format(), shape);
  for (int64_t row = 0; row < reference::row_count(shape); ++row) {
    for (int64_t i = 0; i < shape.columns; ++i) {
      const double value = random.normal();
      reference::set_element(view, row, i, size * (size < 0 ? std::abs(value) : value));
    }
  }
  return view;
}

std::optional<View> Operands::maybe(const Shape& shape) {
  return random.one_in(2) ? std::optional<View>(filled(shape)) : std::nullopt;
}

bool Operands::gaps_untouched() const {
  return std::ranges::all_of(arrays_, &Array::gaps_untouched);
}

template <typename Sequence, typename Options>
std::string RecurrentCase<Sequence, Options>::check(Operands& make) const {
  Random& random = make.random;
  const bool starts_empty = random.one_in(4);
  std::vector<MutableView> states = {make.filled(state, starts_empty ? 0 : 1, Format::float32)};
  for (int64_t i = 0; starts_empty && i < reference::row_count(state) * state.columns; ++i) {
    reference::set_code(states[0], i / state.columns, i % state.columns, 0);
  }
  for (int64_t t = 0; t < tokens; ++t) {
    Sequence one = token_of(sequence, t);
    one.state = {states.back(), make.poisoned(Format::float32, state)};
    states.push_back(*one.state.after);
    call({&one, 1}, options, {.threads = 1});
    const std::string miss = reference::check_token(one, options);
    if (!miss.empty()) return "token " + std::to_string(t) + ": " + miss;
  }
  const View results = sequence.out;
  for (const Isa each : tested_isas()) {
    const std::string where = " has other bits on " + std::string(to_string(each));
    std::vector<MutableView> targets(tokens == 0 ? 1
                                                 : random.between(1, std::min<int64_t>(tokens, 4)));
    for (MutableView& target : targets) target = make.poisoned(Format::float32, state);
    Sequence whole = sequence;
    whole.out = make.poisoned(results.format, results.shape);
    whole.state = {states[0], targets[0], std::span(targets).subspan(1)};
    if (starts_empty) {
      whole.state.before.reset();
    } else if (random.one_in(2)) {
      const MutableView& shared = targets[random.between(0, std::ssize(targets) - 1)];
      reference::copy(states[0], shared);
      whole.state.before = shared;
    }
    std::vector<Sequence> batch = {whole};
    if (tokens > 0) {
      Sequence& first = batch.emplace_back(token_of(sequence, 0));
      first.out = make.poisoned(results.format, first.out.shape);
      first.state = {states[0]};
    }
    TestExecutor executor(int(random.between(1, 9)), Order::reversed);
    Context context = {.executor = &executor, .isa = each};
    const Guarded workspace(recurrent_workspace_size(state, context), Guarded::Edge::back,
                            std::byte{0xFF});
    context.workspace = workspace.bytes();
    call(batch, options, context);
    if (codes_of(whole.out) != codes_of(results)) return "the whole sequence" + where;
    if (tokens > 0 && codes_of(batch[1].out) != codes_of(token_of(results, 0))) {
      return "the first token" + where;
    }
    for (int64_t back = 0; back < std::ssize(targets); ++back) {
      if (codes_of(targets[back]) == codes_of(states[tokens - back])) continue;
      return "the state " + std::to_string(back) + " tokens back" + where;
    }
  }
  return make.gaps_untouched() ? "" : "a write strayed";
}

template struct RecurrentCase<DeltaSequence, DeltaOptions>;
template struct RecurrentCase<ScanSequence, ScanOptions>;
template struct RecurrentCase<ConvolutionSequence, ConvolutionOptions>;

DeltaCase delta_case(Operands& make, const RecurrentSizes& sizes, int64_t variant) {
  const auto [tokens, groups, heads, rows, width] = sizes;
  Random& random = make.random;
  DeltaOptions options = {.sigmoid_beta = random.one_in(2), .cyclic_heads = random.one_in(2)};
  if (random.one_in(2)) options.scale = 0.3F;
  if (random.one_in(2)) options.norm_epsilon = random.pick({1e-6F, 0.5F});
  const double key_size = options.norm_epsilon ? 30 : 1 / std::sqrt(double(width));
  DeltaSequence sequence = {make.filled({tokens, groups, width}),
                            make.filled({tokens, groups, width}, key_size),
                            make.filled({tokens, heads, rows}),
                            make.filled({tokens, heads}, random.pick({-0.1, -50.0})),
                            make.filled({tokens, heads}, 0.5),
                            make.poisoned(make.any_format(), {tokens, heads, rows})};
  if (variant % 3 == 1)
    sequence.gate = make.filled({tokens, heads, width}, random.pick({-0.1, -50.0}));
  if (variant % 3 == 2) {
    sequence.gate = make.filled({tokens, heads}, random.pick({1, 40}));
    options.rates = make.filled({heads}, -1);
    options.gate_bias = make.maybe({heads});
  }
  return {gated_delta_rule, sequence, options, tokens, {heads, rows, width}};
}

ScanCase scan_case(Operands& make, const RecurrentSizes& sizes, int64_t variant) {
  const auto [tokens, groups, heads, rows, width] = sizes;
  ScanOptions options = {make.filled({heads}, -1), make.maybe({heads}), make.maybe({heads}),
                         variant % 4 != 0};
  if (variant % 2 == 0) std::tie(options.least_step, options.most_step) = std::pair(0.1F, 2.F);
  const ScanSequence sequence = {
      make.filled({tokens, heads, rows}), make.filled({tokens, heads}, make.random.pick({1, 40})),
      make.filled({tokens, groups, width}), make.filled({tokens, groups, width}),
      make.poisoned(make.any_format(), {tokens, heads, rows})};
  return {mamba2_scan, sequence, options, tokens, {heads, rows, width}};
}

ConvolutionCase convolution_case(Operands& make, int64_t tokens, int64_t channels, int64_t taps) {
  const ConvolutionOptions options = {make.filled({channels, taps}), make.maybe({channels}),
                                      make.random.one_in(2)};
  const ConvolutionSequence sequence = {make.filled({tokens, channels}, 5),
                                        make.poisoned(make.any_format(), {tokens, channels})};
  return {causal_convolution, sequence, options, tokens, {channels, taps - 1}};
}

}  // namespace tilefold::test
