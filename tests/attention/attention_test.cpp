#include "reference/attention.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <map>
#include <mutex>
#include <numeric>
#include <set>
#include <vector>

#include "cpu/attention/kernels.hpp"
#include "reference/elements.hpp"
#include "tests/attention/cases.hpp"
#include "tests/support/executors.hpp"
#include "tests/support/isas.hpp"
#include "tilefold/tilefold.hpp"

namespace tilefold::test {
namespace {

using std::int64_t;

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

/// Holds a case to the reference, and to its own bits alone and on every instruction set.
void try_case(Random& random, const AttentionSizes& sizes) {
  const AttentionCase made(random, sizes);
  AttentionSequence sequence = made.sequence();
  attention(sequence, made.options, {.threads = 1});
  ASSERT_TRUE(made.out.gaps_untouched());
  ASSERT_EQ(reference::check_attention(sequence, made.options), "");
  for (int i = 0; i < 6 && sizes.queries > 0; ++i) {
    const int64_t head = random.between(0, sizes.key_heads * sizes.group - 1);
    ASSERT_EQ(made.compare_alone(head, random.between(0, sizes.queries - 1)), "");
  }
  for (const Isa each : tested_isas()) {
    const Array out(sequence.out.format, sequence.out.shape);
    sequence.out = out;
    TestExecutor executor(int(random.between(1, 9)), Order::reversed);
    Context context = {.executor = &executor, .isa = each};
    // All ones are NaN as floats.
    const Guarded workspace(attention_workspace_size({&sequence, 1}, context), Guarded::Edge::back,
                            std::byte{0xFF});
    context.workspace = workspace.bytes();
    attention(sequence, made.options, context);
    ASSERT_EQ(codes_of(out), codes_of(made.out)) << to_string(each);
  }
}

TEST(Attention, RandomCallsAreRightAndGiveTheSameBitsEveryWay) {
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const auto width = [&] { return random.pick<int64_t>({1, 7, 16, 24, 32, 32, 48, 64, 80, 96}); };
    const AttentionSizes sizes = {random.between(1, 2),
                                  random.pick<int64_t>({1, 1, 2, 3, 5}),
                                  random.pick<int64_t>({0, 1, 1, 2, 3, 7, 13, 25}),
                                  random.pick<int64_t>({0, 1, 9, 63, 64, 65, 130, 200}),
                                  width(),
                                  width()};
    ASSERT_NO_FATAL_FAILURE(try_case(random, sizes));
  }
}

TEST(Attention, SeveralBlocksOfQueriesAndOfHeadsAndLongContexts) {
  int seed = 0;
  for (const AttentionSizes& sizes :
       {AttentionSizes{1, 2, 131, 140, 16, 16}, AttentionSizes{1, 201, 2, 70, 32, 16},
        AttentionSizes{2, 2, 1, 3001, 16, 32}, AttentionSizes{12, 2, 1, 300, 16, 16},
        AttentionSizes{1, 13, 1, 70, 576, 512}, AttentionSizes{1, 5, 3, 1100, 32, 32},
        AttentionSizes{3, 1, 1, 2100, 32, 64}}) {
    for (int i = 0; i < 3; ++i) {
      SCOPED_TRACE(seed);
      Random random(seed++);
      ASSERT_NO_FATAL_FAILURE(try_case(random, sizes));
    }
  }
}

/// The format, the width and the count of rows choose the tiles. Alone, a row takes the simplest.
TEST(Attention, EveryFormatHasTheBitsOfItsValuesInEveryTile) {
  using enum Format;
  Random random(5);
  for (const Format format : {float32, bfloat16, float16, q8_0, q4_0, q4_1, q5_0, q5_1, iq4_nl}) {
    const Texture texture = is_blocks(format) ? Texture::close_scales : Texture::student;
    for (const int64_t width : {96, 288}) {
      const Tensor cache = random_tensor(random, format, {1, 2 * 127, width}, texture);
      for (const int64_t rows : {1, 2, 3, 4, 7, 11, 12, 23, 25}) {
        SCOPED_TRACE(testing::Message() << to_string(format) << " " << rows << " " << width);
        const int64_t keys = 64 + random.between(1, 63);
        AttentionCase made(random, {1, rows, 1, 0, width, width});
        made.key = Array(cache.view().rows(0, keys), Layout::padded);
        made.value = Array(cache.view().rows(127, keys), Layout::contiguous);
        made.mask.reset();
        made.bias.reset();
        made.cache_rows.reset();
        // So flat that every key counts.
        made.options = {.soft_cap = 2};
        std::vector<std::uint32_t> first;
        for (const Isa each : tested_isas()) {
          made.out = Array(float32, {rows, 1, width});
          attention(made.sequence(), made.options, {.threads = 1, .isa = each});
          if (first.empty()) first = codes_of(made.out);
          ASSERT_EQ(codes_of(made.out), first) << to_string(each);
        }
        for (const int64_t row : std::set<int64_t>{0, rows / 2, rows - 1})
          ASSERT_EQ(made.compare_alone(row, 0), "");
      }
    }
  }
}

TEST(Attention, TheTotalIsThatOfTheRoundedWeights) {
  Random random(6);
  for (const Isa each : supported_isas()) {
    const detail::AttentionKernels& kernels = detail::attention_kernels(each);
    for (const float spread : {0.F, 1.F, 8.F, 50.F}) {
      std::vector<float> scores(detail::chunk_keys);
      double units = 0;
      for (float& score : scores) {
        score = -spread * std::abs(random.normal());
        units += kernels.units_of_exponent(score);
      }
      detail::Softmax softmax = {};
      float mass = 0;
      kernels.weigh(scores.data(), 1, 0, &softmax, &mass);
      EXPECT_EQ(double(softmax.units), units) << to_string(each) << " " << spread;
    }
  }
}

TEST(Attention, EachInstructionSetHasKernelsOfItsOwn) {
  for (const Isa each : supported_isas()) {
    EXPECT_EQ(each == Isa::portable, detail::attention_kernels(each).add_values ==
                                         detail::attention_kernels(Isa::portable).add_values);
  }
}

/// One query, and keys of width 1 that are its scores.
struct LongContext {
  static constexpr int64_t width = 32;

