// Running out of memory, running for long, and running at ten times the size.
#include <fstream>
#include <new>
#include <thread>

#include "tests/ops/allocations.hpp"
#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

// Refuses each allocation of `call` in turn. It must throw std::bad_alloc or finish its work.
void refuse_each_allocation(const View& want,
                            const std::function<void(const Array&, const Context&)>& call) {
  TestExecutor executor(3, Order::forward);
  int refusals = 0;
  for (std::int64_t allowed = 0;; ++allowed) {
    const Array out(want.format, want.shape);
    release_workspace();
    const std::int64_t before = *allocation_count();
    fail_allocation_after(allowed);
    try {
      call(out, {.executor = &executor});
    } catch (const std::bad_alloc&) {
      ++refusals;
      EXPECT_TRUE(out.untouched()) << "allocation " << allowed;
      call(out, {.executor = &executor});
    }
    fail_allocation_after(-1);
    const bool reached = *allocation_count() - before > allowed;
    ASSERT_TRUE(same(want, out)) << "allocation " << allowed;
    if (!reached) break;
  }
  EXPECT_GT(refusals, 0);
}

TEST(Resources, AnyAllocationMayFail) {
  if (!allocation_count()) GTEST_SKIP() << "this build cannot refuse allocations";
  for (const Pairing& pairing : main_pairings()) {
    const Trial trial({.pairing = pairing,
                       .m = 20,
                       .texture = Texture::rare_scales,
                       .split = Split::along_m,
                       .list = {15, 0, 3},
                       .out = {Format::int8}});
    SCOPED_TRACE(trial.describe());
    refuse_each_allocation(trial.run(), [&](const Array& out, const Context& context) {
      grouped_matmul(trial.a, pack(trial.w, {}, context), trial.groups(), out, trial.options,
                     context);
    });
  }
  const Layer layer({.biases = true});
  refuse_each_allocation(layer.run(), [&](const Array& out, const Context& context) {
    const Experts experts(layer.experts.gate_up(), pack(layer.down, {}, context), layer.options());
    experts(layer.x, layer.routing(), out, context);
  });
  refuse_each_allocation(dequantize(quantize(layer.x, Format::mxfp4)),
                         [&](const Array& out, const Context& context) {
                           const Tensor q = quantize(layer.x, Format::mxfp4, 0, {}, context);
                           dequantize(q, out, context);
                         });
}

TEST(Resources, WeightsLargerThanAnyMemoryAreRefused) {
  const float one = 1;
  View huge(&one, {max_groups, 1 << 24, max_k});
  huge.strides = {0, 0, 0};
  try {
    pack(huge);
    ADD_FAILURE() << "nothing was thrown";
  } catch (const std::bad_alloc&) {
    SUCCEED();
  } catch (const Error& error) {
    EXPECT_TRUE(std::string_view(error.what()).starts_with("pack: "));
  }
}

std::int64_t mapped_pages() {
  std::int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages;
}

// A build that cannot count has LeakSanitizer watching instead, which needs no repetition.
void expect_no_leak(std::int64_t rounds, const std::function<void()>& round) {
  for (int i = 0; i < 10; ++i) round();
  if (!allocation_count()) return;
  const std::int64_t pages = mapped_pages();
  const std::int64_t bytes = heap_bytes();
  for (std::int64_t i = 0; i < rounds; ++i) round();
  // The allocator counts the small blocks that it caches as in use.
  EXPECT_LT(heap_bytes() - bytes, 8192);
  EXPECT_LT(mapped_pages() - pages, 256);
}

TEST(Resources, AHundredThousandCallsLeakNothing) {
  const Trial trial({.pairing = precise_mxfp4, .m = 1, .n = 2, .k = 32, .out = {Format::int8}});
  const Layer layer({.tokens = 1, .top_k = 1, .hidden = 8, .intermediate = 8});
  const Array out = trial.new_output();
  const Array layer_out(Format::float32, layer.x.view().shape);
  const Step thrower{Stage::sum, [](const Tile&) { throw std::range_error("mine"); }};
  expect_no_leak(100'000, [&] {
    trial.call(out);
    layer.experts(layer.x, layer.routing(), layer_out);
  });
  expect_no_leak(2000, [&] {
    matmul(quantize(trial.a, Format::int8), pack(trial.w), out);
    EXPECT_THROW(matmul(trial.a, trial.packed, layer_out), Error);
    EXPECT_THROW(matmul(trial.a, trial.packed, out, {.steps = {&thrower, 1}}), std::range_error);
  });
}

TEST(Resources, AThreadThatEndsFreesItsWorkspace) {
  const Trial trial({.m = 20, .k = 2000});
  const Array out = trial.new_output();
  expect_no_leak(50, [&] { std::jthread([&] { trial.call(out, {.threads = 1}); }); });
}

TEST(Resources, LargeWeightsGiveTheirPagesBack) {
  const Tensor w(Format::int8, {520, 4096});
  expect_no_leak(5, [&] { pack(w, {}, {.threads = 1}); });
}

// The pieces of work, the results that they compute, and the bytes of workspace.
std::array<std::int64_t, 3> cost_of(const LayerCase& spec) {
  const Layer layer(spec);
  std::array<std::int64_t, 3> cost{};
  TestExecutor executor(4, Order::forward);
  const Context context{.executor = &executor, .trace = [&](const TraceEvent& event) {
                          cost[0] += 1;
                          cost[1] += event.rows * event.columns;
                        }};
  layer.run(context);
  cost[2] = std::int64_t(layer.experts.workspace_size(spec.tokens, spec.top_k, context));
  return cost;
}

TEST(Resources, TenTimesTheTokensOrExpertsCostAtMostTenTimesAsMuch) {
  const auto usual = cost_of({.tokens = 512, .experts = 32});
  for (const auto& large :
       {cost_of({.tokens = 5120, .experts = 32}), cost_of({.tokens = 5120, .experts = 320})}) {
    for (std::size_t i = 0; i < usual.size(); ++i) EXPECT_LE(large[i], 11 * usual[i]) << i;
  }
}

}  // namespace
}  // namespace tilefold::test
