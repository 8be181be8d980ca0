#include <iostream>

#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

TEST(Runtime, NamesParseBack) {
  for (const Operand& x : all_operands()) EXPECT_EQ(parse_format(to_string(x.format)), x.format);
  for (const auto x : supported_isas()) EXPECT_EQ(parse_isa(to_string(x)), x);
  for (const auto x : gated_layouts) EXPECT_EQ(parse_gated(to_string(x)), x);
  for (const auto x : scale_rules) EXPECT_EQ(parse_scale_rule(to_string(x)), x);
  for (const auto x : activation_kinds) EXPECT_EQ(parse_activation(to_string(x)), x);
  for (const auto x : input_formats) EXPECT_EQ(parse_input_format(to_string(x)), x);
  EXPECT_EQ(to_string(ActivationKind::swiglu_clamped), "swiglu_clamped");
  EXPECT_EQ(to_string(Shape{4, 2880}), "[4, 2880]");
}

TEST(Runtime, TheInstructionSetCanBeForced) {
  const Isa usual = isa();
  const Trial trial({.pairing = {{}, {Format::bfloat16}}});
  EXPECT_EQ(supported_isas().front(), Isa::portable);
  on_every_isa([&](const Context& context) {
    std::cout << "This run covers " << to_string(*context.isa) << '\n';
    set_isa(*context.isa);
    EXPECT_EQ(isa(), context.isa);
    EXPECT_TRUE(same(trial.run(context), trial.run()));
  });
  set_isa(usual);
}

TEST(Runtime, TheThreadCountCanBeSetAndRestored) {
  const int usual = threads();
  set_threads(usual + 3);
  EXPECT_EQ(threads(), usual + 3);
  set_threads(0);
  EXPECT_EQ(threads(), usual);
}

}  // namespace
}  // namespace tilefold::test
