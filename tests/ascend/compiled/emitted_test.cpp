// The emitted kernels, through Huawei's compiler and then on the host against the CPU's results.
#include <random>
#include <set>

#include "ascend/host/memories.hpp"
#include "tests/ascend/compiled/loaded.hpp"
#include "tests/ascend/layers.hpp"

namespace tilefold::ascend::detail {
namespace {

using enum KernelKind;

void expect_compiles(const Emitted& kernel) {
  SCOPED_TRACE(kernel.manifest.target + ": " + kernel.manifest.description);
  EXPECT_TRUE(kernel.has("@" + kernel.manifest.entry + "_mix_aic"));
  EXPECT_TRUE(kernel.has("@" + kernel.manifest.entry + "_mix_aiv"));
  // It kept its double buffers, and needs nothing that the manifest does not list.
  EXPECT_EQ(kernel.lowered.notes, std::vector<std::string>());
  EXPECT_FALSE(kernel.has("infer_workspace_shape"));
  EXPECT_FALSE(kernel.has("infer_sync_block_lock"));
}

TEST(Compiler, TakesEveryInt8KernelForTheA3AndThe950) {
  const MatmulShape shape{Format::int8, 1000, 4100, 1024};
  const std::vector<Index> eight(8);
  for (const auto& [chip, target] :
       {std::pair{"ascend910b1", "Ascend910_9382"}, {"ascend950", "Ascend950PR_9589"}}) {
    for (Case it : {Case{matmul, shape, {}, {}, {.resident_a = true}},
                    Case{grouped, shape, eight, {}, {}, {.weights = WeightLayout::nz}},
                    Case{swiglu, shape, eight, RowSchedule::row_blocks},
                    Case{swiglu, shape, eight, RowSchedule::split_columns, {}, {.bias = true}},
                    Case{grouped_k, shape, eight, {}, {}, {.bias = true}},
                    Case{all_to_all, shape, {}, {}, {}, {.bias = true, .exchange = {8}}}}) {
      it.others.target = target;
      const Emitted kernel(find_chip(chip), it);
      expect_compiles(kernel);
      EXPECT_TRUE(kernel.has("@mma_tile_int8_t_to_int32_t_tb("));
      EXPECT_EQ(kernel.has("INTER_BLOCK_SYNCHRONIZATION"),
                it.schedule == RowSchedule::split_columns);
    }
  }
}

TEST(Memories, ATinyArgumentStaysInPlaceAsTheCoresTouchTheirOwn) {
  Recording recording{find_chip("ascend910b1")};
  const std::vector<Argument> arguments = {{"a", "int8", {7}}};
  std::vector<std::string> contents = {"1234567"};
  Memories memories(recording, arguments, contents, 0, true);
  const auto place = [&] { return memories.read(Memory::global, Word{1} << argument_shift, 7); };
  const std::byte* first = place();
  for (int core = 0; core < recording.cores(); ++core) {
    memories.begin(core);
    memories.write(recording.kind(core) == CoreKind::cube ? Memory::l1 : Memory::ub, 0, 1);
    ASSERT_EQ(place(), first);
  }
}

TEST(Executed, MxKernelsMatchTheCpu) {
  const Chip chip = with_cores(2, "ascend950");
  const EmitOptions extras{.output_format = Format::float16, .bias = true};
  for (const auto& [it, call] :
       {// The planner's largest tile, with its deepest slices and a shallow last one.
        std::pair{Case{matmul, {Format::mxfp4, 256, 300, 2112}}, "fp4x2_e2m1"},
        // Scales for two slices at a time, and tiles that are no multiple of a register.
        {{matmul,
          {Format::mxfp8_e4m3, 75, 203, 704},
          {},
          {},
          {{}, false, 32, 96, 128, 256},
          extras},
         "@mmadmxL1_float8_e4m3_t"},
        {{matmul, {Format::mxfp8_e5m2, 40, 333, 576}, {}, {}, {{}, true, 32, 64, 256}},
         "@mmadmxL1_float8_e5m2_t"},
        {{matmul, {Format::mxfp4, 1, 1, 64}, {}, {}, {0}}, "fp4x2_e2m1"}}) {
    Loaded kernel(chip, it);
    kernel.expect_right();
    expect_compiles(kernel.emitted());
    EXPECT_TRUE(kernel.emitted().has(call));
  }
}

TEST(Executed, Float16ABiasAndNzWeights) {
  const EmitOptions all{
      .output_format = Format::float16, .bias = true, .weights = WeightLayout::nz};
  const TilingOptions small{{}, false, 32, 64, 128};
  for (const char* chip : {"ascend910b1", "ascend950"}) {
    Loaded dense(with_cores(2, chip), {matmul, {Format::int8, 45, 203, 333}, {}, {}, small, all});
    dense.expect_right(2);
    EXPECT_TRUE(dense.emitted().has("@load_gm_to_cbuf_2d_int8_t("));
  }
  Loaded(with_cores(2), {swiglu,
                         {Format::int8, 45, 202, 300},
                         {5, 0, 40},
                         {},
                         {},
                         {.bias = true, .weights = WeightLayout::nz}})
      .expect_right(2);
}

TEST(Executed, OneKernelTakesAnyGroupsAlongK) {
  const MatmulShape shape{Format::int8, 45, 150, 400};
  for (const char* chip : {"ascend910b1", "ascend950"}) {
    Loaded kernel(with_cores(2, chip),
                  {grouped_k, shape, {13, 0, 380, 7}, {}, {{}, {}, 32, 128, 128}, {.bias = true}});
    kernel.expect_right();
    // Ends that fall, or pass K, are held to the end before and to K.
    kernel.regroup({0, 129, 0, 271});
    const std::array<Index, 4> wild = {-7, 129, 20, Index{1} << 40};
    kernel.file("group_ends.bin").assign(reinterpret_cast<const char*>(wild.data()), sizeof wild);
    kernel.expect_right(1);
  }
}

TEST(Executed, GroupsOfRowsAndAnInt8AllToAllOnThe950) {
  const Chip chip = with_cores(2, "ascend950");
  const MatmulShape shape{Format::int8, 45, 150, 400};
  Loaded(chip, {grouped, shape, {5, 0, 40}, {}, {.resident_a = true}}).expect_right(2);
  Loaded(chip, {all_to_all, shape}).expect_right(2);
}

TEST(Executed, AllToAllReusesItsRing) {
  // Six chunks, the last of them short.
  const TilingOptions small{{}, {}, 16, 64, 128};
  const EmitOptions exchange{.bias = true, .exchange = {3, 6}};
  Loaded(with_cores(2), {all_to_all, {Format::int8, 85, 150, 3 * 201}, {}, {}, small, exchange})
      .expect_right(2);
  Loaded(with_cores(2, "ascend950"),
         {all_to_all, {Format::mxfp8_e4m3, 85, 150, 3 * 192}, {}, {}, small, exchange})
      .expect_right(2);
}

TEST(Executed, RowsTooLongForOneTransferGoThroughPanels) {
  // Through the ring, copied whole, and with weights that need no copy.
  for (const auto& [m, k, layout] : {std::tuple{Index{3}, Index{65535}, WeightLayout::nd},
                                     {50, 65537, WeightLayout::nd},
                                     {3, 70001, WeightLayout::nz}}) {
    Loaded kernel(
        with_cores(2),
        {matmul, {Format::int8, m, 35, k}, {}, {}, {{}, {}, 16, 32}, {.weights = layout}});
    const auto loads = kernel.expect_right(2).cores[0][Pipe::mte2].instructions;
    // Two for each slice of each tile, and none for a single row.
    EXPECT_LE(loads, 2 * divide_up(k, 512) * divide_up(m, 16) * 2);
  }
}

// TILEFOLD_ASCEND_SWEEP=COUNT makes a longer run, which also takes larger shapes.
TEST(Executed, ASampleOfRealLayersAndOddShapes) {
  const char* wish = std::getenv("TILEFOLD_ASCEND_SWEEP");
  const int count = wish != nullptr ? std::stoi(wish) : 4;
  const Index most_multiply_adds = Index{1} << (wish != nullptr ? 33 : 30);
  const std::vector<MatmulShape> layers = real_layers();
  std::mt19937 random(1);
  for (int done = 0; done < count;) {
    const auto up_to = [&](Index most) { return 1 + Index(random() % most); };
    const MatmulShape shape =
        done % 4 < 3 ? layers[random() % layers.size()]
                     : MatmulShape{Format::int8, up_to(200), up_to(13000), up_to(5000)};
    if (round_up(shape.m, fractal) * shape.n * shape.k > most_multiply_adds) continue;
    const Chip& chip = find_chip(random() % 2 == 0 ? "ascend910b1" : "ascend910b3");
    Loaded kernel(chip, {matmul, shape});
    kernel.expect_right(1);
    std::printf("%s: %s\n", chip.name.c_str(), kernel.emitted().manifest.description.c_str());
    ++done;
  }
}

// These are the model's times, which do not depend on the host.
TEST(Modelled, EmittedKernelsComeNearTheBuiltInOnes) {
  for (const auto& [name, shape, least] :
       {std::tuple{"ascend950", MatmulShape{Format::mxfp4, 8448, 12288, 4096}, 0.70},
        {"ascend950", {Format::mxfp4, 128, 81920, 4096}, 0.85},
        {"ascend910b1", {Format::int8, 32, 1024, 65535}, 0.70}}) {
    const Chip& chip = find_chip(name);
    const auto [format, m, n, k] = shape;
    const Program built_in =
        matmul_kernel(chip, {format, {m, k}, nullptr}, {format, {n, k}, nullptr},
                      {Format::bfloat16, {m, n}, nullptr}, plan_tiling(chip, shape));
    Emitted kernel(chip, {matmul, shape});
    const HostRun run = run_on_host({kernel.manifest, kernel.lowered}, chip, kernel.contents(),
                                    {.multiplies = false});
    const double share = simulate(built_in).time_us / simulate(run.program).time_us;
    EXPECT_GE(share, least) << kernel.manifest.description;
    std::printf("%.1f%%: %s\n", 100 * share, kernel.manifest.description.c_str());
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

void expect_every_wait_matters(Loaded& kernel, std::size_t fewest_waits) {
  std::set<std::pair<Event, int>> waits;
  std::set<Event> events;
  kernel.run({.omit = [&](const Instruction& it, CoreKind kind) {
    if (const auto event = event_of(it, kind); event && is_wait(it)) {
      waits.emplace(*event, it.line.number);
      events.insert(*event);
    }
    return false;
  }});
  ASSERT_GE(waits.size(), fewest_waits);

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
      is_spoiled = kernel.wrong_values(kernel.run({seed, omit}).contents) > 0;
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
  expect_every_wait_matters(dense, 20);
  Loaded fused(
      with_cores(2),
      {swiglu, {Format::int8, 70, 140, 200}, {50, 0, 20}, RowSchedule::split_columns, small});
  expect_every_wait_matters(fused, 30);
  Loaded mx(with_cores(1, "ascend950"),
            {matmul, {Format::mxfp4, 60, 130, 1024}, {}, {}, {{}, false, 32, 64, 256, 512}});
  expect_every_wait_matters(mx, 20);
}

TEST(Executed, ARemovedBarrierWithinTheVectorPipeIsReported) {
  Loaded kernel(with_cores(1), {matmul, {Format::int8, 20, 64, 64}});
  const HostRun run = kernel.run({.omit = [](const Instruction& it, CoreKind) {
    return it.op == Op::pipe_barrier && it.pipe == Pipe::vector;
  }});
  const std::vector<Fault> faults = check(run.program);
  ASSERT_FALSE(faults.empty());
  EXPECT_TRUE(faults[0].mend.starts_with("add PipeBarrier<V> before lowered.mlir:"))
      << faults[0].mend;
}

}  // namespace
}  // namespace tilefold::ascend::detail
