// What only the emulator can arrange or see.
#include "tests/cuda/emulator.hpp"

#include "tests/cuda/harness.hpp"

namespace tilefold::test {
namespace {

/// Each test gets a device that has not been initialized.
class NewDevice : public Gpu {
 protected:
  void SetUp() override {
    static int ordinal = 0;
    emulator().device.ordinal = ++ordinal;
  }
  void TearDown() override { emulator() = {}; }

  static std::string device_error(const std::function<void()>& call = cuda::initialize) {
    return refusal<cuda::DeviceError>(call);
  }

  static int launches_of(const char* kernel) {
    int total = 0;
    for (const auto& [name, count] : emulator().launches) total += says(name, kernel) ? count : 0;
    return total;
  }
};

TEST_F(NewDevice, NoGpu) {
  emulator().present = false;
  EXPECT_TRUE(says(device_error(), "initialize: no GPU was found"));
}

TEST_F(NewDevice, AnotherArchitecture) {
  emulator().device.capability = 100;
  EXPECT_TRUE(
      says(device_error(), "has compute capability 10.0, but the CUDA back end needs Hopper"));
}

TEST_F(NewDevice, TooLittleMemoryAndThenEnough) {
  const std::int64_t memory = std::exchange(emulator().device.memory, 1000);
  EXPECT_TRUE(says(device_error(), "too little memory"));
  emulator().device.memory = memory;
  cuda::initialize();

  const Trial trial({.pairing = precise_int8});
  const cuda::Problem call = problem(trial);
  emulator().device.memory = 0;
  EXPECT_TRUE(says(device_error([&] { cuda::pack(trial.w); }), "pack: the GPU has too little"));
  EXPECT_TRUE(says(device_error([&] { cuda::matmul(call.a, call.w, call.out); }),
                   "matmul: the GPU has too little"));
}

TEST_F(NewDevice, TheFirstPackRefusesAGpuThatGivesWrongNumbers) {
  const Tensor w(Format::int8, {4, 4});
  for (const bool faulty : {true, false}) {  // even if it would pass a second time
    emulator().faulty = faulty;
    EXPECT_TRUE(says(device_error([&] { cuda::pack(w); }), "failed the self-check"));
  }
}

TEST_F(NewDevice, TheSelfCheckRunsOnceAndNeverDuringCapture) {
  const auto first_call = [] { cuda::pack(Tensor(Format::int8, {4, 4}), {}, {test_stream()}); };
  EXPECT_TRUE(says(refusal([&] { capture(first_call); }), "before capturing a graph"));
  emulator().launches.clear();
  cuda::initialize();
  for (const char* kernel :
       {"WideProduct", "NarrowProduct", "ConvertRows", "FoldRows", "DecodeRows", "ExpandWeights",
        "ListTiles", "SortSlots", "CombineSlots", "SortAndConvert", "NarrowWithSequel",
        "PrepareOperands"}) {
    EXPECT_GT(launches_of(kernel), 0) << kernel;
  }
  emulator().launches.clear();
  cuda::initialize();
  EXPECT_TRUE(emulator().launches.empty());
}

TEST_F(NewDevice, MemoryOfAnotherDeviceIsRefused) {
  const Trial trial({});
  const cuda::Problem call = problem(trial);
  emulator().device.ordinal = 0;
  EXPECT_TRUE(
      says(refusal([&] { cuda::matmul(call.a, call.w, call.out); }), "the weights are on GPU"));
  EXPECT_TRUE(says(refusal([&] { cuda::matmul(call.a, cuda::pack(trial.w), call.out); }),
                   "a is not on the current GPU"));
}

TEST_F(NewDevice, OrdinaryMxfp4StaysOnTheTensorCores) {
  cuda::initialize();
  for (const Texture texture : {Texture::normal, Texture::student, Texture::outlier_columns}) {
    // `precise` always launches the repair, since only the device knows if a row is massive.
    constexpr Pairing per_token = {{}, {Format::mxfp4}, InputFormat::per_token};
    emulator().launches.clear();
    check({.pairing = per_token, .m = 32, .n = 20, .k = 2880, .texture = texture});
    EXPECT_EQ(launches_of("NarrowProduct"), 1);
    EXPECT_EQ(launches_of("ExpandWeights"), 0);
    check({.pairing = per_token, .m = 65, .n = 20, .k = 2880, .texture = texture});
    EXPECT_EQ(launches_of("WideProduct"), 1);
    EXPECT_EQ(launches_of("DirectSums"), 0);
  }
}

TEST_F(NewDevice, AlignedFloatsTakeTheUnrolledEpilogue) {
  cuda::initialize();
  const auto unrolls = [&](const Case& spec) {
    emulator().unrolled_epilogues = 0;
    run(Trial(spec));
    forget();
    return emulator().unrolled_epilogues > 0;
  };
  for (const Case& spec : unrolled_cases()) EXPECT_TRUE(unrolls(spec)) << spec.seed;
  EXPECT_TRUE(unrolls({.m = 40, .n = 8, .activation = ActivationKind::swiglu}));
  EXPECT_FALSE(unrolls({.m = 40, .n = 9}));
  EXPECT_FALSE(unrolls({.m = 40, .n = 8, .bias = Format::int32}));
}

TEST_F(NewDevice, ALayerOfFewSlotsIsFourLaunches) {
  cuda::initialize();
  for (const Format format : {Format::int8, Format::mxfp4}) {
    for (const InputFormat input : {InputFormat::precise, InputFormat::per_token}) {
      for (const std::int64_t tokens : {1, 64}) {
        Layer layer({.gate_up = {format},
                     .input = input,
                     .tokens = tokens,
                     .top_k = 4,
                     .experts = 32,
                     .biases = true});
        make_foldable(layer);
        emulator().launches.clear();
        EXPECT_TRUE(same(View(layer.run()), run(layer))) << layer.describe();
        EXPECT_EQ(launches_of(""), 4) << layer.describe();
        forget();
      }
    }
  }
}

TEST_F(NewDevice, ALayerAtOneTokenIsFourLaunchesOnEveryPath) {
  cuda::initialize();
  for (const LayerCase& spec : one_token_layers()) {
    emulator().launches.clear();
    const Layer layer(spec);
    check(layer);
    EXPECT_EQ(launches_of(""), 4) << layer.describe();
  }
}

TEST_F(NewDevice, WeightsAreExpandedAFewMatricesAtATime) {
  cuda::initialize();
  for (const Pairing& pairing : {precise_mxfp4, Pairing{{}, {Format::mxfp8_e5m2}}}) {
    emulator().launches.clear();
    check({.pairing = pairing,
           .m = 170,
           .n = 100,
           .k = 1100,
           .texture = Texture::hostile,
           .split = Split::along_m,
           .list_kind = Groups::Kind::pairs,
           .list = {4, 3, 0, 2, 2, 1, 4, 1},
           .experts = 5});
    EXPECT_GE(launches_of("WideProduct"), 3);
  }
}

}  // namespace
}  // namespace tilefold::test
