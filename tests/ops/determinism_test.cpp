// Nothing about where or how a call runs may change a bit of its result.
#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <cstdlib>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

// A call to repeat under other conditions, with its result under the plainest ones.
struct Job {
  std::string name;
  std::function<Array(const Context&)> run;
  Array want = run({.threads = 1});
};

// Packing is part of the job, since it has threads and switches too.
Job matmul_job(const Case& spec) {
  const Trial trial(spec);
  return {trial.describe(), [trial](const Context& context) {
            Trial repacked = trial;
            repacked.packed = pack(trial.w, {trial.spec.gated}, context);
            return repacked.run(context);
          }};
}

Job layer_job(const LayerCase& spec) {
  const auto layer = std::make_shared<Layer>(spec);
  return {layer->describe(), [layer](const Context& context) { return layer->run(context); }};
}

Job quantize_job(Format format) {
  Random random(1);
  const Array x(random_tensor(random, Format::float32, {200, 700}, Texture::hostile));
  return {"quantize", [=](const Context& context) {
            const Array q(format, x.view().shape);
            Array out(Format::bfloat16, x.view().shape);
            quantize(x, q, {}, context);
            dequantize(q, out, context);
            return out;
          }};
}

std::vector<Job> make_jobs() {
  std::vector<Job> jobs = {quantize_job(Format::int8), quantize_job(Format::mxfp4),
                           layer_job({.tokens = 1, .hidden = 600, .intermediate = 200}),
                           layer_job({.gate_up = {Format::int8}, .tokens = 150, .biases = true})};
  for (const Pairing& pairing : main_pairings()) {
    jobs.push_back(matmul_job({.pairing = pairing,
                               .m = 14,
                               .n = 130,
                               .k = 2200,
                               .texture = Texture::hostile,
                               .bias = Format::float32}));
    jobs.push_back(matmul_job({.pairing = pairing,
                               .m = 250,
                               .n = 202,
                               .k = 70,
                               .split = Split::along_m,
                               .list = {1, 0, 230, 15},
                               .gated = gated_layouts[jobs.size() % 3],
                               .activation = ActivationKind::swiglu,
                               .out = {Format::int8}}));
  }
  jobs.push_back(matmul_job({.pairing = w4a4, .m = 1100, .n = 500, .k = 64}));
  jobs.push_back(matmul_job({.m = 40, .k = 900, .split = Split::along_k, .list = {99, 0, 801}}));
  return jobs;
}

const std::vector<Job>& jobs() {
  static const std::vector<Job> all = make_jobs();
  return all;
}

void expect_same_bits(const Context& context) {
  for (const Job& job : jobs()) EXPECT_TRUE(same(job.want, job.run(context))) << job.name;
}

TEST(Determinism, AnyThreadCountUnderEitherSchedule) {
  for (const int threads : {2, 3, 64}) {
    for (const RowSchedule schedule : row_schedules) {
      SCOPED_TRACE(::testing::Message()
                   << threads << " threads, schedule " << static_cast<int>(schedule));
      expect_same_bits({.threads = threads, .tuning = {.row_schedule = schedule}});
    }
  }
}

TEST(Determinism, EachTuningSwitchOffAndAllOff) {
  Context all_off{.threads = 3};
  for (std::size_t i = 0; i < tuning_switches.size(); ++i) {
    SCOPED_TRACE(::testing::Message() << "switch " << i);
    Context one_off{.threads = 3};
    one_off.tuning.*tuning_switches[i] = all_off.tuning.*tuning_switches[i] = false;
    expect_same_bits(one_off);
  }
  expect_same_bits(all_off);
}

TEST(Determinism, AHostsExecutorInAnyOrder) {
  for (const Order order : {Order::forward, Order::reversed, Order::fresh_threads}) {
    for (const RowSchedule schedule : {RowSchedule::row_blocks, RowSchedule::split_columns}) {
      TestExecutor executor(5, order);
      expect_same_bits({.executor = &executor, .tuning = {.row_schedule = schedule}});
      EXPECT_GT(executor.runs(), 0);
    }
  }
}

TEST(Determinism, ARowAloneAndAmong500) {
  for (const Pairing& pairing : main_pairings()) {
    const Trial trial(
        {.pairing = pairing, .m = 500, .n = 40, .k = 600, .texture = Texture::hostile});
    on_every_isa([&](const Context& context) {
      const Array batch = trial.run(context);
      std::int64_t first = 0;
      for (const std::int64_t rows : {1, 1, 1, 2, 3, 4, 5, 8, 13, 40}) {
        const Array part(Format::float32, {rows, 40});
        matmul(trial.a.view().rows(first, rows), trial.packed, part, trial.options, context);
        EXPECT_TRUE(same(batch.view().rows(first, rows), part)) << trial.describe();
        first += rows + 31;
      }
    });
  }
}

TEST(Determinism, ConcurrentCallersShareWeights) {
  const Trial trial({.pairing = precise_mxfp4, .m = 40, .n = 300, .k = 600, .out = {Format::int8}});
  const Layer layer({.tokens = 40});
  const Array want = trial.run();
  const Array layer_want = layer.run();
  std::vector<std::jthread> callers;
  for (int threads = 1; threads <= 4; ++threads) {
    callers.emplace_back([&, threads] {
      for (int i = 0; i < 5; ++i) {
        const Array out = trial.new_output();
        const Array layer_out(Format::float32, layer.x.view().shape);
        trial.call(out, {.threads = threads});
        layer.experts(layer.x, layer.routing(), layer_out, {.threads = threads});
        EXPECT_TRUE(same(want, out));
        EXPECT_TRUE(same(layer_want, layer_out));
      }
    });
  }
}