  explicit LongContext(int64_t count) : scores(count), values(count * width) {}

  std::vector<float> attend(const Context& context,
                            const std::vector<std::int32_t>* order = nullptr) const {
    const float one = 1;
    const auto count = std::ssize(scores);
    std::vector<float> out(width, not_a_number);
    AttentionSequence sequence = {View(&one, {1, 1}), View(scores.data(), {count, 1}),
                                  View(values.data(), {count, width}),
                                  MutableView(out.data(), {1, width})};
    if (order != nullptr) sequence.cache_rows = *order;
    attention(sequence, {}, context);
    return out;
  }

  /// The Euclidean length of the error, over that of the result.
  double error_of(const std::vector<float>& out) const {
    std::vector<double> sums(width);
    double total = 0;
    for (std::size_t key = 0; key < scores.size(); ++key) {
      const double weight = std::exp(double{scores[key]});
      total += weight;
      for (int64_t i = 0; i < width; ++i) sums[i] += weight * values[key * width + i];
    }
    double error = 0;
    double length = 0;
    for (int64_t i = 0; i < width; ++i) {
      error = std::hypot(error, out[i] - sums[i] / total);
      length = std::hypot(length, sums[i] / total);
    }
    return error / length;
  }

  /// Shuffled, and split among workers.
  void expect_accuracy_in_any_order(Random& random) const {
    const std::vector<float> plain = attend({.threads = 1});
    EXPECT_LT(error_of(plain), 4e-4);
    std::vector<std::int32_t> order(scores.size());
    std::iota(order.begin(), order.end(), 0);
    for (int64_t i = 1; i < std::ssize(order); ++i)
      std::swap(order[i], order[random.between(0, i)]);
    TestExecutor executor(7, Order::reversed);
    EXPECT_EQ(attend({.executor = &executor}, &order), plain);
  }

