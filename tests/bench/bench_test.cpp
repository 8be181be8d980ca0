// The benchmarks' arithmetic, data and output. Nothing here asserts how long anything takes.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "bench/peer.hpp"
#include "bench/report/present.hpp"
#include "bench/suites.hpp"
#include "bench/suites/operands.hpp"
#include "tilefold/error.hpp"

namespace tilefold::bench {
namespace {

constexpr Model small_model{"small", 64, 32, 8, 2};

bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

std::span<const float> values_of(const Tensor& tensor) {
  return {static_cast<const float*>(tensor.view().data), tensor.size_bytes() / sizeof(float)};
}

TEST(Timing, TakesTheBestTenthAndItsDistanceToTheMedian) {
  std::vector<double> samples(18, 3.0);
  samples.insert(samples.begin() + 5, {2.5, 1.5});
  const Timing timing = summarize(samples);
  EXPECT_DOUBLE_EQ(timing.seconds, 2);
  EXPECT_DOUBLE_EQ(timing.spread, 0.5);
  EXPECT_EQ(timing.samples, 20U);
  EXPECT_DOUBLE_EQ(geometric_mean(std::vector{0.5, 8.0}), 2);
}

TEST(Timing, ATrendSinglesOutTheSlowPoint) {
  std::vector<double> x;
  std::vector<double> y;
  for (int i = 1; i <= 20; ++i) {
    x.push_back(i);
    y.push_back((5 + 2 * i) * (i == 8 ? 1.3 : 1));
  }
  const std::vector<double> excess = excess_over_trend(x, y);
  for (std::size_t i = 0; i < x.size(); ++i) EXPECT_NEAR(excess[i], i == 7 ? 0.3 : 0, 1e-9) << i;
}

TEST(Timing, EveryContenderGetsItsSamplesWithoutABudget) {
  const Contender contenders[] = {{[] {}, 3}, {[] {}, 5, true}};
  const std::vector<Timing> timings = race(contenders, 0);
  EXPECT_EQ(timings[0].samples, 3U);
  EXPECT_GE(timings[1].samples, 5U);
}

TEST(Floor, IsTheSlowerOfArithmeticAndMemory) {
  const Ceilings ceilings{1000, 500, 10};
  const Work one_row = matmul_work({1, 10, 64}, Format::mxfp4, InputFormat::precise);
  EXPECT_DOUBLE_EQ(floor_seconds(one_row, ceilings), 10 * (32 + 2) / 10.0);
  EXPECT_TRUE(is_memory_bound(one_row, ceilings));
  const Work many = matmul_work({100, 10, 64}, Format::int8, InputFormat::bfloat16);
  EXPECT_DOUBLE_EQ(floor_seconds(many, ceilings), 2 * 100 * 10 * 64 / 500.0);
  EXPECT_FALSE(is_memory_bound(many, ceilings));
}

TEST(Floor, TheNarrowOneIsOnlyForMxfp4OnIntegers) {
  const auto floor = [](Format weights, InputFormat input, double narrow) {
    return narrow_floor_seconds(matmul_work({100, 10, 64}, weights, input),
                                {1000, 500, 100, narrow});
  };
  EXPECT_EQ(floor(Format::mxfp4, InputFormat::mxfp4, 2000), 2 * 100 * 10 * 64 / 2000.0);
  EXPECT_EQ(floor(Format::mxfp4, InputFormat::mxfp4, 0), std::nullopt);
  EXPECT_EQ(floor(Format::mxfp4, InputFormat::bfloat16, 2000), std::nullopt);
  EXPECT_EQ(floor(Format::int8, InputFormat::per_token, 2000), std::nullopt);
}

TEST(Floor, CountsOnlyTheSlotsAndExpertsInUse) {
  const Routes routes{{3, -1, 3, 5, 8, 5}, std::vector(6, 0.5F), 2};
  const Work work = experts_work(generate_layer(small_model, Format::int8), routes.routing());
  EXPECT_DOUBLE_EQ(work.operations, 4 * 2.0 * 3 * 64 * 32);
  EXPECT_DOUBLE_EQ(work.bytes, 2 * (64 * (64 + 4) + 64 * (32 + 4)));
}

TEST(Data, FollowsItsDistributionIntoTheTail) {
  struct Quantile {
    Distribution distribution;
    double magnitude;  // from published two-sided tables
    double chance;
  };
  const Quantile quantiles[] = {
      {Distribution::normal, 0.674, 0.5},      {Distribution::normal, 3.891, 1e-4},
      {Distribution::student_t3, 3.182, 0.05}, {Distribution::student_t3, 28.0, 1e-4},
      {Distribution::student_t4, 2.776, 0.05}, {Distribution::student_t4, 8.610, 1e-3}};
  for (const Quantile& q : quantiles) {
    const Tensor x = generate(Format::float32, {1000, 1001}, {.distribution = q.distribution});
    const double expected = q.chance / 2 * 1000 * 1001;
    for (const double sign : {-1, 1}) {
      const auto beyond =
          std::ranges::count_if(values_of(x), [&](float v) { return sign * v > q.magnitude; });
      EXPECT_NEAR(beyond, expected, 4 * std::sqrt(expected) + 0.02 * expected) << q.magnitude;
    }
  }
}

TEST(Data, DoesNotDependOnTheThreads) {
  const Data data{.distribution = Distribution::random_scales, .outlier_columns = true};
  EXPECT_EQ(bits_differ(generate(Format::mxfp4, {700, 999}, data, {.threads = 1}),
                        generate(Format::mxfp4, {700, 999}, data, {.threads = 3})),
            std::nullopt);
}

TEST(Routes, AreDistinctPerTokenAndSkewedOnRequest) {
  const auto busiest = [](Skew skew) {
    const Routes routes = generate_routes(qwen3_30b, 512, skew);
    std::vector<int> counts(qwen3_30b.experts);
    for (auto token = routes.ids.begin(); token != routes.ids.end(); token += 8) {
      EXPECT_EQ(std::set(token, token + 8).size(), 8U);
    }
    for (const std::int32_t id : routes.ids) ++counts.at(id);
    return *std::ranges::max_element(counts);
  };
  EXPECT_LT(busiest(Skew::even), 2 * 32);
  EXPECT_GT(busiest(Skew::skewed), 8 * 32);
}

TEST(Routes, RotationsVisitEveryExpertBeforeRepeatingOne) {
  std::multiset<std::int32_t> visited;
  for (const Routes& routes : rotations({{6, 2}, {0.5F, 0.5F}, 2}, 8)) {
    visited.insert(routes.ids.begin(), routes.ids.end());
  }
  EXPECT_EQ(visited, (std::multiset<std::int32_t>{0, 1, 2, 3, 4, 5, 6, 7}));
}

Result timed(const std::string& name, double seconds, double spread = 0) {
  return {name, {1e9, 1e6}, {1e12, 5e11, 5e10}, {seconds, spread, 10}};
}

TEST(Ladder, CallsAGainWithinTheSpreadNone) {
  const Ladder ladder{"",
                      {{"a", {timed("x", 2, 0.05)}},
                       {"b", {timed("x", 1.95, 0.05)}},
                       {"c", {timed("x", 1, 0.05)}},
                       {"d", {timed("x", 1.5, 0.05)}}}};
  EXPECT_EQ(gain_of(ladder, 1).verdict(), "no gain within the spread");
  EXPECT_EQ(gain_of(ladder, 2).verdict(), "gains");
  EXPECT_EQ(gain_of(ladder, 3).verdict(), "loses");
}

TEST(Output, SetsEachRivalBesideUs) {
  Result result = timed("case", 2e-3);
  result.rivals = {{.name = "near", .timing = {2.4e-3}, .caveat = "is inexact"},
                   {.name = "far", .timing = {4e-3}}};
  const std::string text = to_text(Table{.title = "", .results = {result}});
  for (const char* part : {"  50%", "  1.20", "  2.00", "near is inexact"}) {
    EXPECT_TRUE(contains(text, part)) << part << " is not in\n" << text;
  }
}

TEST(Output, KeepsHostileNamesAsText) {
  const std::string name = "<script>\"&\x1b";
  Result result = timed(name, 2e-3);
  result.rivals.push_back({name, {4e-3, 0, 1}, true});
  const auto end = std::chrono::steady_clock::time_point(std::chrono::milliseconds(1));
  const Report report{name,
                      "isa",
                      1,
                      result.ceilings,
                      {{.title = name, .results = {result}}},
                      {{name, {{name, {result}}}}},
                      {{name, 1, {}, end}}};
  const std::vector<Chart> charts = draw_charts(report);
  EXPECT_EQ(charts.size(), 4U);
  for (const Chart& chart : charts) {
    EXPECT_TRUE(contains(chart.svg, "&#60;script&#62;&#34;&#38;\\x1")) << chart.file_name;
    EXPECT_FALSE(contains(chart.svg, "<script") || contains(chart.svg, "\x1b")) << chart.file_name;
  }
  const auto parsed = nlohmann::ordered_json::parse(report_json(report).dump());
  const auto& entry = parsed["tables"][0]["results"][0];
  EXPECT_EQ(entry["name"], name);
  EXPECT_EQ(entry["floor_share"], 0.5);
  EXPECT_EQ(entry["rivals"][0]["time_over_ours"], 2.0);
}

TEST(Check, NoticesAnOutputThatWasNotWritten) {
  Matmul problem({{5, 40, 70}}, {});
  EXPECT_NE(problem.check(), std::nullopt);
  problem.run({});
  EXPECT_EQ(problem.check(), std::nullopt);
}

TEST(Peer, AFileThatIsNoPlugInIsAnError) { EXPECT_THROW(load_peer("absent.so"), Error); }

TEST(Run, ChecksUsAndThePeersAndTracesTheCall) {
  static int handle;
  const TilefoldPeer idler{tilefold_peer_version,
                           "idler",
                           [](auto...) -> void* { return &handle; },
                           [](void*) {},
                           [](auto...) { return "nothing"; },
                           [](auto...) {},
                           [](auto...) {}};
  Runner runner({.seconds = 0,
                 .filters = {"40x mxfp4"},
                 .peers = {&idler},
                 .trace = true,
                 .custom = {.m = {40, 41}, .n = 50, .k = 96}});
  run_custom(runner);
  const Report& report = runner.report();
  EXPECT_EQ(faults(report), std::vector<std::string>{});
  ASSERT_EQ(report.tables.at(0).results.size(), 1U);
  const Result& result = report.tables[0].results[0];
  EXPECT_EQ(result.name, "40x50x96/mxfp4");
  EXPECT_TRUE(std::isfinite(result.floor_share()));
  EXPECT_NE(result.rivals.at(0).fault, std::nullopt);
  EXPECT_TRUE(contains(to_text(report.tables[0]), "wrong"));
  EXPECT_TRUE(contains(trace_json(report.traces).dump(), R"("ph":"X")"));
}

}  // namespace
}  // namespace tilefold::bench
