// Every operator against the reference and the CPU. Tests whose names end in Small are the ones
// that scripts/gpu-check repeats under compute-sanitizer.
#include <cmath>
#include <limits>

#include "reference/elements.hpp"
#include "reference/quantize.hpp"
#include "tests/cuda/harness.hpp"

namespace tilefold::test {
namespace {

using List = std::vector<std::int64_t>;

/// Few enough rows for the narrow kernel, and enough for two tiles of the wide one.
constexpr std::array row_counts = {3, 133};

TEST_F(Gpu, EveryPairingOfFormats) {
  std::uint64_t seed = 0;
  for (const Pairing& pairing : on_gpu(all_pairings())) {
    for (const std::int64_t m : {3, 67}) {
      check({.pairing = pairing,
             .m = m,
             .n = 19,
             .k = 75,
             .texture = Texture::hostile,
             .seed = ++seed});
    }
  }
}

TEST_F(Gpu, EachKernelSmall) {
  for (const Pairing& pairing : on_gpu(main_pairings())) {
    for (const std::int64_t m : row_counts) {
      check({.pairing = pairing, .m = m, .n = 20, .k = 160, .bias = Format::float32});
    }
  }
}

TEST_F(Gpu, SizesAroundTheTiles) {
  Random random(1);
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    check({.pairing = random.pick({w8a8, w4a4, precise_int8, precise_mxfp4}),
           .m = random.pick({0, 1, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129}),
           .n = random.pick({0, 1, 15, 16, 17, 127, 128, 129, 257}),
           .k = random.pick({0, 1, 31, 32, 33, 128, 129, 288}),
           .out = {random.pick(float_formats)},
           .seed = seed});
  }
  check({.m = 128 * 13 + 1, .n = 260, .k = 32});  // past one band of the sliding window
}

TEST_F(Gpu, Mxfp4IsExactHoweverItsScalesSpread) {
  for (const Texture texture :
       {Texture::student, Texture::outlier_columns, Texture::zero_blocks, Texture::rare_scales,
        Texture::close_scales, Texture::exact_scales, Texture::far_scales, Texture::any_scales}) {
    for (const Pairing& pairing : {w4a4, precise_mxfp4}) {
      for (const std::int64_t m : {11, 35}) {
        check({.pairing = pairing, .m = m, .n = 21, .k = 1191, .texture = texture});
      }
    }
  }
}

TEST_F(Gpu, TheLargestSumsDoNotOverflow) {
  for (const std::int64_t m : {1, 17}) {
    const Tensor a = constant_tensor(Format::int8, {m, max_k}, -128);
    check(Trial(a, constant_tensor(Format::int8, {2, max_k}, -128),
                {.bias = Format::int32, .out = {Format::int32}}));
  }
  // `precise` rows, whose two planes are joined in int32.
  check(Trial(constant_tensor(Format::float32, {17, max_k}, 1),
              constant_tensor(Format::int8, {4, max_k}, -128)));
  // One block far above the rest: the last that the fold takes, and the first that it does not.
  const Tensor a = constant_tensor(Format::int8, {1, 96}, -128);
  for (const int shift : {13, 14, 15, 16}) {
    Tensor w = constant_tensor(Format::mxfp4, {1, 96}, -6);
    reference::set_scale_code(w, 0, 1, 127 + shift);
    reference::set_scale_code(w, 0, 2, 127 + shift);
    check(Trial(a, w));
  }
}

TEST_F(Gpu, EpiloguesLayoutsAndGroups) {
  Random random(2);
  const std::vector<Pairing> pairings = on_gpu(main_pairings());
  const std::vector<Operand> outputs = on_gpu(all_operands());
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    Case spec{.pairing = random.pick(pairings),
              .m = random.one_in(3) ? 140 : 12,
              .n = 2 * random.between(1, 12),
              .k = random.pick({64, 77}),
              .split = random.pick({Split::none, Split::along_m, Split::along_k}),
              .gated = random.pick(gated_layouts),
              .bias_per_group = random.one_in(2),
              .activation = random.one_in(2) ? random.pick(activation_kinds) : ActivationKind::none,
              .out = random.one_in(2) ? random.pick(outputs) : Operand{},
              .rule = random.pick(scale_rules),
              .layout = random.pick(all_layouts),
              .out_layout = random.pick(all_layouts),
              .seed = seed};
    if (random.one_in(2)) spec.activation = {spec.activation.kind, 1.25F, 0.5F, 0.125F};
    if (random.one_in(2)) spec.bias = random.pick(float_formats);
    if (random.one_in(3)) spec.residual = random.pick(float_formats);
    if (spec.split != Split::none) {
      const std::int64_t total = spec.split == Split::along_m ? spec.m : spec.k;
      spec.list = {random.between(0, total / 2), random.between(0, total / 2)};
    }
    check(spec);
  }
}

