// A Program gives the results of its calls made one after another, on any Crew.
#include <condition_variable>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>

#include "tests/ops/allocations.hpp"
#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

using Bytes = std::span<const std::byte>;

template <typename T>
Bytes bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

/// A router, routed experts, a shared expert and a sum, which read each other's results.
class Block {
 public:
  explicit Block(std::int64_t tokens)
      : layer_({.gate_up = {Format::q8_0},
                .tokens = tokens,
                .top_k = 3,
                .experts = 6,
                .hidden = width,
                .intermediate = 96,
                .biases = true}),
        x_(dequantize(layer_.x)),
        router_(Format::float32, {6, width}),
        logits_(Format::float32, {tokens, 6}),
        between_(Format::float32, {tokens, width}),
        shared_(Format::float32, {tokens, width}),
        routed_(Format::float32, {tokens, width}) {
    std::ranges::generate(floats(router_), [i = 0]() mutable { return std::sin(float(++i)); });
  }

  const Tensor& x() const { return x_; }

  void run(const Context& context) {
    float_linear(x_, router_, {}, logits_, context);
    choose();
    layer_.experts(x_, layer_.routing(), routed_, context);
    matmul(x_, square_.packed, between_, {.activation = ActivationKind::silu}, context);
    matmul(between_, square_.packed, shared_, {}, context);
    add_up();
  }

  void add_to(Program& program) {
    const auto of = [](Tensor& tensor) { return std::as_bytes(floats(tensor)); };
    program.float_linear(x_, router_, {}, logits_);
    program.call([this] { choose(); },
                 {std::array{of(logits_)}, std::array{std::as_bytes(std::span(layer_.ids)),
                                                      std::as_bytes(std::span(layer_.weights))}});
    program.experts(layer_.experts, x_, layer_.routing(), routed_);
    program.matmul(x_, square_.packed, between_, {.activation = ActivationKind::silu});
    program.call(
        [this](const Context& context) { matmul(between_, square_.packed, shared_, {}, context); });
    program.call([this] { add_up(); }, {std::array{of(shared_), of(routed_)}, std::array{of(x_)}});
  }

 private:
  static constexpr std::int64_t width = 672;

  static std::span<float> floats(Tensor& tensor) {
    const MutableView view = tensor;
    return {static_cast<float*>(view.data), std::size_t(view.shape.rows * view.shape.columns)};
  }

  void choose() { route(logits_, layer_.ids, layer_.weights, {.top_k = 3}); }

  void add_up() {
    for (std::size_t i = 0; i < floats(x_).size(); ++i)
      floats(x_)[i] = std::sin(floats(shared_)[i]) + std::sin(floats(routed_)[i]);
  }

  Layer layer_;
  Trial square_{{.pairing = {{}, {Format::q4_0}}, .m = 1, .n = width, .k = width}};
  Tensor x_;
  Tensor router_;
  Tensor logits_;
  Tensor between_;
  Tensor shared_;
  Tensor routed_;
};

TEST(Program, GivesTheBitsOfItsCallsOnAnyCrew) {
  TestExecutor reversed(5, Order::reversed);
  TestExecutor fresh(64, Order::fresh_threads);
  for (const std::int64_t tokens : {1, 3, 35}) {
    Block expected(tokens);
    for (int i = 0; i < 4; ++i) expected.run({.threads = 1});
    ASSERT_TRUE(std::isfinite(*static_cast<const float*>(View(expected.x()).data)));
    for (const Context& context :
         {Context{.threads = 1}, {.threads = 3}, {.executor = &reversed}, {.executor = &fresh}}) {
      Block block(tokens);
      Crew crew(context);
      Program program(crew);
      block.add_to(program);
      block.add_to(program);
      program.run();
      program.run();
      EXPECT_TRUE(same(View(expected.x()), block.x())) << tokens << " on " << crew.workers();
    }
  }
}

