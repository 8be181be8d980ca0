#include <stdexcept>

#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

void for_each_result(const Tile& tile,
                     const std::function<void(float&, std::int64_t, std::int64_t)>& visit) {
  for (std::int64_t r = 0; r < tile.rows; ++r) {
    for (std::int64_t c = 0; c < tile.columns; ++c) {
      visit(tile.at(r, c), tile.first_row + r, tile.first_column + c);
    }
  }
}

Context with_schedule(RowSchedule schedule, int threads) {
  return {.threads = threads, .tuning = {.row_schedule = schedule}};
}

TEST(Epilogue, EveryActivationInEveryGatedLayout) {
  for (const Pairing& pairing : {w8a8, precise_mxfp4, Pairing{{}, {Format::bfloat16}}}) {
    for (const ActivationKind kind : activation_kinds) {
      for (const Gated gated : gated_layouts) {
        for (const std::int64_t n : {2, 64, 106}) {
          check({.pairing = pairing,
                 .n = n,
                 .k = 40,
                 .gated = gated,
                 .bias = Format::float32,
                 .activation = kind,
                 .residual = Format::float32});
        }
      }
    }
  }
}

TEST(Epilogue, GatedLayoutsGiveTheSameBits) {
  for (const Pairing& pairing : main_pairings()) {
    Trial trial({.pairing = pairing, .m = 14, .n = 310, .activation = ActivationKind::swiglu});
    const Array undeclared = trial.check();
    trial.packed = pack(trial.w, {Gated::halves});
    EXPECT_TRUE(same(undeclared, trial.run())) << trial.describe();

    const Array interleaved(trial.w.view());
    for (std::int64_t n = 0; n < 310; ++n) {
      reference::copy(trial.w.view().rows(n / 2 + n % 2 * 155, 1), interleaved.view().rows(n, 1));
    }
    trial.packed = pack(interleaved, {Gated::interleaved});
    EXPECT_TRUE(same(undeclared, trial.run())) << trial.describe();
  }
}

TEST(Epilogue, ActivationsKeepTheirBoundOverTheWholeRange) {
  // With K = 0 the activation sees the bias, so its input is exact.
  Random random(1);
  std::vector<float> x = {0, 1, NAN, 1, 1, NAN, HUGE_VALF, 1, -HUGE_VALF, 1, 7, 7, 8, -8};
  for (int i = -6000; i < 6000; ++i) x.insert(x.end(), {i / 401.0F, 4 * random.normal()});
  for (int i = -149 * 4; i < 128 * 4; ++i) {
    x.insert(x.end(), {std::exp2(i / 4.0F), 0.75F, -std::exp2(i / 4.0F), 0.75F});
  }
  std::vector<Activation> activations(activation_kinds.begin(), activation_kinds.end());
  activations.emplace_back(ActivationKind::swiglu_clamped, 0.6F, 2.5F);
  activations.emplace_back(ActivationKind::swiglu_clamped, 1.0F, HUGE_VALF);
  for (const Activation& activation : activations) {
    Trial trial({.m = 1,
                 .n = std::ssize(x),
                 .k = 0,
                 .texture = Texture::normal,
                 .gated = Gated::interleaved,
                 .activation = activation});
    trial.options.bias = View(x.data(), {std::ssize(x)});
    trial.check();
  }
}

TEST(Epilogue, EveryBiasResidualAndOutputFormat) {
  for (const Operand& out : all_operands()) {
    for (const Format addend : float_formats) {
      for (const Layout layout : all_layouts) {
        check({.n = 67,
               .k = 9,
               .bias = addend,
               .residual = addend,
               .out = out,
               .out_layout = layout});
      }
    }
  }
}

TEST(Epilogue, AnInt32BiasJoinsTheSumWithoutWrapping) {
  for (const Pairing& pairing : {w8a8, Pairing{{}, {Format::int8}, InputFormat::per_token}}) {
    for (const Format out : {Format::int32, Format::float32, Format::bfloat16, Format::int8}) {
      for (const Gated gated : gated_layouts) {
        check({.pairing = pairing,
               .m = 15,
               .split = Split::along_m,
               .list = {1, 14},
               .gated = gated,
               .bias = Format::int32,
               .bias_per_group = true,
               .out = {out},
               .out_layout = gated == Gated::none ? Layout::contiguous : Layout::spread});
      }
    }
  }
}