TEST_F(Gpu, EveryUnrolledEpilogueSmall) {
  for (const Case& spec : unrolled_cases()) check(spec);
}

TEST_F(Gpu, EveryActivation) {
  for (int i = 0; to_string(ActivationKind(i)) != "invalid"; ++i) {
    check({.pairing = precise_int8, .texture = Texture::hostile, .activation = ActivationKind(i)});
  }
}

TEST_F(Gpu, RawSums) {
  for (const std::int64_t m : row_counts) {
    check({.m = m, .bias = Format::int32});
    check({.m = m, .split = Split::along_m, .list = {1, 1}, .out = {Format::int32}});
  }
  check({.split = Split::along_k,
         .list = {33, 0, 60},
         .bias = Format::int32,
         .out = {Format::int32}});
}

TEST_F(Gpu, GroupListsSmall) {
  const auto grouped = [](Pairing pairing, std::int64_t m, Groups::Kind kind, List list) {
    return Case{.pairing = pairing,
                .m = m,
                .n = 18,
                .k = 96,
                .split = Split::along_m,
                .list_kind = kind,
                .list = std::move(list),
                .experts = kind == Groups::Kind::pairs ? 3 : 0,
                .bias = Format::float32,
                .bias_per_group = true};
  };
  for (const Pairing& pairing : {w8a8, precise_mxfp4}) {
    for (const std::int64_t m : {40, 300}) {
      check(grouped(pairing, m, Groups::Kind::counts, {0, m - 9, 2}));
      check(grouped(pairing, m, Groups::Kind::counts, {0, 0, 0}));
      check(grouped(pairing, m, Groups::Kind::ends, {1, 1, m}));
      check(grouped(pairing, m, Groups::Kind::pairs, {2, 17, 0, 1, 2, m - 20, 1, 0, 0, 2}));
      check(grouped(pairing, m, Groups::Kind::pairs, {}));
    }
  }
}

TEST_F(Gpu, MoreGroupsThanThreads) {
  Random random(3);
  List counts(700);
  for (std::int64_t& count : counts) count = random.between(0, 2);
  check({.m = 800, .n = 3, .k = 32, .split = Split::along_m, .list = counts});
  check(LayerCase{.tokens = 300, .experts = 600, .hidden = 32, .intermediate = 2});
}

TEST_F(Gpu, ABadGroupListGivesNanAndSetsTheStatus) {
  constexpr std::int64_t huge = std::numeric_limits<std::int64_t>::max();
  using enum Groups::Kind;
  const std::vector<std::pair<Groups::Kind, List>> lists = {
      {counts, {100, 41}}, {counts, {-1, 5}},      {counts, {huge, huge}}, {ends, {5, 4}},
      {ends, {5, 141}},    {ends, {-huge - 1, 5}}, {pairs, {2, 1}},        {pairs, {-1, 1}}};
  for (const auto& [kind, list] : lists) {
    for (const Split split : {Split::along_m, Split::along_k}) {
      for (const Format format : {Format::float32, Format::bfloat16, Format::int8, Format::mxfp4}) {
        if (kind == pairs && split == Split::along_k) continue;
        Trial trial({.m = 140,
                     .n = 9,
                     .k = 140,
                     .split = split,
                     .list = {1, 1},
                     .bias = Format::float32,
                     .out = {format}});
        const auto [a, w, out, options] = problem(trial);
        (split == Split::along_m ? cuda::grouped_matmul : cuda::grouped_matmul_k)(
            a, w, {kind, upload(list)}, out, options, context());
        EXPECT_TRUE(is_all_nan(download(out, trial.new_output())));
        EXPECT_EQ(status(), cuda::Status::bad_groups);
        forget();
      }
    }
  }
}

TEST_F(Gpu, ARowDoesNotDependOnTheBatch) {
  for (const Pairing& pairing : on_gpu(main_pairings())) {
    const Trial batch({.pairing = pairing, .m = 140, .n = 10, .k = 200});
    const Array all = run(batch);
    const Trial alone(View(batch.a).rows(131, 1), batch.w, batch.spec);
    EXPECT_TRUE(same(View(all).rows(131, 1), run(alone))) << batch.describe();
    forget();
  }
}