TEST(Program, KeepsAPlanOfExpertsOnlyForGroupsOfTheSameSizes) {
  const std::vector<std::vector<std::int32_t>> choices = {
      {0, 1, 2, 3},  {5, 2, 4, 1}, {1, 1, 2, 3},     {1, 2, 2, 3}, {0, 4, 4, 5},
      {0, 4, 4, -1}, {0, 4, 4, 5}, {-1, -1, -1, -1}, {3, 3, 3, 3}, {0, 1, 2, 3}};
  for (const std::int64_t tokens : {1, 2}) {
    Layer layer({.gate_up = {Format::q8_0},
                 .tokens = tokens,
                 .top_k = 4 / tokens,
                 .experts = 6,
                 .hidden = 1696,
                 .intermediate = 96,
                 .biases = true});
    const Array out(Format::float32, View(layer.x).shape);
    std::atomic<int> sums = 0;
    Crew crew({.threads = 3, .trace = [&](const TraceEvent& event) {
                 sums += event.phase == std::string_view("sum");
               }});
    Program program(crew);
    program.experts(layer.experts, layer.x, layer.routing(), out);
    for (const std::vector<std::int32_t>& ids : choices) {
      std::ranges::copy(ids, layer.ids.begin());
      program.run();
      EXPECT_TRUE(same(View(layer.run({.threads = 1, .tuning = {.resident_a = false}})), out));
    }
    EXPECT_EQ(sums, 2 * std::ssize(choices)) << "two workers share the weighted sum";
  }
}

TEST(Program, JoinsTheFirstTilesOfAShareAndLeavesTheLastToBeStolen) {
  const Trial trial({.pairing = {{}, {Format::q8_0}}, .m = 1, .n = 6000, .k = 1024});
  const Array out = trial.new_output();
  TestExecutor executor(2, Order::forward);
  std::vector<std::int64_t> widths;
  Crew crew({.executor = &executor,
             .tuning = {.work_stealing = false},
             .trace = [&](const TraceEvent& event) {
               if (event.phase == std::string_view("multiply")) widths.push_back(event.columns);
             }});
  Program program(crew);
  program.matmul(trial.a, trial.packed, out, trial.options);
  program.run();
  EXPECT_TRUE(same(View(trial.run({.threads = 1})), out));
  EXPECT_EQ(std::reduce(widths.begin(), widths.end()), 6000);
  EXPECT_GE(widths.front(), 2 * widths.back());
}

TEST(Program, MultipliesTheGroupsThatItWasGiven) {
  const Layer layer({.gate_up = {Format::q8_0}, .hidden = 640, .intermediate = 96});
  const PackedWeights& w = layer.experts.gate_up();
  const MatmulOptions options = {.activation = ActivationKind::swiglu};
  // The last two leave rows to be zeroed.
  for (std::vector<std::int64_t> pairs :
       {std::vector<std::int64_t>{3, 4, 0, 0, 1, 2, 3, 3}, {2, 1, 0, 5}, {}}) {
    const Array expected(Format::float32, {9, 96});
    const Array out(Format::float32, {9, 96});
    grouped_matmul(layer.x, w, Groups::pairs(pairs), expected, options);
    Crew crew({.threads = 3});
    Program program(crew);
    program.grouped_matmul(layer.x, w, Groups::pairs(pairs), out, options);
    std::ranges::fill(pairs, -1);
    program.run();
    EXPECT_TRUE(same(View(expected), out));
  }
}

TEST(Program, RunsInOneRegionAndAllocatesNothing) {
  TestExecutor executor(4, Order::forward);
  Crew crew({.executor = &executor});
  Program program(crew);
  Block block(2);
  block.add_to(program);
  program.run();
  const int regions = executor.runs();
  const std::optional<std::int64_t> allocations = allocation_count();
  program.run();
  EXPECT_EQ(allocation_count(), allocations);
  EXPECT_EQ(executor.runs(), regions + 1);
}