// Whether `body` returns true in a forked child, which is killed if it hangs.
bool succeeds_in_child(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);
    _exit(body() ? 0 : 1);
  }
  int status = -1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

TEST(Determinism, AForkedChildAndGrandchild) {
  const Job job = matmul_job({.pairing = precise_mxfp4, .m = 200, .n = 500, .k = 600});
  const auto works = [&] { return static_cast<bool>(same(job.want, job.run({.threads = 3}))); };
  EXPECT_TRUE(works());
  EXPECT_TRUE(succeeds_in_child([&] { return works() && succeeds_in_child(works); }));
  EXPECT_TRUE(works());
}

// Sets a rounding mode and flush-to-zero until it goes out of scope.
class OddFloatMode {
 public:
  explicit OddFloatMode(int rounding) {
    std::fegetenv(&saved_);
    std::fesetround(rounding);
#if defined(__x86_64__)
    _mm_setcsr(_mm_getcsr() | 0x8040);  // flush results, and read subnormals as zero
#elif defined(__aarch64__)
    std::fenv_t mode;
    std::fegetenv(&mode);
    mode.__fpcr |= 1U << 24;
    std::fesetenv(&mode);
#endif
  }
  ~OddFloatMode() { std::fesetenv(&saved_); }

  // Tells the modes apart by their arithmetic.
  static std::array<float, 3> fingerprint() {
    const volatile float one = 1;
    const volatile float tiny = 0x1p-126F;
    return {one / 3, -one / 3, tiny / 2 * 0x1p100F};
  }

 private:
  std::fenv_t saved_{};
};

TEST(Determinism, TheCallersFloatModeHasNoEffectAndIsKept) {
  for (const int rounding : {FE_UPWARD, FE_TOWARDZERO}) {
    TestExecutor inheriting(3, Order::fresh_threads);
    for (const Job& job : jobs()) {
      std::optional<OddFloatMode> mode(rounding);
      const auto before = OddFloatMode::fingerprint();
      const Array result = job.run({.executor = rounding == FE_UPWARD ? &inheriting : nullptr});
      EXPECT_EQ(OddFloatMode::fingerprint(), before);
      mode.reset();
      EXPECT_TRUE(same(job.want, result)) << job.name;
    }
  }
}

TEST(Determinism, RoutingIgnoresTheCallersFloatMode) {
  Random random(2);
  const Tensor logits = random_tensor(random, Format::float32, {20, 16}, Texture::normal);
  const auto weights = [&] {
    std::vector<std::int32_t> ids(80);
    std::vector<float> result(80);
    route(logits, ids, result, {4});
    return result;
  };
  const std::vector<float> want = weights();
  const OddFloatMode mode(FE_DOWNWARD);
  EXPECT_EQ(weights(), want);
}

TEST(Determinism, TheTraceCoversTheOutputOnce) {
  const Trial trial({.m = 300, .n = 500, .k = 600});
  std::atomic<std::int64_t> area = 0;
  const auto record = [&](const TraceEvent& event) {
    EXPECT_LE(event.begin, event.end);
    EXPECT_LT(event.worker, 3);
    if (std::string_view(event.phase) == "multiply") area += event.rows * event.columns;
  };
  EXPECT_TRUE(same(trial.run(), trial.run({.threads = 3, .trace = record})));
  EXPECT_EQ(area, 300 * 500);
}

// What the OpenMP specification lets a host do.
TEST(OpenMp, TheTeamMayBeSmallerThanAskedFor) {
  const int dynamic = omp_get_dynamic();
  omp_set_dynamic(1);
  expect_same_bits({.threads = 64});
  omp_set_dynamic(dynamic);
}

TEST(OpenMp, AHostMayCallFromItsOwnParallelRegion) {
  const Job job = layer_job({.tokens = 150});
  const int levels = omp_get_max_active_levels();
  for (const int allowed : {1, 2}) {
    omp_set_max_active_levels(allowed);
#pragma omp parallel num_threads(2)
    EXPECT_TRUE(same(job.want, job.run({.threads = 3}))) << allowed << " active levels";
  }
  omp_set_max_active_levels(levels);
}

TEST(OpenMp, AFloatModeThatAHostLeftInThePoolHasNoEffect) {
  thread_local std::optional<OddFloatMode> mode;
  const Job& job = jobs().front();
#pragma omp parallel num_threads(3)
  if (omp_get_thread_num() > 0) mode.emplace(FE_UPWARD);
  EXPECT_TRUE(same(job.want, job.run({.threads = 3})));
#pragma omp parallel num_threads(3)
  mode.reset();
}

TEST(OpenMp, TheHostsThreadCountIsFollowedAndKept) {
  const int usual = omp_get_max_threads();
  omp_set_num_threads(5);
  expect_same_bits({.threads = 3});
  EXPECT_TRUE(succeeds_in_child([] { return true; }));
  EXPECT_EQ(omp_get_max_threads(), 5);
  if (std::getenv("TILEFOLD_THREADS") == nullptr) {
    EXPECT_EQ(threads(), std::min(5, omp_get_thread_limit()));
  }
  omp_set_num_threads(usual);
}

}  // namespace
}  // namespace tilefold::test