TEST(Epilogue, TheOutputMayBeTheResidual) {
  for (const Format format : float_formats) {
    for (const Gated gated : gated_layouts) {
      Trial trial({.m = 30,
                   .n = 200,
                   .gated = gated,
                   .activation = ActivationKind::swiglu,
                   .residual = format,
                   .out = {format}});
      const Array want = trial.run();
      const Array both(*trial.options.residual);
      trial.options.residual = both.view();
      trial.call(both);
      EXPECT_TRUE(same(want, both)) << trial.describe();
    }
  }
}

TEST(Requantize, BothSchedulesInEveryFormat) {
  Random random(2);
  std::vector<Operand> outputs = all_operands();
  outputs.insert(outputs.end(), {{Format::int8, 7}, {Format::int8, 100}});
  for (const Operand& out : outputs) {
    for (const Gated gated : gated_layouts) {
      const Trial trial({.pairing = random.pick(main_pairings()),
                         .m = 31,
                         .n = 402,
                         .k = 40,
                         .split = Split::along_m,
                         .list = {1, 27, 0, 2},
                         .gated = gated,
                         .activation = random.pick({ActivationKind::none, ActivationKind::swiglu}),
                         .out = out,
                         .rule = random.pick(scale_rules)});
      const Array by_rows = trial.check(with_schedule(RowSchedule::row_blocks, 3));
      EXPECT_TRUE(same(by_rows, trial.run(with_schedule(RowSchedule::split_columns, 3))))
          << trial.describe();
    }
  }
}

TEST(Requantize, TheMaximumMayLieInAnyTile) {
  for (const std::int64_t column : {0, 700, 1500}) {
    Trial trial({.m = 3, .n = 1501, .k = 8, .texture = Texture::normal, .out = {Format::int8}});
    std::vector<float> bias(1501);
    bias[column] = -1000;
    trial.options.bias = View(bias.data(), {1501});
    for (const RowSchedule schedule : row_schedules) {
      const Array out = trial.check(with_schedule(schedule, 3));
      EXPECT_NEAR(reference::scale_at(out, 2, 0), 1000 / 127.0, 0.2);
    }
  }
}

TEST(Requantize, AWorkspaceKeepsNoStaleMaxima) {
  Trial trial({.m = 6,
               .n = 900,
               .k = 8,
               .split = Split::along_m,
               .list = {0, 0, 0},
               .out = {Format::int8}});
  for (const RowSchedule schedule : row_schedules) {
    Context context = with_schedule(schedule, 8);
    const Guarded workspace(trial.workspace_size(context));
    context.workspace = workspace.bytes();
    for (const auto& counts :
         {std::vector<std::int64_t>{2, 2, 2}, {0, 6, 0}, {1, 0, 1}, {0, 0, 5}}) {
      trial.spec.list = counts;
      const Array out = trial.new_output();
      trial.call(out, context);
      EXPECT_TRUE(same(trial.expected(), out)) << trial.describe();
    }
  }
}

void check_taps(Trial trial) {
  SCOPED_TRACE(trial.describe());
  const Array untapped = trial.run();
  std::vector<Array> copies;
  std::vector<Step> steps;
  for (const Stage stage : stages) {
    copies.emplace_back(Format::float32, trial.shape_after(stage), 0, trial.spec.layout);
    steps.insert(steps.begin(), tap(stage, copies.back()));  // the list's order must not matter
  }
  trial.options.steps = steps;
  EXPECT_TRUE(same(untapped, trial.run()));
  for (std::size_t i = 0; i < stages.size(); ++i) {
    EXPECT_TRUE(same(trial.expected(stages[i]), copies[i])) << "stage " << i;
    EXPECT_TRUE(copies[i].gaps_untouched());
  }
}

TEST(Steps, TapsSeeEveryStage) {
  Random random(3);
  for (const Pairing& pairing : main_pairings()) {
    for (const Gated gated : gated_layouts) {
      for (const Split split : {Split::none, Split::along_m, Split::along_k}) {
        check_taps(Trial({.pairing = pairing,
                          .m = 15,
                          .n = 86,
                          .k = 47,
                          .split = split,
                          .list = {2, 0, 13},
                          .gated = gated,
                          .bias = Format::float32,
                          .activation = random.pick(activation_kinds),
                          .residual = Format::float32,
                          .out = random.pick(all_operands()),
                          .layout = random.pick(all_layouts)}));
      }
    }
  }
  check_taps(Trial(Case{}));
  check_taps(Trial({.bias = Format::int32}));
}

