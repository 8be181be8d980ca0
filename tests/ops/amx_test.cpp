// The AMX kernel, on the model of its instructions and on the processor's own if it has them.
#include <set>

#include "tests/ops/amx_model.hpp"
#include "tests/ops/common.hpp"

#if defined(__x86_64__) && defined(__linux__)
#include <csignal>
#endif

namespace tilefold::test {
namespace {

using Routes = std::set<std::string>;

bool processor_has_amx() { return supported_isas().back() == Isa::amx; }

void on_every_unit(const std::function<void()>& body) {
  if (processor_has_amx()) {
    SCOPED_TRACE("on the processor");
    body();
  }
  SCOPED_TRACE("on the model");
  const AmxModel model;
  body();
}

/// A context whose calls run on this thread, and add their kernels to `routes`.
Context traced(Routes& routes, Context context = {.threads = 1}) {
  context.isa = Isa::amx;
  context.trace = [&routes](const TraceEvent& event) {
    if (std::string(event.phase) != "multiply") return;
    routes.insert(std::string(event.kernel) + (event.widened ? ", widened" : ""));
  };
  return context;
}

/// Compares with the reference, and returns the routes that gave the result.
Routes check_amx(const Trial& trial, const Context& base = {.threads = 1}) {
  SCOPED_TRACE(trial.describe());
  const reference::Expected want =
      trial.expected(trial.spec.out.format == Format::int32 ? Stage::sum : Stage::residual);
  Routes routes;
  on_every_unit([&] {
    const Routes before = std::exchange(routes, {});
    EXPECT_TRUE(same(want, trial.run(traced(routes, base)), trial.spec.rule));
    EXPECT_TRUE(before.empty() || before == routes);
  });
  return routes;
}

bool took_amx(const Routes& routes) {
  return routes.contains("amx") || routes.contains("amx, widened");
}

const detail::AmxTable& unit() { return *detail::find_kernels(Isa::amx)->amx; }

detail::AmxConfig current_config() {
  const detail::AmxConfig config = unit().acquire();
  unit().release(config);
  return config;
}

constexpr std::array folding_pairings = {
    w8a8,
    w4a4,
    precise_int8,
    precise_mxfp4,
    Pairing{{Format::bfloat16}, {Format::mxfp4}, InputFormat::per_token},
    Pairing{{Format::float16}, {Format::int8}, InputFormat::mxfp4}};

TEST(Amx, EveryHeightAndEveryEndOfK) {
  std::cout << "This run covers the model" << (processor_has_amx() ? " and AMX\n" : " alone\n");
  Random random(1);
  for (std::int64_t m = 13; m <= 66; ++m) {
    const Pairing& pairing = folding_pairings[m % folding_pairings.size()];
    // A last block of only a few values can be so small that its row does not fold.
    const bool folds =
        is_mx(pairing.a.format) || is_mx(pairing.w.format) || pairing.input == InputFormat::mxfp4;
    const Trial trial(
        {.pairing = pairing,
         .m = m,
         .n = random.between(1, 40),
         .k = random.between(1, 200) | (folds ? 16 : 0),
         .texture = is_float(pairing.a.format) ? Texture::normal : Texture::close_scales});
    EXPECT_EQ(check_amx(trial).begin()->substr(0, 3), "amx") << trial.describe();
  }
}

TEST(Amx, SumsGoOnThroughSeveralChunksAndRowBlocks) {
  for (const Pairing& pairing : folding_pairings) {
    EXPECT_TRUE(took_amx(check_amx(
        Trial({.pairing = pairing, .m = 35, .n = 33, .k = 2411, .texture = Texture::student}))));
  }
  EXPECT_TRUE(took_amx(check_amx(Trial({.pairing = precise_int8, .m = 300, .n = 9, .k = 70}))));
}

TEST(Amx, SumsAreExactAtTheLargestK) {
  const Trial trial(constant_tensor(Format::int8, {13, max_k}, -128),
                    constant_tensor(Format::int8, {1, max_k}, 127), {.out = {Format::int32}});
  on_every_unit([&] {
    Routes routes;
    EXPECT_EQ(reference::value_at(trial.run(traced(routes)), 12, 0), -128 * 127 * max_k);
    EXPECT_EQ(routes, Routes{"amx"});
  });
}

TEST(Amx, FewHighDigitsAreSparseAndManyAreASecondTile) {
  for (const Format format : {Format::int8, Format::mxfp4}) {
    Random random(2);
    const Tensor w = random_tensor(random, format, {40, 1300}, Texture::close_scales);
    Tensor x = random_tensor(random, Format::float32, {50, 1300}, Texture::normal);
    EXPECT_EQ(check_amx(Trial(x, w)), Routes{"amx"});
    // The second tile of the four, so that the others change partners.
    for (std::int64_t row = 16; row < 32; ++row) {
      for (std::int64_t k = row; k < 300; ++k) reference::set_element(x, row, k, k % 3 ? 90 : -70);
    }
    EXPECT_EQ(check_amx(Trial(x, w)), Routes{"amx, widened"});
  }
}

TEST(Amx, CorrectionsJoinTheSums) {
  Random random(3);
  Tensor w = random_tensor(random, Format::mxfp4, {64, 1500}, Texture::normal);
  for (const std::int64_t row : {0, 7, 19, 31, 40}) {
    reference::set_scale_code(w, row, row, reference::scale_code_at(w, row, row) + 5);
  }
  for (const Split split : {Split::none, Split::along_k}) {
    const Trial trial(random_tensor(random, Format::float32, {37, 1500}, Texture::student), w,
                      {.split = split, .list = {230, 0, 3, 1200}});
    ASSERT_TRUE(trial.packed.internals().has_corrections);
    EXPECT_TRUE(took_amx(check_amx(trial)));
  }
}

TEST(Amx, TheVectorKernelsTakeTheRest) {
  const auto routes = [](const Pairing& pairing, std::int64_t m, Texture texture) {
    return check_amx(Trial({.pairing = pairing, .m = m, .n = 8, .k = 256, .texture = texture}));
  };
  EXPECT_EQ(routes(w8a8, 12, Texture::normal), Routes{"int8"});
  EXPECT_EQ(routes(precise_mxfp4, 12, Texture::normal), Routes{"mx"});
  EXPECT_EQ(routes(precise_mxfp4, 20, Texture::far_scales), Routes{"mx"});
  EXPECT_EQ(routes({{Format::mxfp4}, {Format::int8}}, 20, Texture::far_scales), Routes{"mx"});
  EXPECT_EQ(routes({{}, {Format::q8_0}}, 12, Texture::normal), Routes{"scaled"});
  EXPECT_EQ(routes({{}, {Format::q6_k}}, 20, Texture::normal), Routes{"scaled"});
  EXPECT_EQ(check_amx(Trial({.m = 30, .split = Split::along_m, .list = {3, 27}})),
            (Routes{"int8", "amx"}));
}

TEST(Amx, StepsOf32WithEveryKindOfScale) {
  const Operand operands[] = {{Format::q4_k},       {Format::q8_0},    {Format::q5_0},
                              {Format::ggml_mxfp4}, {Format::iq3_s},   {Format::int4, 128},
                              {Format::uint4, 32},  {Format::int8, 64}};
  for (const Operand& w : operands) {
    const std::int64_t k = traits(w.format).block_values == 256 ? 768 : 672;
    for (const std::int64_t m : {13, 17, 24, 43}) {
      const Case spec = {.pairing = {{}, w}, .m = m, .n = 35, .k = k, .texture = Texture::hostile};
      EXPECT_EQ(check_amx(Trial(spec)), Routes{"amx"});
    }
    const Trial slices({.pairing = {{}, w},
                        .m = 18,
                        .n = 33,
                        .k = k,
                        .texture = Texture::hostile,
                        .split = Split::along_k,
                        .list = {5, 290, 301}});
    EXPECT_EQ(check_amx(slices), Routes{"amx"});
  }
}

TEST(Amx, RandomCalls) {
  TestExecutor executor(3, Order::reversed);
  int taken = 0;
  for (std::uint64_t seed = 0; seed < 80 && !HasFailure(); ++seed) {
    Random random(seed);
    Case spec{.pairing = random.pick(folding_pairings),
              .m = random.between(26, 70),
              .n = 2 * random.between(1, 50),
              .k = random.between(0, 300),
              .texture = random.pick({Texture::mixed, Texture::hostile, Texture::rare_scales,
                                      Texture::outlier_columns, Texture::zero_blocks}),
              .split = random.pick({Split::none, Split::along_m, Split::along_k}),
              .gated = random.pick(gated_layouts),
              .bias = Format::float32,
              .activation = random.pick(activation_kinds),
              .out = random.pick(all_operands()),
              .layout = random.pick(all_layouts),
              .seed = seed};
    const std::int64_t total = spec.split == Split::along_m ? spec.m : spec.k;
    const std::int64_t first = random.between(0, total);
    spec.list = {first, total - first};
    Context context = {.threads = random.pick({1, 3}), .executor = &executor};
    for (const auto option : tuning_switches) context.tuning.*option = !random.one_in(5);
    taken += took_amx(check_amx(Trial(spec), context)) ? 1 : 0;
  }
  EXPECT_GE(taken, 40) << "the others do not fold, and test the way back to the vector kernels";
}

TEST(Amx, ExpertLayersHaveTheSameBitsOnSeveralThreads) {
  for (const Format format : {Format::int8, Format::mxfp4}) {
    Layer layer({.gate_up = {format}, .tokens = 70, .hidden = 256, .intermediate = 96});
    const Array want = layer.run({.isa = Isa::portable});
    const View both = layer.gate_up;
    for (const bool joined : {false, true}) {
      if (joined) {
        layer.experts = Experts(join(pack(both.rows(0, 96)), pack(both.rows(96, 96))),
                                pack(layer.down), layer.options());
      }
      on_every_unit([&] {
        std::atomic<int> events = 0;
        const auto count = [&](const TraceEvent& event) {
          events += std::string(event.kernel) == "amx" ? 1 : 0;
        };
        EXPECT_TRUE(same(want, layer.run({.threads = 2, .isa = Isa::amx, .trace = count})));
        EXPECT_GT(events, 0);
      });
    }
  }
}

TEST(Amx, StepsAndTheCallerFindTheRegistersAsTheyWere) {
  Trial trial({.m = 40});
  on_every_unit([&] {
    ASSERT_TRUE(unit().is_permitted());
    const detail::AmxConfig hosts = {.palette = 1, .row_bytes = {32, 64}, .rows = {8, 3}};
    for (const detail::AmxConfig& config : {hosts, detail::AmxConfig{}}) {
      int looks = 0;
      const auto look = [&] {
        const detail::AmxConfig now = current_config();
        EXPECT_TRUE(now.palette == config.palette && now.rows == config.rows &&
                    now.row_bytes == config.row_bytes);
        ++looks;
      };
      const Step step = {Stage::sum, [&](const Tile&) { look(); }};
      trial.options.steps = {&step, 1};
      unit().release(config);
      Routes routes;
      trial.run(traced(routes));
      look();
      EXPECT_EQ(routes, Routes{"amx"});
      EXPECT_GT(looks, 1);
    }
  });
}

TEST(Amx, NothingAsksForPermissionBeforeManyRowsCome) {
  const AmxModel model;
  Routes routes;
  EXPECT_EQ(supported_isas().back(), Isa::amx);
  Trial({.m = 40}).workspace_size(traced(routes));
  Trial({.m = 12}).run(traced(routes));
  Trial({.m = 24, .split = Split::along_m, .list = {12, 12}}).run(traced(routes));
  Trial({.m = 40}).run({.isa = Isa::portable});
  EXPECT_EQ(AmxModel::requests, 0);
  Trial({.m = 13}).run(traced(routes));
  EXPECT_GT(AmxModel::requests, 0);
}

/// Whether calls that suit AMX did without it, and were right.
bool falls_back() {
  Routes routes;
  for (const Pairing& pairing : {precise_int8, precise_mxfp4, Pairing{{}, {Format::q4_1}},
                                 Pairing{{}, {Format::bfloat16}}}) {
    const Trial trial({.pairing = pairing,
                       .m = 40,
                       .k = 320,
                       .texture = Texture::normal,
                       .borrowed = is_float(pairing.w.format)});
    if (!same(trial.expected(), trial.run(traced(routes)))) return false;
  }
  return routes == Routes{"int8", "mx", "scaled", "bfloat16"};
}

TEST(Amx, DeniedPermissionLeavesTheVectorKernels) {
#if defined(__x86_64__) && defined(__linux__)
  if (processor_has_amx()) {
    // In a new process, where nothing has asked yet, with a signal stack too small for AMX.
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    static std::array<char, 8192> memory;
    const stack_t stack = {.ss_sp = memory.data(), .ss_flags = 0, .ss_size = memory.size()};
    EXPECT_EXIT(std::_Exit(sigaltstack(&stack, nullptr) == 0 && falls_back() ? 0 : 1),
                ::testing::ExitedWithCode(0), "");
  }
#endif
  const AmxModel model;
  AmxModel::grants = false;
  EXPECT_TRUE(falls_back());
  EXPECT_GT(AmxModel::requests, 0);
}

// Programs of 0.2.0 size a workspace for their largest batch on the default instruction set.
TEST(Amx, AWorkspaceServesFewerRowsAndThePortableSet) {
  on_every_unit([] {
    for (const Pairing& pairing : folding_pairings) {
      const Trial trial({.pairing = pairing, .n = 64, .k = 512});
      const auto size = [&](std::int64_t m, Isa isa) {
        return workspace_size(View(pairing.a.format, {m, 512}, nullptr), trial.packed,
                              View(Format::int8, {m, 64}, nullptr), trial.options,
                              {.threads = 1, .isa = isa});
      };
      for (std::int64_t m = 13; m < 600; m += m < 40 ? 1 : 37) {
        EXPECT_GE(size(m, Isa::amx), size(m - 1, Isa::amx)) << m;
        EXPECT_GE(size(m, Isa::amx), size(m, Isa::portable)) << m;
      }
    }
  });
}

}  // namespace
}  // namespace tilefold::test
