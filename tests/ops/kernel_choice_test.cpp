// Which kernel a call takes. Results cannot tell, because every route gives the same bits.
#include <cmath>
#include <set>

#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

/// Expects one route for all of a call, on every instruction set. amx_test.cpp has those of AMX.
void expect_route(const Trial& trial, const std::string& route) {
  on_every_isa([&](Context context) {
    if (context.isa == Isa::amx && trial.spec.m > 12) return;
    const bool on_amx = context.isa == Isa::amx && trial.spec.borrowed && route == "bfloat16";
    std::set<std::string> taken;
    context.threads = 1;
    context.trace = [&](const TraceEvent& event) {
      if (std::string(event.phase) != "multiply") return;
      taken.insert(std::string(event.kernel) + (event.stepwise ? ", stepwise" : "") +
                   (event.expanded ? ", expanded" : ""));
    };
    trial.run(context);
    // The portable instruction set has no tile for scaled weights that are not expanded.
    const bool copied = context.isa == Isa::portable && route == "scaled, stepwise";
    EXPECT_EQ(taken, std::set{on_amx ? "amx" : route + (copied ? ", expanded" : "")})
        << trial.describe();
  });
}

/// Whether any work item of a call on one thread has this flag.
bool reports(const Trial& trial, Context context, bool TraceEvent::*flag) {
  std::atomic<bool> found = false;
  context.trace = [&](const TraceEvent& event) { found = found || event.*flag; };
  context.threads = 1;
  trial.run(context);
  return found;
}

Trial trial_of(const Pairing& pairing, std::int64_t m, Texture texture = Texture::normal) {
  return Trial({.pairing = pairing, .m = m, .k = 512, .texture = texture});
}

TEST(KernelChoice, Int8HasOneSum) {
  for (const std::int64_t m : {1, 48}) {
    expect_route(trial_of(w8a8, m), "int8");
    expect_route(trial_of(precise_int8, m), "int8");
  }
}

TEST(KernelChoice, OnlyMassiveValuesTakeARowOffItsOneScale) {
  Random random(1);
  const Tensor w = random_tensor(random, Format::int8, {32, 2048}, Texture::normal);
  expect_route(Trial(rows_with_massive_values(random, {3, 2048}, 2, 500), w), "int8");
  expect_route(Trial(rows_with_massive_values(random, {3, 2048}, 2, 1e4), w), "int8, stepwise");
  Tensor sparse(Format::float32, {1, 2048});
  for (std::int64_t k = 0; k < 2048; k += 50) reference::set_element(sparse, 0, k, random.normal());
  expect_route(Trial(sparse, w), "int8");
}

// Only AVX2 without VNNI has pairs that could saturate.
TEST(KernelChoice, RowsThatFillTheirRangeAreWidenedOnAvx2) {
  const Pairing pairings[] = {w8a8, {{Format::int8}, {Format::int8, 128}}};
  for (const Pairing& pairing : pairings) {
    for (const Texture texture : {Texture::student, Texture::close_scales}) {
      for (const std::int64_t m : {1, 2, 3, 4, 5, 48}) {
        const Trial trial = trial_of(pairing, m, texture);
        trial.check();
        on_every_isa([&](const Context& context) {
          EXPECT_EQ(reports(trial, context, &TraceEvent::widened),
                    context.isa == Isa::avx2 && texture == Texture::close_scales)
              << trial.describe();
        });
      }
    }
  }
}

TEST(KernelChoice, Mxfp4Folds) {
  for (const Pairing& pairing : {w4a4, precise_mxfp4}) {
    for (const Texture texture : {Texture::normal, Texture::close_scales}) {
      expect_route(trial_of(pairing, 1, texture), "mx");
      expect_route(trial_of(pairing, 48, texture), "mx, expanded");
    }
  }
}

TEST(KernelChoice, ScalesThatLieFarApartDoNotFold) {
  expect_route(trial_of(precise_mxfp4, 1, Texture::far_scales), "mx, stepwise");
  expect_route(trial_of({{Format::int8, 16}, {Format::mxfp4}}, 1, Texture::far_scales),
               "mx, stepwise");
  Trial trial = trial_of(precise_mxfp4, 1);
  trial.packed = pack(trial.w, {}, {.tuning = {.fold = false}});
  expect_route(trial, "mx, stepwise");
}

