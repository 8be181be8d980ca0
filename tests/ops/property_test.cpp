// Seeded random calls. TILEFOLD_TEST_SEEDS=N runs N of each kind instead of the usual number.
#include <cstdlib>

#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

std::uint64_t seed_count(std::uint64_t usual) {
  const char* text = std::getenv("TILEFOLD_TEST_SEEDS");
  return text == nullptr ? usual : std::stoull(text);
}

// Mostly small, and now and then up to `largest`.
std::int64_t random_size(Random& random, std::int64_t usual, std::int64_t largest) {
  if (random.one_in(40)) return 0;
  return random.between(1, random.one_in(8) ? largest : usual);
}

Context random_context(Random& random, Executor& executor) {
  Context context{.threads = random.pick({1, 2, 3, 7, 64})};
  // Threads that outnumber the cores are slow to meet, so most such calls use the serial executor.
  if (context.threads > 2 && !random.one_in(10)) context.executor = &executor;
  context.tuning.row_schedule = random.pick(row_schedules);
  for (const auto option : tuning_switches) context.tuning.*option = !random.one_in(5);
  return context;
}

void add_random_groups(Random& random, Case& spec) {
  const bool along_m = spec.split == Split::along_m;
  spec.list_kind = static_cast<Groups::Kind>(random.between(0, along_m ? 2 : 1));
  spec.experts = random.between(1, 5);
  const bool pairs = spec.list_kind == Groups::Kind::pairs;
  const std::int64_t total = along_m ? spec.m : spec.k;
  std::int64_t end = 0;
  for (std::int64_t left = pairs ? random.between(0, 9) : spec.experts; left > 0; --left) {
    const std::int64_t count = random.pick<std::int64_t>(
        {0, random.between(0, total - end), (total - end) / left, (total - end) / left});
    end += count;
    if (pairs) spec.list.push_back(random.between(0, spec.experts - 1));
    spec.list.push_back(spec.list_kind == Groups::Kind::ends ? end : count);
  }
  spec.bias_per_group = random.one_in(2);
}

Case random_case(Random& random, std::uint64_t seed) {
  Case spec{
      .pairing = random.pick(random.one_in(2) ? all_pairings() : main_pairings()),
      .m = random_size(random, 16, 260),
      .n = random_size(random, 100, 400),
      .k = random_size(random, 200, 2500),
      .texture = random.pick({Texture::mixed, Texture::mixed, Texture::hostile, Texture::student}),
      .split = random.pick({Split::none, Split::along_m, Split::along_k}),
      .gated = random.pick(gated_layouts),
      .activation = random.one_in(2) ? ActivationKind::none : random.pick(activation_kinds),
      .out = random.one_in(2) ? Operand{} : random.pick(all_operands()),
      .rule = random.pick(scale_rules),
      .layout = random.pick(all_layouts),
      .out_layout = random.pick(all_layouts),
      .seed = seed};
  if (spec.gated != Gated::none || is_gated(spec.activation.kind)) spec.n += spec.n % 2;
  if (random.one_in(2)) spec.bias = random.pick(float_formats);
  if (random.one_in(3)) spec.residual = random.pick(float_formats);
  if (spec.split != Split::none) add_random_groups(random, spec);
  return spec;
}

TEST(Property, Matmul) {
  TestExecutor executor(64, Order::reversed);
  for (std::uint64_t seed = 0; seed < seed_count(300) && !HasFailure(); ++seed) {
    Random random(seed);
    Trial trial(random_case(random, seed));
    Context context = random_context(random, executor);
    context.isa = random.pick(supported_isas());
    trial.packed = pack(trial.w, {trial.spec.gated}, context);
    trial.check(context);
  }
}

TEST(Property, MatmulOfFormatsForWeightsOnly) {
  TestExecutor executor(64, Order::reversed);
  for (std::uint64_t seed = 0; seed < seed_count(120) && !HasFailure(); ++seed) {
    Random random(~seed);
    Case spec = random_case(random, seed);
    if (!random.one_in(3)) spec.pairing = {};
    spec.pairing.w = random.pick(weights_only_operands());
    if (spec.pairing.w.format == Format::fp8_e4m3 && spec.pairing.a.group > 0)
      spec.pairing.a.group = 32;
    if (is_blocks(spec.pairing.w.format)) {
      spec.k += -spec.k & (traits(spec.pairing.w.format).block_values - 1);
      spec.layout = random.pick({Layout::contiguous, Layout::unaligned, Layout::upside_down});
    }
    Trial trial(spec);
    const Context context = random_context(random, executor);
    trial.packed = pack(trial.w, {spec.gated}, context);
    trial.check(context);
  }
}

TEST(Property, Experts) {
  TestExecutor executor(64, Order::reversed);
  for (std::uint64_t seed = 0; seed < seed_count(40) && !HasFailure(); ++seed) {
    Random random(seed);
    LayerCase spec{.gate_up = random.pick(all_operands()),
                   .down = random.pick(all_operands()),
                   .input = random.pick(input_formats),
                   .tokens = random_size(random, 8, 60),
                   .top_k = random.between(1, 4),
                   .experts = random.between(1, 6),
                   .hidden = random_size(random, 80, 300),
                   .intermediate = random_size(random, 80, 300),
                   .activation = random.pick(activation_kinds),
                   .gated = random.pick(gated_layouts),
                   .biases = random.one_in(2),
                   .rule = random.pick(scale_rules),
                   .x = random.pick(float_formats),
                   .layout = random.pick(all_layouts),
                   .seed = seed};
    if (!is_gated(spec.activation.kind)) spec.gated = Gated::none;
    Layer layer(spec);
    for (std::int32_t& id : layer.ids) {
      if (random.one_in(10)) id = random.pick<std::int64_t>({-1, spec.experts});
    }
    layer.check(random_context(random, executor));
  }
}

}  // namespace
}  // namespace tilefold::test
