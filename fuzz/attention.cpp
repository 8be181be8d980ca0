// Makes up a call of attention, and may spoil it in a way that the operator has to refuse. A
// refused call must leave its output untouched. Any other must agree with the reference, and give
// each query the bits that it has alone.
#include "reference/attention.hpp"

#include <limits>

#include "fuzz/fuzz.hpp"
#include "tests/attention/cases.hpp"
#include "tests/support/executors.hpp"

namespace tilefold::fuzz {
namespace {

void spoil_attention(Choices& choose, test::AttentionCase& made, AttentionSequence& call) {
  View& view = *choose.among({&call.query, &call.key, &call.value});
  switch (choose.below(8)) {
    case 0:
      view.shape.rows = choose.extreme();
      if (&view != &call.query) call.out.shape.rows += 1;
      return;
    case 1:
      view.shape.matrices = choose.extreme();
      return;
    case 2:
      view.shape.columns = choose.extreme();
      return;
    case 3:
      view.format =
          choose.among({Format::int32, Format::mxfp4, Format::q4_k, static_cast<Format>(200)});
      return;
    case 4:
      made.options.window = choose.extreme();
      made.options.causal = false;
      return;
    case 5:
      made.options.soft_cap = choose.among({-1.0F, 1e-40F, std::numeric_limits<float>::infinity()});
      return;
    case 6:
      // Blocks are for the cache alone, and their bytes lie together.
      view.format = choose.among({Format::q8_0, Format::q4_1, Format::iq4_nl});
      if (&view != &call.query) view.strides.column = choose.among({0, -1, 2});
      return;
    default:
      call.cache_rows = made.cache_rows.emplace(1, choose.among({-1, 1 << 20}));
  }
}

}  // namespace

void attention(Bytes input) {
  Choices choose(input);
  test::Random random(choose.seed());
  // A cache can be quantized if its rows are whole blocks.
  const bool whole_blocks = choose.one_in(2);
  const auto width = [&] {
    if (whole_blocks) return 32 + 32 * choose.below(3);
    return choose.one_in(2) ? 16 + 16 * choose.below(5) : 1 + choose.below(40);
  };
  const test::AttentionSizes sizes = {1 + choose.below(3),
                                      1 + choose.below(4),
                                      choose.among({1, 0, 2, 3, 5, 13, 27}),
                                      choose.below(200),
                                      width(),
                                      width()};
  test::AttentionCase made(random, sizes);
  AttentionSequence call = made.sequence();
  test::TestExecutor executor(int(1 + choose.below(8)), test::Order::reversed);
  const Context context = {.executor = &executor, .isa = choose.isa()};
  const bool spoiled = choose.one_in(4);
  if (spoiled) spoil_attention(choose, made, call);

  const bool accepted = succeeds([&] { tilefold::attention(call, made.options, context); });
  require(accepted != spoiled, "that just the spoiled calls are refused");
  require(accepted ? made.out.gaps_untouched() : made.out.untouched(), "no stray writes");
  if (!accepted || sizes.queries == 0) return;
  const std::string error = reference::check_attention(call, made.options);
  require(error.empty(), error);
  const std::string difference =
      made.compare_alone(choose.below(sizes.key_heads * sizes.group), choose.below(sizes.queries));
  require(difference.empty(), difference);
}

}  // namespace tilefold::fuzz