TEST(Steps, SeeEachResultOnceAndKnowItsExpert) {
  for (const Gated gated : gated_layouts) {
    for (const Stage stage : stages) {
      Trial trial({.m = 240,
                   .n = 150,
                   .k = 8,
                   .split = Split::along_m,
                   .list = {7, 0, 233},
                   .gated = gated,
                   .activation = ActivationKind::geglu,
                   .out = {Format::int8}});
      const std::int64_t columns = trial.shape_after(stage).columns;
      std::vector<std::atomic<int>> visits(240 * columns);
      const Step count{stage, [&](const Tile& tile) {
                         for_each_result(tile, [&](float&, std::int64_t m, std::int64_t n) {
                           visits.at(m * columns + n) += tile.group == (m < 7 ? 0 : 2) ? 1 : 100;
                         });
                       }};
      trial.options.steps = {&count, 1};
      trial.run({.threads = 3});
      EXPECT_EQ(std::count(visits.begin(), visits.end(), 1), std::ssize(visits))
          << trial.describe() << ", stage " << static_cast<int>(stage);
    }
  }
}

TEST(Steps, ChangeTheResultInTheOrderGiven) {
  const auto replace = [](const Tile& tile) {
    for_each_result(tile, [](float& x, std::int64_t m, std::int64_t n) { x = m * 100 + n; });
  };
  const auto negate = [](const Tile& tile) {
    for_each_result(tile, [](float& x, std::int64_t, std::int64_t) { x = -x; });
  };
  std::vector<float> want;
  for (int row = 0; row < 5; ++row) {
    for (int column = 0; column < 70; ++column) want.push_back(-float(row * 100 + column));
  }
  for (const Stage stage : stages) {
    for (const Gated gated : gated_layouts) {
      // These operands have no per-row scales, so no later stage changes a value.
      Trial trial({.pairing = w4a4, .gated = gated, .out = {Format::int8}});
      const std::array<Step, 2> steps = {Step{stage, replace}, Step{stage, negate}};
      trial.options.steps = steps;
      EXPECT_TRUE(same(reference::quantize(View(want.data(), {5, 70}), Format::int8), trial.run()));
    }
  }
}

TEST(Steps, AnExceptionReachesTheCaller) {
  Trial trial({.m = 240, .n = 300, .k = 64, .out = {Format::int8}});
  const Array want = trial.run();
  for (const Stage stage : stages) {
    const Step thrower{stage, [](const Tile& tile) {
                         if (tile.first_row + tile.rows > 100) throw std::range_error("mine");
                       }};
    TestExecutor executor(3, Order::fresh_threads);
    for (const Context& context :
         {Context{.threads = 1}, {.threads = 4}, {.executor = &executor}}) {
      const Array out = trial.new_output();
      trial.options.steps = {&thrower, 1};
      EXPECT_THROW(trial.call(out, context), std::range_error);
      trial.options.steps = {};
      trial.call(out, context);
      EXPECT_TRUE(same(want, out));
    }
  }
}

TEST(Steps, MayCallTheLibrary) {
  // The inner call needs the larger workspace, and must not take the outer call's.
  const Trial inner({.pairing = precise_mxfp4, .m = 40, .k = 900, .out = {Format::int8}});
  Trial outer({.pairing = precise_int8, .m = 30, .n = 130, .out = {Format::int8}});
  const Array inner_want = inner.run();
  const Array outer_want = outer.run();
  const Step nested{Stage::bias, [&](const Tile&) {
                      const Array out = inner.new_output();
                      inner.call(out);
                      EXPECT_TRUE(same(inner_want, out));
                    }};
  outer.options.steps = {&nested, 1};
  for (const int threads : {1, 3}) {
    release_workspace();
    const Array out = outer.new_output();
    outer.call(out, {.threads = threads});
    EXPECT_TRUE(same(outer_want, out));
  }
}

}  // namespace
}  // namespace tilefold::test
