// The emitted kernels, through Huawei's compiler and then on the host against the CPU's results.
#include <gtest/gtest.h>

#include <fstream>
#include <map>
#include <set>

#include "ascend/host/run.hpp"
#include "ascend/host/sample.hpp"
#include "tilefold/ascend.hpp"

namespace tilefold::ascend::detail {
namespace {

using enum KernelKind;

struct Case {
  KernelKind kind;
  MatmulShape shape;
  std::vector<Index> counts = {};
  RowSchedule schedule = RowSchedule::automatic;
  TilingOptions tiling = {};
};

/// A few cores make a small shape take several rounds.
Chip with_cores(int cores) {
  Chip chip = find_chip("ascend910b1");
  chip.cube_cores = cores;
  return chip;
}

/// An emitted kernel in a folder, and what the compiler makes of it.
struct Emitted {
  std::map<std::string, std::string> files;
  Manifest manifest;
  Lowered lowered;

  Emitted(const Chip& chip, const Case& it, const std::string& target = {}) {
    const Workshop folder;
    const Index groups = std::max<Index>(1, std::ssize(it.counts));
    for (const auto& [name, contents] :
         emit(chip, it.shape, {it.kind, groups, it.schedule, it.tiling, target})) {
      std::ofstream(folder / name) << (files[name] = contents);
    }
    manifest = read_manifest(folder / "");
    lowered = lower(folder / "", manifest);
  }

  bool has(const std::string& text) const { return lowered.text.find(text) != std::string::npos; }
};

class Loaded {
 public:
  Loaded(const Chip& chip, const Case& it)
      : chip_(chip), case_(it), emitted_(chip, it), kernel_(emitted_.manifest, emitted_.lowered) {
    regroup(it.counts);
  }

  void regroup(const std::vector<Index>& counts) {
    for (const auto& [name, contents] : sample_data(case_.kind, case_.shape, counts)) {
      emitted_.files[name] = contents;
    }
  }
  std::string& file(const std::string& name) { return emitted_.files[name]; }

  HostRun run(const RunOptions& options = {}) {
    return run_on_host(kernel_, chip_, files(&Argument::file), options);
  }

  Index wrong_values(const HostRun& run) {
    Agreement agreement;
    agreement.add(emitted_.manifest, run.contents, files(&Argument::expected_file));
    EXPECT_GE(agreement.values, case_.shape.m * case_.shape.n / 2);
    return agreement.wrong;
  }

  /// Returns the model's account of the last order.
  Simulation expect_right(int orders = 3) {
    SCOPED_TRACE(emitted_.manifest.description);
    EXPECT_EQ(emitted_.lowered.notes, std::vector<std::string>());
    for (int seed = 1; seed < orders; ++seed) EXPECT_EQ(wrong_values(run({Word(seed)})), 0);
    const HostRun last = run();
    EXPECT_TRUE(last.ended);
    EXPECT_EQ(wrong_values(last), 0);
    for (const Fault& fault : check(last.program)) ADD_FAILURE() << to_string(fault);
    return simulate(last.program);
  }

 private:
  std::vector<std::string> files(std::string (Argument::*name)() const) {
    std::vector<std::string> all;
    all.reserve(emitted_.manifest.arguments.size());
    for (const Argument& it : emitted_.manifest.arguments) all.push_back(file((it.*name)()));
    return all;
  }

