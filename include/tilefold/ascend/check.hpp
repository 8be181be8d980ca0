// Finds the faults that the device's compiler lets through. Two accesses are ordered only if a
// chain of pipes, flags and barriers leads from one to the other. Timing plays no part, so a fault
// is found even on a shape where it would do no harm.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tilefold/ascend/program.hpp"

namespace tilefold::ascend {

enum class FaultKind : std::uint8_t {
  overflow,          ///< A memory is too small, or an access leaves its buffer.
  wrong_core,        ///< A core joins the barrier of the other kind.
  flag_left_set,     ///< More sets than waits.
  wait_in_vain,      ///< More waits than sets, or a barrier that some core never joins.
  deadlock,          ///< Waits that form a cycle.
  unordered_access,  ///< A write and another access, in no order.
  unwritten_read,
};

std::string_view to_string(FaultKind kind);

struct Fault {
  FaultKind kind;
  /// The two lines involved, which `message` explains.
  Line first;
  Line second;
  std::string message;
  /// What to change.
  std::string mend;
  /// Whether the fault goes away with PipeBarrier<ALL> after every instruction.
  bool hidden_by_barrier = false;
};

/// A few lines of text.
std::string to_string(const Fault& fault);

/// Causes come before their likely effects, and each pair of lines is reported once. After a hang,
/// only the instructions that can run are checked for their accesses.
std::vector<Fault> check(const Program& program);

}  // namespace tilefold::ascend
