// The model and the checker on programs small enough to work out by hand.
#include "tests/ascend/cases.hpp"

namespace tilefold::ascend {
namespace {

/// A cycle is a microsecond, and nothing has a latency.
Chip plain_chip() {
  Chip chip = small_chip("ascend950", 2);
  chip.megahertz = chip.memory_efficiency = 1;
  chip.launch_us = chip.l2_latency_us = chip.memory_latency_us = chip.setup_cycles = 0;
  chip.bank_penalty = 0;
  chip.memory_bandwidth = 32e6;
  chip.l2_bandwidth = 1e9;
  return chip;
}

double ones(std::span<const Values> /*inputs*/, std::int64_t /*row*/, std::int64_t /*column*/) {
  return 1;
}

/// 4096 bytes in global memory, and room for them in each of two vector cores.
struct Bench {
  Program program;
  Core core = program.vector(0);
  Core other = program.vector(2);
  Buffer x = program.input("x", {Format::int8, {16, 256}, nullptr});
  Buffer y = program.workspace("y", Format::int8, 16, 256);
  Buffer ub = core.allocate("ub", Memory::ub, Format::int8, 16, 256);
  Buffer other_ub = other.allocate("other", Memory::ub, Format::int8, 16, 256);

  explicit Bench(const Chip& chip = plain_chip()) : program(chip) {}