TEST(Program, SurvivesAnotherThatMakesTheWorkspaceGrow) {
  const Trial small({.pairing = precise_mxfp4, .m = 2, .out = {Format::int8}});
  const Trial large({.pairing = precise_mxfp4, .m = 90, .n = 300, .k = 900});
  const Array small_out = small.new_output();
  const Array large_out = large.new_output();
  Crew crew({.threads = 2});
  Program first(crew);
  Program second(crew);
  first.matmul(small.a, small.packed, small_out, small.options);
  first.run();
  second.matmul(large.a, large.packed, large_out, large.options);
  second.run();
  first.run();
  EXPECT_TRUE(same(small.expected(), small_out));
  EXPECT_TRUE(same(View(large.run()), large_out));
}

TEST(Program, KeepsTheOrderOfCallsThatShareMemory) {
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    Random random(seed);
    std::array<std::uint64_t, 12> got{};
    std::array<std::uint64_t, 12> want{};
    Crew crew({.threads = 3});
    Program program(crew);
    for (std::uint64_t call = 0; call < 200; ++call) {
      const auto from = random.between(0, 11);
      const auto to = random.between(0, 11);
      want[to] = want[from] * 31 + call;
      program.call([&got, from, to, call] { got[to] = got[from] * 31 + call; },
                   {std::array{bytes_of(got[from])}, std::array{bytes_of(got[to])}});
    }
    program.run();
    EXPECT_EQ(got, want) << "seed " << seed;
  }
}

TEST(Program, RunsIndependentCallsSideBySide) {
  TestExecutor executor(2, Order::fresh_threads);
  Crew crew({.executor = &executor});
  Program program(crew);
  std::mutex mutex;
  std::condition_variable changed;
  int arrived = 0;
  std::array<bool, 2> met{};
  for (bool& its : met) {
    const auto meet = [&] {
      std::unique_lock lock(mutex);
      ++arrived;
      changed.notify_all();
      its = changed.wait_for(lock, std::chrono::seconds(20), [&] { return arrived == 2; });
    };
    program.call(meet, {.writes = std::array{bytes_of(its)}});
  }
  program.run();
  EXPECT_EQ(met, (std::array{true, true}));
}

TEST(Program, RunsEveryTaskOfAHostsOwnPhaseOnce) {
  Crew crew({.threads = 3});
  Program program(crew);
  std::array<std::atomic<int>, 11> runs{};
  program.call([&](const Context& context) {
    for (const int count : {11, 2, 0, 3}) {
      context.executor->run(
          count, [&](int task) { context.executor->run(2, [&](int) { ++runs[task]; }); });
    }
  });
  program.run();
  for (int task = 0; task < 11; ++task) EXPECT_EQ(runs[task], 2 * (1 + (task < 2) + (task < 3)));
}

void expect_refusal(const std::function<void()>& action, std::string_view text) {
  try {
    action();
    ADD_FAILURE() << "nothing was thrown for: " << text;
  } catch (const Error& error) {
    EXPECT_NE(std::string_view(error.what()).find(text), std::string_view::npos) << error.what();
  }
}

TEST(Program, RefusesBadCallsAndRunsAgainAfterAFailure) {
  Layer layer({});
  const Array out(Format::float32, View(layer.x).shape);
  const Trial trial(Case{});
  Crew crew({.threads = 3});
  Program program(crew);
  expect_refusal([&] { program.matmul(trial.a, trial.packed, out); }, "matmul: out has the shape");
  expect_refusal([&] { program.call(nullptr); }, "the function to call is empty");
  int later_calls = 0;
  program.experts(layer.experts, layer.x, layer.routing(), out);
  program.call([&](const Context&) { ++later_calls; });

  const std::int32_t id = std::exchange(layer.ids[3], 77);
  expect_refusal([&] { program.run(); }, "has the expert id 77");
  EXPECT_TRUE(out.untouched());
  layer.ids[3] = id;
  program.run();
  EXPECT_EQ(later_calls, 1);
  EXPECT_TRUE(same(View(layer.run()), out));

  Program outer(crew);
  outer.call([&](const Context&) { program.run(); });
  expect_refusal([&] { outer.run(); }, "its Crew is already running one");
  std::array<std::byte, 64> workspace{};
  expect_refusal([&] { const Crew other({.workspace = workspace}); }, "keeps its own workspace");
}

}  // namespace
}  // namespace tilefold::test