  std::vector<float> scores;
  std::vector<float> values;
};

TEST(Attention, ALongContextIsAccurateInAnyOrder) {
  Random random(3);
  LongContext context(131072);
  for (float& value : context.values) value = random.normal() + 0.01F;
  for (const float spread : {0.F, 1.F, 3.F}) {
    SCOPED_TRACE(spread);
    for (float& score : context.scores) score = spread * random.normal();
    context.expect_accuracy_in_any_order(random);
  }
  // A sink with nearly all the weight and a small value must not drown the rest.
  context.scores[0] = 20;
  for (float& value : std::span(context.values).first(LongContext::width)) value /= 1024;
  context.expect_accuracy_in_any_order(random);
}

TEST(Attention, ValuesOfAnySizeAreAccurateInAnyOrder) {
  Random random(4);
  for (const int exponent : {-120, 0, 120}) {
    for (const int sampled : {0, -8, -20, -60, -300}) {
      SCOPED_TRACE(testing::Message() << exponent << " " << sampled);
      LongContext context(2000);
      for (float& score : context.scores) score = random.normal();
      context.scores[0] = 6;
      context.scores[1] = -6;
      // The grid follows the values of those two keys, and every sign is the same.
      for (std::size_t i = 0; i < context.values.size(); ++i) {
        context.values[i] = std::ldexp(std::abs(random.normal()),
                                       exponent + (i < 2 * LongContext::width ? sampled : 0));
      }
      context.expect_accuracy_in_any_order(random);
    }
  }
}

TEST(Attention, WorkersShareTheKeysOfOneQuery) {
  // Even with a head of keys for each, since a worker then reads whole tokens.
  for (const int64_t key_heads : {1, 4}) {
    const Tensor cache(Format::q8_0, {key_heads, 4096, 32});
    const Tensor query(Format::float32, {20, 1, 32});
    Tensor out(Format::float32, {20, 1, 32});
    std::map<int, std::pair<int64_t, int64_t>> shares;
    TestExecutor executor(4, Order::reversed);
    const auto trace = [&](const TraceEvent& event) {
      shares[event.worker] = {event.first_column, event.columns};
    };
    attention({query, cache, cache, out}, {}, {.executor = &executor, .trace = trace});
    EXPECT_EQ(shares,
              (decltype(shares){
                  {0, {0, 1024}}, {1, {1024, 1024}}, {2, {2048, 1024}}, {3, {3072, 1024}}}));
  }
}

TEST(Attention, ABatchOfUnequalSequencesEqualsEachAlone) {
  Random random(1);
  std::vector<AttentionCase> cases;
  std::vector<AttentionSequence> batch;
  for (const auto& [queries, keys] : {std::pair(1, 900), {70, 70}, {0, 5}, {3, 0}, {5, 129}}) {
    cases.emplace_back(random, AttentionSizes{2, 3, queries, keys, 32, 16});
    batch.push_back(cases.back().sequence());
  }
  std::mutex mutex;
  std::set<int64_t> traced;
  const auto trace = [&](const TraceEvent& event) {
    const std::lock_guard lock(mutex);
    traced.insert(event.group);
  };
  attention(batch, {.causal = true}, {.threads = 3, .trace = trace});
  EXPECT_EQ(traced, (std::set<int64_t>{0, 1, 3, 4}));
  for (AttentionSequence sequence : batch) {
    const std::vector<std::uint32_t> together = codes_of(sequence.out);
    const Array alone(sequence.out.format, sequence.out.shape);
    sequence.out = alone;
    attention(sequence, {.causal = true}, {.threads = 1});
    EXPECT_EQ(codes_of(alone), together);
  }
}

/// One head of width 1, so that the keys are the scores.
std::vector<float> attend(const std::vector<float>& keys, const std::vector<float>& values,
                          const AttentionOptions& options) {
  const auto count = std::ssize(keys);
  const std::vector<float> ones(count, 1);
  std::vector<float> out(count, 7);
  attention({View(ones.data(), {count, 1}), View(keys.data(), {count, 1}),
             View(values.data(), {count, 1}), MutableView(out.data(), {count, 1})},
            options);
  return out;
}

TEST(Attention, InfAndNanReachOnlyTheQueriesThatSeeThem) {
  const AttentionOptions own_key = {.causal = true, .window = 1};
  std::vector<float> out =
      attend({0, not_a_number, infinity, -infinity, 0}, {1, 2, 3, 4, 5}, own_key);
  EXPECT_TRUE(out[0] == 1 && std::isnan(out[1]) && std::isnan(out[2]) && out[3] == 0 &&
              out[4] == 5);
  out = attend({0, 0, 0, 0}, {1, not_a_number, -infinity, 4}, own_key);
  EXPECT_TRUE(out[0] == 1 && std::isnan(out[1]) && out[2] == -infinity && out[3] == 4);
  EXPECT_TRUE(std::isnan(attend({0}, {1}, {.sinks = View(&not_a_number, {1})})[0]));
}

TEST(Attention, ScoresOfAnySizeAndSinks) {
  EXPECT_EQ(attend({-3e38F, 3e38F, 1e38F}, {1, 2, 3}, {.causal = true}),
            (std::vector{1.F, 2.F, 2.F}));
  EXPECT_EQ(attend({3e38F, 1e30F}, {1, 3}, {.soft_cap = 50})[0], 2);
  const float sink = 5;
  EXPECT_EQ(attend({5}, {3}, {.sinks = View(&sink, {1})})[0], 1.5);
}

TEST(Attention, AHiddenKeyDoesNotChangeTheSignOfZero) {
  // The second product underflows to -0, and zero times the third value is +0.
  const std::vector<float> out = attend({0, -60, 0}, {0, -1e-30F, 1}, {.causal = true});
  EXPECT_FALSE(std::signbit(out[1]));
  EXPECT_FALSE(std::signbit(attend({0, -60}, {0, -1e-30F}, {.causal = true})[1]));
}

TEST(Attention, TheWorkspaceDoesNotGrowWithTheQueries) {
  const auto size = [](int64_t queries, int64_t keys) {
    const View cache(Format::float16, {8, keys, 128}, nullptr);
    const MutableView rows(Format::float32, {32, queries, 128}, nullptr);
    const AttentionSequence sequence = {rows, cache, cache, rows};
    return attention_workspace_size({&sequence, 1}, {.threads = 2});
  };
  EXPECT_EQ(size(512, 4096), size(1 << 20, 4096));
  EXPECT_LT(size(1 << 17, 1 << 17), std::size_t{32} << 20);
}

TEST(FloatLinear, IsWithinItsBoundAndHasTheSameBitsEveryWay) {
  Random random(2);
  for (int trial = 0; trial < 30; ++trial) {
    SCOPED_TRACE(trial);
    const auto rows = random.pick<int64_t>({1, 3, 7, 13, 101});
    const auto columns = random.pick<int64_t>({1, 33, 70});
    const auto depth = random.pick<int64_t>({1, 16, 45, 80});
    const auto floats = [&](const Shape& shape) {
      const Format format = random.pick({Format::float32, Format::bfloat16, Format::float16});
      return Array(random_tensor(random, format, shape, Texture::student),
                   random.pick(all_layouts));
    };
    const Array x = floats({rows, depth});
    const Array weights = floats({columns, depth});
    const Array bias = floats({columns});
    const Array alone(Format::float32, {rows, columns});
    for (int64_t row = 0; row < rows; ++row) {
      float_linear(x.view().rows(row, 1), weights, bias, alone.view().rows(row, 1));
      const int64_t column = random.between(0, columns - 1);
      double sum = reference::value_at(bias, 0, column);
      double magnitude = std::abs(sum);
      for (int64_t k = 0; k < depth; ++k) {
        const double product =
            reference::value_at(x, row, k) * reference::value_at(weights, column, k);
        sum += product;
        magnitude += std::abs(product);
      }
      ASSERT_NEAR(reference::value_at(alone, row, column), sum,
                  (double(depth) / 8 + 5) * 0x1p-24 * magnitude);
    }
    for (const Isa each : supported_isas()) {
      const Array out(Format::float32, {rows, columns}, 0, random.pick(all_layouts));
      Context context = {.threads = 3, .isa = each};
      const Guarded workspace(float_linear_workspace_size(x, weights, context));
      context.workspace = workspace.bytes();
      float_linear(x, weights, bias, out, context);
      ASSERT_TRUE(out.gaps_untouched());
      ASSERT_EQ(codes_of(out), codes_of(alone)) << to_string(each);
    }
  }
}

TEST(Attention, BadCallsAreRefusedAndWriteNothing) {
  const Tensor query(Format::float32, {4, 3, 8});
  const Tensor cache(Format::float16, {2, 5, 8});
  const Array out(Format::float32, {4, 3, 8});
  const auto refused = [&](const char* cause, const auto& spoil) {
    std::vector<AttentionSequence> batch = {{query, cache, cache, out}};
    AttentionOptions options;
    spoil(batch, options);
    try {
      attention(batch, options);
      ADD_FAILURE() << "accepted: " << cause;
    } catch (const Error& error) {
      EXPECT_NE(std::string(error.what()).find(cause), std::string::npos) << error.what();
    }
    EXPECT_TRUE(out.untouched());
  };
  refused("no multiple", [](auto& b, auto&) { b[0].key.shape.matrices = 3; });
  refused("key has the shape", [](auto& b, auto&) { b[0].key.shape.columns = 4; });
  refused("value has the shape", [](auto& b, auto&) { b[0].value.shape.rows = 4; });
  refused("out has the shape", [](auto& b, auto&) { b[0].out.shape.rows = 2; });
  refused("0 columns", [](auto& b, auto&) { b[0].query.shape.columns = 0; });
  refused("key must be float32", [](auto& b, auto&) { b[0].key.format = Format::int8; });
  refused("data is null", [](auto& b, auto&) { b[0].value.data = nullptr; });
  refused("bias has the shape", [&](auto& b, auto&) { b[0].bias = cache; });
  refused("mask has strides", [&](auto& b, auto&) { b[0].mask = {&query, {int64_t{1} << 60}}; });
  refused("overlaps query", [&](auto& b, auto&) { b[0].query = out; });
  refused("overlaps mask", [&](auto& b, auto&) { b[0].mask = {out.view().data}; });
  refused("overlaps another output", [](auto& b, auto&) { b.push_back(b[0]); });
  refused("differ in their heads", [](auto& b, auto&) {
    b.push_back(b[0]);
    b[1].key.shape.matrices = b[1].value.shape.matrices = 1;
  });
  const std::vector<std::int32_t> rows = {0, 5};
  refused("cache_rows holds 5", [&](auto& b, auto&) { b[0].cache_rows = rows; });
  refused("sinks has the shape", [](auto&, auto& o) { o.sinks = View(&infinity, {1}); });
  refused("slopes has the shape", [](auto&, auto& o) { o.slopes = View(&infinity, {1}); });
  refused("not whole blocks", [](auto& b, auto&) { b[0].value.format = Format::q8_0; });
  refused("needs causal", [](auto&, auto& o) { o.window = 2; });
  refused("window is negative", [](auto&, auto& o) { o.window = -1; });
  refused("scale must be finite", [](auto&, auto& o) { o.scale = not_a_number; });
  refused("soft_cap must", [](auto&, auto& o) { o.soft_cap = -1; });
}

}  // namespace
}  // namespace tilefold::test