TEST(KernelChoice, BlocksAndGroupsAreScaledInTheTile) {
  std::vector<Pairing> pairings = {{{Format::int8, 32}, {Format::int8}},
                                   {{Format::int8, 64}, {Format::q8_0}},
                                   {{Format::mxfp4}, {Format::ggml_mxfp4}},
                                   {{}, {Format::nvfp4}},
                                   {{Format::int8}, {Format::q4_k}}};
  for (const std::int64_t group : {16, 32, 64, 128, 256}) {
    pairings.push_back({{}, {Format::int8, group}});
  }
  for (const Format format : block_formats()) {
    if (format != Format::f8_e4m3) pairings.push_back({{}, {format}});
  }
  for (const Format format : {Format::int4, Format::uint4}) {
    for (const std::int64_t group : {0, 32, 96, 128}) pairings.push_back({{}, {format, group}});
  }
  for (const Pairing& pairing : pairings) {
    expect_route(trial_of(pairing, 1), "scaled, stepwise");
    expect_route(trial_of(pairing, 12), "scaled, stepwise, expanded");
  }
}

TEST(KernelChoice, FewRowsReadScaledWeightsDirectly) {
  using enum Format;
  for (const Format format : {q4_k, q5_k, q6_k, q8_0, iq4_xs, int4, nvfp4}) {
    for (const std::int64_t m : {2, 3}) {
      const Trial trial = trial_of({{}, {format}}, m);
      trial.check();
      on_every_isa([&](const Context& context) {
        EXPECT_EQ(reports(trial, context, &TraceEvent::expanded),
                  context.isa == Isa::portable || (context.isa == Isa::neon && m == 3))
            << trial.describe();
      });
    }
  }
}

TEST(KernelChoice, FewRowsReadFp8AsItIsPacked) {
  for (const Format format : {Format::mxfp8_e4m3, Format::mxfp8_e5m2, Format::fp8_e4m3}) {
    expect_route(trial_of({{}, {format}}, 4), "bfloat16");
  }
  expect_route(trial_of({{}, {Format::fp8_e4m3, 128}}, 1), "bfloat16, stepwise");
  expect_route(trial_of({{}, {Format::fp8_e4m3, 128}}, 60), "bfloat16, stepwise, expanded");
}

// One activation is not zero, so each result is a single product, which the tolerance tells from
// that of any other code.
TEST(KernelChoice, EveryFp8CodeHasItsValuePackedAndExpanded) {
  for (const Format format : {Format::mxfp8_e4m3, Format::mxfp8_e5m2, Format::fp8_e4m3}) {
    for (const int scale : {17, 127, 238}) {
      Tensor w = constant_tensor(format, {256, 32}, 1);
      auto* const codes = static_cast<std::uint8_t*>(w.view().data);
      for (std::int64_t i = 0; i < 256 * 32; ++i) {
        const auto code = std::uint8_t(i / 32 + i % 32);
        codes[i] = std::isfinite(reference::decode(format, code)) ? code : 0;
        if (is_mx(format)) reference::set_scale_code(w, i / 32, 0, scale);
      }
      for (const std::int64_t m : {4, 60}) {
        Tensor a = constant_tensor(Format::float32, {m, 32}, 0);
        for (std::int64_t row = 0; row < m; ++row) reference::set_element(a, row, row % 32, 1);
        const Trial trial(a, w);
        expect_route(trial, m == 4 ? "bfloat16" : "bfloat16, expanded");
        trial.check();
      }
    }
  }
}

TEST(KernelChoice, OtherGroupsAreSummedOneByOne) {
  expect_route(trial_of({{}, {Format::int8, 48}}, 4), "int8, stepwise");
}

TEST(KernelChoice, Floats) {
  expect_route(trial_of({{}, {Format::float32}}, 4), "float32");
  expect_route(trial_of({{}, {Format::mxfp8_e4m3}}, 60), "bfloat16, expanded");
  expect_route(trial_of({{}, {Format::q4_k}, InputFormat::bfloat16}, 4), "float32, expanded");
  expect_route(Trial({.pairing = {{}, {Format::bfloat16}}, .m = 12, .borrowed = true}), "bfloat16");
  expect_route(Trial({.pairing = {{}, {Format::float16}}, .borrowed = true}), "float32");
  expect_route(trial_of({{}, {Format::f8_e4m3}}, 4), "float32, expanded");
}

}  // namespace
}  // namespace tilefold::test