TEST_F(Gpu, TheOutputMayBeTheResidual) {
  const Trial trial({.residual = Format::float32});
  auto [a, w, out, options] = problem(trial);
  out = upload(*trial.options.residual);
  options.residual = out;
  cuda::matmul(a, w, out, options, context());
  EXPECT_TRUE(same(trial.expected(), download(out, trial.new_output())));
}

TEST_F(Gpu, ListsOfProblems) {
  const std::array trials = {Trial({.m = 40}),
                             Trial({.pairing = precise_mxfp4, .out = {Format::int8}})};
  const std::array problems = {problem(trials[0]), problem(trials[1])};
  cuda::matmul(problems, context(cuda::workspace_size(problems)));
  for (int i = 0; i < 2; ++i) {
    EXPECT_TRUE(same(trials[i].expected(), download(problems[i].out, trials[i].new_output())));
  }
}

TEST_F(Gpu, QuantizersSmall) {
  Random random(4);
  std::vector<Operand> outputs = on_gpu(all_operands());
  for (const std::int64_t group : {1, 7, 257, 8195}) outputs.push_back({Format::int8, group});
  for (const auto [format, group] : outputs) {
    for (const Shape& shape : {Shape{0}, Shape{2, 9, 131}, Shape{2, 17001}}) {
      const Array x(random_tensor(random, random.pick(float_formats), shape, Texture::hostile),
                    random.pick(all_layouts));
      const Tensor smooth =
          random_tensor(random, Format::bfloat16, {shape.columns}, Texture::normal);
      QuantizeOptions options{random.pick(scale_rules)};
      if (random.one_in(2)) options.smooth_scales = smooth;
      const Tensor expected = reference::quantize(x, format, group, options);

      const Array q(format, shape, group, random.pick(all_layouts));
      const Array floats(Format::float32, shape, 0, random.pick(all_layouts));
      const MutableView device_q = upload(q);
      const MutableView device_floats = upload(floats);
      options.smooth_scales = upload_any(options.smooth_scales);
      cuda::quantize(upload(x), device_q, options, context());
      cuda::dequantize(device_q, device_floats, context());
      SCOPED_TRACE(std::string(to_string(format)) + to_string(shape) + std::to_string(group));
      if (shape.columns > 0) {
        EXPECT_TRUE(same(expected, download(device_q, q)));
        EXPECT_TRUE(same(reference::dequantize(expected), download(device_floats, floats)));
      }
      forget();
    }
  }
}

TEST_F(Gpu, RowsWithMassiveValuesHaveAScaleForEachBlock) {
  Random random(7);
  for (const Format format : {Format::int8, Format::mxfp4}) {
    const Tensor w = random_tensor(random, format, {9, 1101}, Texture::normal);
    for (const std::int64_t m : {3, 35}) {
      const Tensor x = rows_with_massive_values(random, {m, 1101}, 2, 1e5);
      check(Trial(x, w, {.bias = Format::float32}));
      check(Trial(x, w, {.split = Split::along_k, .list = {5, 70, 1020}}));
    }
  }
}

TEST_F(Gpu, PreciseRowsLongerThanSharedMemory) {
  check({.pairing = precise_int8, .m = 6, .n = 3, .k = 17001, .texture = Texture::hostile});
}

TEST_F(Gpu, RouteSmall) {
  Random random(5);
  for (const std::int64_t count : {5, 32, 130}) {
    for (const bool normalize : {false, true}) {
      Tensor logits = random_tensor(random, Format::bfloat16, {6, count}, Texture::normal);
      for (std::int64_t i = 0; i < count; ++i) {
        reference::set_element(logits, 0, i, i % 2 == 0 ? -0.0 : 0.0);
        reference::set_element(logits, 1, i, i == 3 ? -1 : -HUGE_VAL);
      }
      reference::set_element(logits, 2, 4, -NAN);
      const RouteOptions options{4, normalize};
      std::vector<std::int32_t> ids(24);
      std::vector<float> weights(24);
      const std::span device_ids = upload(ids);
      const std::span device_weights = upload(weights);
      route(logits, ids, weights, options);
      cuda::route(upload(logits.view()), device_ids, device_weights, options, context());
      EXPECT_EQ(download(device_ids), ids);
      const std::vector<float> got = download(device_weights);
      for (std::size_t i = 0; i < got.size(); ++i) {
        if (!std::isnan(got[i]) || !std::isnan(weights[i])) {
          EXPECT_FLOAT_EQ(got[i], weights[i]);
        }
      }
    }
  }
}

