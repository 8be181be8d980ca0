// Faults put into correct kernels: four that are met in practice, and the loss of any one flag.
#include <map>
#include <set>

#include "ascend/recording.hpp"
#include "tests/ascend/cases.hpp"

namespace tilefold::ascend {
namespace {

using detail::Instruction;
using detail::Op;
using detail::Recording;

/// A copy of `program` with only the instructions that `keep` accepts, and may change.
Program edited(const Program& program, const std::function<bool(Instruction&, int)>& keep) {
  Program copy(program.chip());
  copy.internals() = program.internals();
  copy.internals().code.clear();
  int node = 0;
  for (Instruction instruction : program.internals().code) {
    if (keep(instruction, node++)) copy.internals().code.push_back(instruction);
  }
  return copy;
}

/// With PipeBarrier<ALL> after every instruction.
Program drained(const Program& program) {
  Program copy = edited(program, [](Instruction&, int) { return false; });
  for (const Instruction& it : program.internals().code) {
    copy.internals().code.push_back(it);
    copy.internals().code.push_back({Op::drain, Pipe::scalar, it.core, it.line});
  }
  return copy;
}

bool is_event(const Instruction& it, Pipe from, Pipe to, std::initializer_list<int> ids) {
  const bool matches = (it.op == Op::set && it.pipe == from && it.peer == to) ||
                       (it.op == Op::wait && it.pipe == to && it.peer == from);
  return matches && std::ranges::find(ids, it.id) != ids.end();
}

KernelCase fused_kernel(RowSchedule schedule = RowSchedule::split_columns) {
  const Chip chip = small_chip("ascend910b3", 2);
  const MatmulShape shape{Format::int8, 37, 192, 64};
  return KernelCase::swiglu(chip, shape, plan_tiling(chip, shape, {6, {}, 16, 64}), {21, 16},
                            schedule);
}

/// The one report, which names both of its lines and all of `phrases`.
void expect_fault(const Program& program, FaultKind kind, bool hidden_by_barrier,
                  std::initializer_list<std::string> phrases) {
  const std::vector<Fault> faults = check(program);
  ASSERT_EQ(faults.size(), 1U) << reports(program);
  const std::string text = to_string(faults[0]);
  EXPECT_EQ(faults[0].kind, kind) << text;
  EXPECT_EQ(faults[0].hidden_by_barrier, hidden_by_barrier) << text;
  EXPECT_EQ(check(drained(program)).empty(), hidden_by_barrier) << text;
  std::vector<std::string> all = phrases;
  all.insert(all.end(), {to_string(faults[0].first), to_string(faults[0].second)});
  for (const std::string& phrase : all) {
    EXPECT_NE(text.find(phrase), std::string::npos) << phrase << " is not in " << text;
  }
}

TEST(AscendFaults, AMissingBarrierWithinTheVectorPipe) {
  KernelCase kernel = fused_kernel();
  const Recording& recording = kernel.program().internals();
  const Program faulty = edited(kernel.program(), [&](Instruction& it, int node) {
    return it.op != Op::pipe_barrier ||
           recording.name_of(recording.code[node + 1]) != std::string_view("row maximum");
  });
  const std::string text = reports(faulty);
  for (const char* phrase : {"nothing orders the SwiGLU on V", "the row maximum on V",
                             "add PipeBarrier<V> before", "this is a race"}) {
    EXPECT_NE(text.find(phrase), std::string::npos) << phrase << " is not in " << text;
  }
  EXPECT_EQ(reports(drained(faulty)), "");
}

TEST(AscendFaults, OnlyAPipeBarrierBeforeTheStore) {
  KernelCase kernel = fused_kernel();
  Program faulty = edited(kernel.program(), [](Instruction& it, int) {
    if (!is_event(it, Pipe::vector, Pipe::mte3, {2, 3})) return true;
    return std::exchange(it.op, Op::pipe_barrier) == Op::set;
  });
  expect_fault(faulty, FaultKind::unordered_access, true,
               {"the quantization on V", "the store on MTE3", "PipeBarrier<V>", "SetFlag<V, MTE3>",
                "this is a race"});

  // On this small shape the store happens to come late enough. If V has more to do, the output
  // saturates, while the scales, which take another route, are right.
  EXPECT_EQ(kernel.wrong_values(faulty), 0);
  faulty.internals().chip.vector_elements /= 100;
  EXPECT_GT(kernel.wrong_values(faulty), 0);
  const auto* codes = static_cast<const std::int8_t*>(kernel.out().data);
  EXPECT_GT(std::count(codes, codes + 37 * 96, 127), 37 * 96 / 2);
  for (int row = 0; row < 37; ++row) {
    const float expected = static_cast<const float*>(kernel.expected().scales)[row];
    EXPECT_NEAR(static_cast<const float*>(kernel.out().scales)[row], expected, expected * 1e-5);
  }
  EXPECT_EQ(kernel.wrong_values(drained(faulty)), 0);
}

TEST(AscendFaults, ALoopsLastSetIsNeverConsumed) {
  KernelCase kernel = fused_kernel();
  const std::vector<Instruction>& code = kernel.program().internals().code;
  // A ring's drain waits for both of its events in a row.
  const auto drain = std::ranges::adjacent_find(code, [](const auto& a, const auto& b) {
    return a.op == Op::wait && is_event(a, Pipe::mte3, Pipe::vector, {0}) && b.op == Op::wait &&
           is_event(b, Pipe::mte3, Pipe::vector, {1});
  });
  const Program faulty = edited(
      kernel.program(), [&](Instruction&, int node) { return node != drain - code.begin(); });
  expect_fault(faulty, FaultKind::flag_left_set, false,
               {"every wait passes one step early", "can overtake the store on MTE3", "'maxima'",
                "add WaitFlag<MTE3, V>(0)", "miscounted flag"});
  EXPECT_GT(kernel.wrong_values(faulty), 0);
}

TEST(AscendFaults, ACubeCoreJoinsTheVectorBarrier) {
  KernelCase kernel = fused_kernel();
  kernel.program().cube(1).cross_core_barrier(CoreKind::vector);
  expect_fault(kernel.program(), FaultKind::wrong_core, false,
               {"cube core 1", "faults_test.cpp:", "swiglu.cpp:", "hangs", "CrossCoreSetFlag"});
  EXPECT_TRUE(error_of([&] { simulate(kernel.program()); }).starts_with("the kernel cannot run"));
}

TEST(AscendFaults, ThePartialMaximaAreNotCleared) {
  KernelCase kernel = fused_kernel();
  const Recording& recording = kernel.program().internals();
  const Program faulty = edited(kernel.program(), [&](Instruction& it, int) {
    return it.op != Op::copy || recording[recording.operands_of(it)[1]].name != "zeros";
  });
  expect_fault(faulty, FaultKind::unwritten_read, false,
               {"'partial maxima'", "nothing has written", "writes only other parts", "clear"});
  EXPECT_GT(kernel.wrong_values(faulty), 0);
}

/// Chips on each of which another pipe is far slower than the rest.
std::vector<Chip> lopsided(const Chip& chip) {
  std::vector<Chip> all;
  for (const auto rate : {&Chip::port_bytes, &Chip::l0a_bytes, &Chip::multiply_adds_16bit,
                          &Chip::fixpipe_elements, &Chip::vector_elements}) {
    all.emplace_back(chip).*rate /= 1000;
  }
  return all;
}

/// Removes each set and each wait alone, which must be reported. Then removes each with its
/// partners, which leaves the counts right. That is reported too, unless other flags give the same
/// order; and then the result must be right under any timing.
void remove_each_flag(KernelCase kernel) {
  const Recording& recording = kernel.program().internals();
  ASSERT_EQ(reports(kernel.program()), "");
  using Event = std::tuple<int, Pipe, Pipe, int>;
  std::map<std::tuple<Event, int, Op>, int> seen;
  std::map<std::pair<Event, int>, std::set<int>> partners;
  for (int node = 0; node < std::ssize(recording.code); ++node) {
    const Instruction& it = recording.code[node];
    Event event{it.core, it.pipe, it.peer, it.id};
    if (it.op == Op::wait) {
      event = {it.core, it.peer, it.pipe, it.id};
    } else if (it.op == Op::cross_core_set || it.op == Op::cross_core_wait) {
      event = {recording.cluster(it.core), {}, {}, it.id};
    } else if (it.op != Op::set) {
      continue;
    }
    partners[{event, seen[{event, it.core, it.op}]++}].insert(node);
    const auto faults = check(edited(kernel.program(), [&](auto&, int i) { return i != node; }));
    ASSERT_FALSE(faults.empty()) << to_string(it.line);
    const bool sets = it.op == Op::set || it.op == Op::cross_core_set;
    EXPECT_EQ(faults[0].kind, sets ? FaultKind::wait_in_vain : FaultKind::flag_left_set);
  }

  int needed = 0;
  std::set<int> redundant;
  const auto without = [&](const std::set<int>& nodes) {
    return edited(kernel.program(), [&](auto&, int i) { return !nodes.contains(i); });
  };
  // A flag may be redundant only while another is there, so they are also removed cumulatively.
  for (auto& [key, nodes] : partners) {
    if (!check(without(nodes)).empty()) {
      ++needed;
      continue;
    }
    nodes.insert(redundant.begin(), redundant.end());
    if (check(without(nodes)).empty()) redundant = nodes;
  }
  EXPECT_GT(needed, 0);
  Program lean = without(redundant);
  for (const Chip& chip : lopsided(recording.chip)) {
    lean.internals().chip = chip;
    EXPECT_EQ(kernel.wrong_values(lean), 0);
  }
}

TEST(AscendFaults, AnyFlagOfTheMatmuls) {
  for (const auto& [format, step] : {std::pair(Format::mxfp4, 0),
                                     {Format::mxfp4, 1},
                                     {Format::mxfp4, 6},
                                     {Format::mxfp4, 7},
                                     {Format::int8, 6},
                                     {Format::int8, 7}}) {
    SCOPED_TRACE(std::string(to_string(format)) + " at step " + std::to_string(step));
    const Chip chip = small_chip(is_mx(format) ? "ascend950" : "ascend910b1", 1);
    const MatmulShape shape{format, 32, 64, 192};
    remove_each_flag(
        KernelCase::matmul(chip, shape, plan_tiling(chip, shape, {step, {}, 16, 32, 64, 128})));
  }
}

TEST(AscendFaults, AnyFlagOfSwiglu) {
  remove_each_flag(fused_kernel(RowSchedule::row_blocks));
  remove_each_flag(fused_kernel(RowSchedule::split_columns));
}

TEST(AscendFaults, AnyFlagOfTheAllToAll) {
  const Chip chip = small_chip("ascend950", 1);
  const MatmulShape shape{Format::mxfp8_e4m3, 32, 32, 192};
  remove_each_flag(
      KernelCase::all_to_all(chip, shape, plan_tiling(chip, shape, {6, {}, 16}), {3, 2}));
}

}  // namespace
}  // namespace tilefold::ascend