  Chip chip_;
  Case case_;
  Emitted emitted_;
  HostKernel kernel_;
};

void expect_compiles(const Emitted& kernel) {
  SCOPED_TRACE(kernel.manifest.target + ": " + kernel.manifest.description);
  EXPECT_TRUE(kernel.has("@" + kernel.manifest.entry + "_mix_aic"));
  EXPECT_TRUE(kernel.has("@" + kernel.manifest.entry + "_mix_aiv"));
  // It kept its double buffers, and needs nothing that the manifest does not list.
  EXPECT_EQ(kernel.lowered.notes, std::vector<std::string>());
  EXPECT_FALSE(kernel.has("infer_workspace_shape"));
  EXPECT_FALSE(kernel.has("infer_sync_block_lock"));
}

TEST(Compiler, TakesEveryInt8KernelForEveryGeneration) {
  const MatmulShape shape{Format::int8, 1000, 4100, 1000};
  const std::vector<Index> eight(8);
  for (const auto& [chip, target] : {std::pair{"ascend910b3", "Ascend910B3"},
                                     {"ascend910b1", "Ascend910_9382"},
                                     {"ascend950", "Ascend950PR_9589"}}) {
    for (const Case& it :
         {Case{matmul, shape, {}, {}, {.resident_a = false}},
          Case{matmul, shape, {}, {}, {.resident_a = true}}, Case{grouped, shape, eight},
          Case{swiglu, shape, eight, RowSchedule::row_blocks},
          Case{swiglu, shape, eight, RowSchedule::split_columns}}) {
      const Emitted kernel(find_chip(chip), it, target);
      expect_compiles(kernel);
      EXPECT_TRUE(kernel.has("@mma_tile_int8_t_to_int32_t_tb("));
      EXPECT_EQ(kernel.has("INTER_BLOCK_SYNCHRONIZATION"),
                it.schedule == RowSchedule::split_columns);
    }
  }
}

TEST(Compiler, TakesTheMxKernels) {
  for (const auto& [shape, call] :
       {std::pair{MatmulShape{Format::mxfp4, 8448, 4096, 4096}, "fp4x2_e2m1"},
        {{Format::mxfp4, 700, 5000, 67 * 64}, "fp4x2_e2m1"},
        {{Format::mxfp8_e4m3, 100, 2900, 2880}, "@mmadmxL1_float8_e4m3_t"},
        {{Format::mxfp8_e5m2, 1, 33, 1024}, "@mmadmxL1_float8_e5m2_t"}}) {
    const Emitted kernel(find_chip("ascend950"), {matmul, shape});
    expect_compiles(kernel);
    EXPECT_TRUE(kernel.has(call));
    // Each slice's sums go to the vector cores, half to each, since L0C cannot add them.
    EXPECT_TRUE(kernel.has("@fixpipe_nz2nd_dual_float_to_float_4d_to_2d_ubuf("));
  }
}

TEST(Executed, W8a8IsExactAndResidencyLoadsALess) {
  const MatmulShape shape{Format::int8, 141, 1003, 700};
  const auto loaded_bytes = [&](bool resident) {
    Loaded kernel(with_cores(3), {matmul, shape, {}, {}, {{}, resident, 80, 128, 256}});
    return kernel.expect_right().summary(CoreKind::cube, Pipe::mte2).total_bytes;
  };
  const Index streamed = loaded_bytes(false);
  const Index a_bytes = shape.m * shape.k;
  // Streamed, A comes once for each of 8 tiles along N. Resident, for at most two cores.
  EXPECT_LE(loaded_bytes(true), streamed - 5 * a_bytes);
}

TEST(Executed, W8a8OnAWholeChipSplitsItsTilesAmongTheCores) {
  Loaded kernel(find_chip("ascend910b1"), {matmul, {Format::int8, 250, 760, 1100}});
  EXPECT_EQ(kernel.expect_right(2).idle_cores(CoreKind::cube), 0);
}

TEST(Executed, NarrowTilesAvoidTheFaultyLoadOfTheDeviceLibrary) {
  // Without the remedy the first two overflow L0B, in a whole slice and in a last one, and the
  // third reads past its buffer in L1.
  for (const auto& [n, k, columns, depth] : {std::array<Index, 4>{512 + 384, 512, 512, 256},
                                             {240, 512 + 320, 256, 512},
                                             {512 + 96, 257, 512, 128}}) {
    const MatmulShape shape{Format::int8, 5, n, k};
    const TilingOptions tiling{{}, false, 16, columns, depth};
    Loaded(with_cores(1), {matmul, shape, {}, {}, tiling}).expect_right(1);
  }
  Loaded(with_cores(1), {swiglu, {Format::int8, 5, 480, 256}, {5}, {}, {{}, true, 16, 512, 256}})
      .expect_right(1);
}

TEST(Executed, TheSmallestShapesAndSingleBuffers) {
  Loaded(with_cores(2), {matmul, {Format::int8, 1, 1, 1}}).expect_right();
  Loaded(with_cores(2), {swiglu, {Format::int8, 3, 2, 33}, {3}}).expect_right();
  Loaded(with_cores(2), {matmul, {Format::int8, 70, 200, 130}, {}, {}, {0, {}, 32, 64, 64}})
      .expect_right();
}

TEST(Executed, OneGroupedKernelTakesAnyGroupList) {
  const MatmulShape shape{Format::int8, 150, 300, 200};
  Loaded kernel(with_cores(5), {grouped, shape, {150, 0, 0, 0}, {}, {{}, {}, 48, 64, 128}});
  kernel.expect_right();
  for (const std::vector<Index>& counts :
       {std::vector<Index>{0, 0, 0, 150}, {1, 49, 0, 100}, {37, 38, 37, 38}}) {
    kernel.regroup(counts);
    kernel.expect_right(2);
  }

  // Ends that fall, or pass M, are held to the end before and to M.
  kernel.regroup({0, 60, 0, 90});
  const std::array<Index, 4> wild = {-7, 60, 20, Index{1} << 40};
  kernel.file("group_ends.bin").assign(reinterpret_cast<const char*>(wild.data()), sizeof wild);
  kernel.expect_right(1);
}

TEST(Executed, FusedSwigluIsWithinOneStepInBothSchedules) {
  // Five row blocks on 24 cores, and six tiles along N, the last with an edge.
  const MatmulShape shape{Format::int8, 150, 2 * 333, 300};
  const std::vector<Index> counts = {0, 70, 0, 1, 79, 0};
  const auto idle_cores = [&](RowSchedule schedule, bool resident) {
    Loaded kernel(find_chip("ascend910b1"),
                  {swiglu, shape, counts, schedule, {{}, resident, 48, 128, 128}});
    return kernel.expect_right().idle_cores(CoreKind::cube);
  };
  EXPECT_EQ(idle_cores(RowSchedule::row_blocks, true), 24 - 5);
  EXPECT_EQ(idle_cores(RowSchedule::split_columns, false), 0);
}

TEST(Executed, ARowOfZerosHasTheScaleAndTheCodesZero) {
  Loaded kernel(with_cores(2), {swiglu, {Format::int8, 9, 100, 40}, {9}});
  std::fill_n(kernel.file("a.bin").begin(), 40, 0);
  std::fill_n(kernel.file("out.expected.bin").begin(), 50, 0);
  std::fill_n(kernel.file("out_scales.expected.bin").begin(), sizeof(float), 0);
  kernel.expect_right();
}

/// A flag of one kind of core, whichever end an instruction is at. Cross-core flags have no pipes.
using Event = std::tuple<Pipe, Pipe, int, CoreKind>;

std::optional<Event> event_of(const Instruction& it, CoreKind kind) {
  if (it.op == Op::set) return Event{it.pipe, it.peer, it.id, kind};
  if (it.op == Op::wait) return Event{it.peer, it.pipe, it.id, kind};
  if (it.op != Op::cross_core_set && it.op != Op::cross_core_wait) return std::nullopt;
  return Event{{}, {}, it.id, {}};
}

bool is_wait(const Instruction& it) { return it.op == Op::wait || it.op == Op::cross_core_wait; }

void expect_every_wait_matters(Loaded& kernel) {
  std::set<std::pair<Event, int>> waits;
  std::set<Event> events;
  kernel.run({.omit = [&](const Instruction& it, CoreKind kind) {
    if (const auto event = event_of(it, kind); event && is_wait(it)) {
      waits.emplace(*event, it.line.number);
      events.insert(*event);
    }
    return false;
  }});
  ASSERT_GT(waits.size(), 30U);

  for (const auto& wait : waits) {
    const HostRun run = kernel.run({.omit = [&](const Instruction& it, CoreKind kind) {
      return is_wait(it) && event_of(it, kind) == wait.first && it.line.number == wait.second;
    }});
    EXPECT_FALSE(check(run.program).empty()) << "the wait at line " << wait.second;
  }

  // Without its sets too, no count gives a wait away. Then the checker must find the race, or
  // other flags give the same order, and every order of the pipes must give the right result.
  int reported = 0;
  int spoiled = 0;
  for (const Event& event : events) {
    const auto omit = [&](const Instruction& it, CoreKind kind) {
      return event_of(it, kind) == event;
    };
    const bool is_reported = !check(kernel.run({0, omit}).program).empty();
    bool is_spoiled = false;
    for (Word seed = 1; seed <= 12 && !is_spoiled; ++seed) {
      is_spoiled = kernel.wrong_values(kernel.run({seed, omit})) > 0;
    }
    EXPECT_TRUE(is_reported || !is_spoiled) << "event " << std::get<int>(event);
    reported += int(is_reported);
    spoiled += int(is_spoiled);
  }
  EXPECT_GT(2 * spoiled, reported);
  std::printf(
      "%zu waits, on %zu flags. Without a flag: %d reported, of which %d spoil the result\n",
      waits.size(), events.size(), reported, spoiled);
}

TEST(Executed, RemovingAnyWaitIsReportedOrHarmless) {
  const TilingOptions small{{}, false, 32, 64, 64};
  Loaded dense(with_cores(1), {matmul, {Format::int8, 60, 130, 200}, {}, {}, small});
  expect_every_wait_matters(dense);
  Loaded fused(
      with_cores(2),
      {swiglu, {Format::int8, 70, 140, 200}, {50, 0, 20}, RowSchedule::split_columns, small});
  expect_every_wait_matters(fused);
}

}  // namespace
}  // namespace tilefold::ascend::detail