TEST_F(Gpu, AGraphCapturesEveryOperator) {
  const Trial trial({.pairing = w4a4, .m = 140, .split = Split::along_m, .list = {100, 30}});
  const cuda::Problem call = problem(trial);
  const Groups groups = Groups::counts(upload(trial.spec.list));
  const Tensor q = quantize(trial.run(), Format::int8);
  const Array floats(Format::float32, call.out.shape);
  const MutableView device_q = upload(Tensor(Format::int8, call.out.shape));
  const MutableView device_floats = upload(floats);
  const std::span ids = upload(std::vector<std::int32_t>(140, -1));
  const std::span weights = upload(std::vector<float>(140));
  const cuda::Context on_stream = context();
  const auto replay = capture([&] {
    cuda::grouped_matmul(call.a, call.w, groups, call.out, call.options, on_stream);
    cuda::quantize(call.out, device_q, {}, on_stream);
    cuda::dequantize(device_q, device_floats, on_stream);
    cuda::route(device_floats, ids, weights, {.top_k = 1}, on_stream);
  });
  EXPECT_TRUE(download(device_floats, floats).untouched());
  replay();
  EXPECT_TRUE(same(View(dequantize(q)), download(device_floats, floats)));
  EXPECT_EQ(download(ids).back(), 0);  // of a row of zeros
}

TEST_F(Gpu, AGraphMayAllocateTheCallersMemory) {
  const Trial trial({.pairing = precise_int8});
  const cuda::Problem call = problem(trial);
  const std::size_t size = cuda::workspace_size(call.a, call.w, call.out, call.options);
  const auto replay = capture([&] {
    void* memory = detail::gpu::allocate_in_order(std::int64_t(size), test_stream());
    cuda::matmul(call.a, call.w, call.out, call.options,
                 {test_stream(), {static_cast<std::byte*>(memory), size}});
    detail::gpu::release_in_order(memory, test_stream());
  });
  replay();
  EXPECT_TRUE(same(trial.expected(), download(call.out, trial.new_output())));
}

TEST_F(Gpu, OtherFormatsAreRefusedByName) {
  const Trial trial({});
  const cuda::Problem good = problem(trial);
  for (int i = 0; to_string(Format(i)) != "invalid"; ++i) {
    const auto format = Format(i);
    const Tensor values(format, {2, 256});
    const std::string packing = refusal([&] { cuda::pack(values); });
    const std::string refused = "cannot be " + std::string(to_string(format)) + " on the GPU";
    const bool known = is_on_gpu(format) || format == Format::int32;
    EXPECT_EQ(bool(says(packing, refused.c_str())), !known) << packing;
    if (known) continue;
    const Tensor floats(Format::float32, {2, 256});
    EXPECT_TRUE(says(refusal([&] { cuda::dequantize(values, upload(floats)); }), refused.c_str()));
  }
  View unknown = good.a;
  unknown.format = Format(200);
  EXPECT_TRUE(says(refusal([&] { cuda::matmul(unknown, good.w, good.out); }), "matmul: a "));
}

TEST_F(Gpu, BadArgumentsAreRefusedBeforeAnythingIsWritten) {
  const Trial trial({.pairing = precise_int8});
  const cuda::Problem good = problem(trial);
  const auto call = [&](const View& a, const MatmulOptions& options, const cuda::Context& with) {
    return refusal([&] { cuda::matmul(a, good.w, good.out, options, with); });
  };
  EXPECT_TRUE(says(call(trial.a, {}, context()), "matmul: a is in host memory"));
  EXPECT_TRUE(says(call(good.a.columns(0, 99), {}, context()), "must agree in K"));
  EXPECT_TRUE(says(call(good.a, {}, context(8)), "the workspace has 8 bytes"));
  View odd = good.a;
  odd.data = static_cast<const char*>(odd.data) + 1;
  EXPECT_TRUE(says(call(odd, {}, context()), "a must be aligned"));
  const std::array steps = {Step{Stage::bias, [](const Tile&) {}}};
  EXPECT_TRUE(says(call(good.a, {.steps = steps}, context()), "steps are host code"));
  const List on_host = {5};
  EXPECT_TRUE(says(
      refusal([&] { cuda::grouped_matmul(good.a, good.w, Groups::counts(on_host), good.out); }),
      "the group list is in host memory"));
  EXPECT_TRUE(says(refusal([&] { capture([&] { cuda::pack(trial.w, {}, {test_stream()}); }); }),
                   "a graph cannot capture it"));
  EXPECT_TRUE(download(good.out, trial.new_output()).untouched());
}

}  // namespace
}  // namespace tilefold::test