  void order(Pipe from, Pipe to) const {
    core.set_flag(from, to, 0);
    core.wait_flag(from, to, 0);
  }
  std::vector<FaultKind> kinds() const {
    std::vector<FaultKind> all;
    for (const Fault& fault : check(program)) all.push_back(fault.kind);
    return all;
  }
};

using Kinds = std::vector<FaultKind>;

TEST(AscendTiming, TransfersShareMemoryAndHitL2) {
  Bench alone;
  alone.core.copy(alone.ub, alone.x);
  EXPECT_DOUBLE_EQ(simulate(alone.program).time_us, 4096.0 / 32);
  alone.core.copy(alone.ub, alone.x);
  EXPECT_DOUBLE_EQ(simulate(alone.program).time_us, 4096.0 / 32 + 4096.0 / 128);

  Bench both;
  both.core.copy(both.ub, both.x, {.bypass_l2 = true});
  both.other.copy(both.other_ub.columns(0, 128), both.x.columns(0, 128), {.bypass_l2 = true});
  const Simulation shared = simulate(both.program);
  EXPECT_DOUBLE_EQ(shared.time_us, (4096.0 + 2048) / 32);
  EXPECT_DOUBLE_EQ(shared.cores[4][Pipe::mte2].busy_us, 2048.0 / 16);
  EXPECT_EQ(shared.memory_bytes, 4096 + 2048);
  EXPECT_EQ(shared.idle_cores(CoreKind::vector), 2);
}

TEST(AscendTiming, L2EvictsTheOldestAndWritesItBack) {
  Chip chip = plain_chip();
  chip.l2 = 4096;
  Bench it(chip);
  it.core.copy(it.ub, it.x);
  it.order(Pipe::mte2, Pipe::mte3);
  it.core.copy(it.y, it.ub);
  it.order(Pipe::mte3, Pipe::mte2);
  it.core.copy(it.ub, it.x);
  EXPECT_EQ(simulate(it.program).memory_bytes, 3 * 4096);
}

TEST(AscendTiming, PipesOverlapUnlessOrdered) {
  for (const bool drained : {false, true}) {
    Bench it;
    it.core.copy(it.ub, it.x);
    drained ? it.core.pipe_barrier_all() : it.core.pipe_barrier(Pipe::mte2);
    it.core.compute("fill", it.ub, {}, 3, ones);
    const Simulation simulation = simulate(it.program);
    EXPECT_DOUBLE_EQ(simulation.time_us, 3 * 4096.0 / 64 + (drained ? 128 : 0));
    EXPECT_EQ(simulation.bound().pipe, Pipe::vector);
    EXPECT_EQ(it.kinds().empty(), drained);
  }
}

TEST(AscendTiming, AReadSlowsWhileItsBankIsWritten) {
  for (const Bank bank : {Bank::lower, Bank::upper}) {
    Chip chip = plain_chip();
    chip.bank_penalty = 0.5;
    Bench it(chip);
    const Core cube = it.program.cube(0);
    const Buffer ping = cube.allocate("ping", Memory::l1, Format::int8, 16, 256);
    cube.copy(cube.allocate("pong", Memory::l1, Format::int8, 16, 256, bank), it.x);
    cube.copy(cube.allocate("a", Memory::l0a, Format::int8, 16, 256), ping);
    EXPECT_DOUBLE_EQ(simulate(it.program).cores[0][Pipe::mte1].busy_us,
                     bank == Bank::lower ? 24 : 16);
  }
}

TEST(AscendTiming, OnlyAnIdleCubeRefillsItsPipeline) {
  for (const bool pauses : {false, true}) {
    Chip chip = plain_chip();
    chip.setup_cycles = 10;
    Bench it(chip);
    const Core cube = it.program.cube(0);
    const Buffer a = cube.allocate("a", Memory::l0a, Format::int8, 16, 256);
    const Buffer b = cube.allocate("b", Memory::l0b, Format::int8, 16, 256);
    const Buffer c = cube.allocate("c", Memory::l0c, Format::int32, 16, 16);
    cube.mmad(c, a, b);
    if (pauses) cube.copy(cube.allocate("slow", Memory::l1, Format::int8, 16, 256), it.x);
    cube.pipe_barrier_all();
    cube.mmad(c, a, b);
    EXPECT_DOUBLE_EQ(simulate(it.program).cores[0][Pipe::mmad].busy_us, 2 * 8 + (pauses ? 20 : 10));
  }
}

TEST(AscendTiming, TheUnitFlagDrainsBehindTheCubeAndThe950ReachesUb) {
  for (const bool unit_flag : {false, true}) {
    Bench it;
    const Core cube = it.program.cube(0);
    const Buffer c = cube.allocate("c", Memory::l0c, Format::int32, 32, 32);
    cube.mmad(c, cube.allocate("a", Memory::l0a, Format::int8, 32, 256),
              cube.allocate("b", Memory::l0b, Format::int8, 32, 256), {.unit_flag = unit_flag});
    if (!unit_flag) cube.pipe_barrier_all();
    cube.copy(it.core.allocate("sums", Memory::ub, Format::int32, 32, 32), c,
              {.unit_flag = unit_flag});
    EXPECT_DOUBLE_EQ(simulate(it.program).time_us, 32 * 32 * 256.0 / 8192 + (unit_flag ? 0 : 16));
  }
  Bench older(find_chip("ascend910b1"));
  const Buffer c = older.program.cube(0).allocate("c", Memory::l0c, Format::int8, 16, 256);
  EXPECT_TRUE(error_of([&] {
                older.program.cube(0).copy(older.ub, c);
              }).ends_with("ascend910b1 has no path from L0C to UB"));
}

TEST(AscendCheck, ARaceIsFoundEvenWhenTimingHidesIt) {
  Bench it;
  const Buffer spare = it.core.allocate("spare", Memory::ub, Format::int8, 16, 256);
  it.core.copy(it.ub, it.x, {}, {"a.cpp", 1});
  it.core.compute("delay", spare, {}, 1000, ones);
  it.core.compute("use", spare, {it.ub.rows(15, 1)}, 1, ones, {"a.cpp", 2});
  EXPECT_EQ(reports(it.program),
            "unordered access: nothing orders the load on MTE2 at a.cpp:1 (vector core 0, writes) "
            "and the use on V at a.cpp:2 (vector core 0, reads) in 'ub' in UB\n"
            "  mend: add SetFlag<MTE2, V> after a.cpp:1 and WaitFlag<MTE2, V> before a.cpp:2\n"
            "  PipeBarrier<ALL> would hide it: this is a race\n");
}

TEST(AscendCheck, OrderIsTransitiveAndDisjointPartsNeedNone) {
  Bench it;
  it.core.copy(it.ub.columns(0, 100), it.x.columns(0, 100));
  it.core.compute("fill", it.ub.columns(100, 156), {}, 1, ones);
  it.order(Pipe::mte2, Pipe::vector);
  it.order(Pipe::vector, Pipe::mte3);
  it.core.copy(it.y, it.ub);
  EXPECT_EQ(reports(it.program), "");
  it.core.copy(it.ub.corner(1, 1), it.x.corner(1, 1));
  ASSERT_EQ(it.kinds(), Kinds{FaultKind::unordered_access});
  EXPECT_TRUE(check(it.program)[0].mend.starts_with("add SetFlag<MTE3, MTE2>"));
}

TEST(AscendCheck, ARaceBetweenCoresNeedsTheirBarrier) {
  for (const int joining : {0, 3, 4}) {
    Bench it;
    it.core.compute("fill", it.ub, {}, 1, ones);
    it.order(Pipe::vector, Pipe::mte3);
    it.core.copy(it.y, it.ub);
    for (int i = 0; i < joining; ++i) it.program.vector(i).cross_core_barrier(CoreKind::vector);
    it.other.copy(it.other_ub, it.y);
    const FaultKind kind = joining == 0 ? FaultKind::unordered_access : FaultKind::wait_in_vain;
    ASSERT_EQ(it.kinds(), joining == 4 ? Kinds{} : Kinds{kind});
    for (const Fault& fault : check(it.program)) EXPECT_FALSE(fault.hidden_by_barrier);
  }
}

TEST(AscendCheck, Deadlock) {
  Bench it;
  it.core.wait_flag(Pipe::mte2, Pipe::vector, 0, {"a.cpp", 1});
  it.core.set_flag(Pipe::vector, Pipe::mte2, 0, {"a.cpp", 2});
  it.core.wait_flag(Pipe::vector, Pipe::mte2, 0, {"a.cpp", 3});
  it.core.set_flag(Pipe::mte2, Pipe::vector, 0, {"a.cpp", 4});
  ASSERT_EQ(it.kinds(), Kinds{FaultKind::deadlock});
  EXPECT_TRUE(check(it.program)[0].mend.starts_with(
      "move SetFlag<V, MTE2>(0) at a.cpp:2 before WaitFlag<MTE2, V>(0) at a.cpp:1"));
}

TEST(AscendCheck, AMiscountIsTracedToItsLine) {
  for (const bool extra_set : {true, false}) {
    Bench it;
    it.order(Pipe::mte2, Pipe::vector);
    (it.core.*(extra_set ? &Core::set_flag : &Core::wait_flag))(Pipe::mte2, Pipe::vector, 0,
                                                                {"a.cpp", 7});
    it.order(Pipe::mte2, Pipe::vector);
    it.order(Pipe::mte2, Pipe::vector);
    ASSERT_EQ(it.kinds(), Kinds{extra_set ? FaultKind::flag_left_set : FaultKind::wait_in_vain});
    EXPECT_TRUE(check(it.program)[0].mend.ends_with("a.cpp:7"));
  }
}

TEST(AscendCheck, Overflows) {
  for (const std::int64_t first : {-1, 9}) {
    Bench it;
    it.core.copy(it.ub.rows(first, 8), it.x.rows(0, 8));
    EXPECT_EQ(it.kinds(), Kinds{FaultKind::overflow});
    EXPECT_TRUE(error_of([&] { simulate(it.program); }).starts_with("the kernel cannot run"));
  }
  Bench it;
  it.core.allocate("rest", Memory::ub, Format::int8, 1, it.program.chip().ub - 4096, Bank::upper);
  EXPECT_EQ(it.kinds(), Kinds{});
  it.core.allocate("more", Memory::ub, Format::int8, 1, 1);
  EXPECT_EQ(it.kinds(), Kinds{FaultKind::overflow});
}

TEST(AscendProgram, WhatNoDeviceCouldEncodeIsRefused) {
  Bench it;
  const auto refused = [](const std::function<void()>& action, const char* ending) {
    EXPECT_TRUE(error_of(action).ends_with(ending)) << error_of(action);
  };
  refused([&] { it.core.copy(it.x, it.ub); }, "is an input, and cannot be written");
  refused([&] { it.core.copy(it.other_ub, it.x); }, "'other' belongs to another core");
  refused([&] { it.core.copy(it.ub.rows(0, 2), it.x); }, "to int8 [2, 256] of 'ub'");
  refused([&] { it.core.copy(Buffer{}, it.x); }, "not allocated in this program");
  refused([&] { it.core.set_flag(Pipe::vector, Pipe::mmad, 0); }, "core has no pipe MMAD");
  refused([&] { it.core.allocate("b", Memory::l1, Format::int8, 1, 1); }, "allocate 'b' in L1");
  refused([&] { it.program.cube(2); }, "has no cube core 2");
  refused([&] { execute(it.program); }, "'x' has no data");
  refused([&] { find_chip("910"); }, "ascend910b1, ascend910b3, ascend950");
  refused([&] { const Program nothing(Chip{"bare", 1}); }, "bare has a rate of 0");
}

}  // namespace
}  // namespace tilefold::ascend
