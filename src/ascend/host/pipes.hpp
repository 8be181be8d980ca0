// The queues of an emulated chip's pipes. They run in a random order that only flags restrain.
#pragma once

#include <deque>
#include <map>

#include "ascend/host/instruction.hpp"

namespace tilefold::ascend::detail {

class Pipes {
 public:
  Pipes(Recording& recording, Memories& memories, std::uint64_t seed);

  /// Queues an instruction behind the others of its pipe.
  void issue(const Instruction& instruction, std::function<void(Memories&)> effect = {});
  /// Records an access that the scalar unit has just made.
  void note(const Instruction& instruction);

  /// Runs until nothing can. When a core's scalar pipe is empty and has its turn, `resume` lets the
  /// core issue more, and returns false if it has ended. Returns whether all came to their end.
  bool run(const std::function<bool(int core)>& resume);
  /// Puts the instructions into the recording, core by core.
  void finish();

 private:
  struct Queued {
    std::size_t place;  ///< In its core's code.
    std::function<void(Memories&)> effect;
  };

  struct CoreState {
    std::vector<Instruction> code;
    std::array<std::deque<Queued>, pipe_count> queues;
    /// The places of the instructions with the unit flag that have yet to run, which keep their
    /// order.
    std::deque<std::size_t> unit_flagged;
    /// Sets not yet consumed: by the core and pipe that set, the pipe that waits, and the event.
    std::map<std::tuple<int, Pipe, Pipe, int>, int> flags;
    /// The `work` that is queued on V.
    double vector_work = 0;
    bool ended = false;
  };

  bool synchronize(const Instruction& instruction);
  bool advance(int core, Pipe pipe);

  Recording& recording_;
  Memories& memories_;
  std::mt19937_64 random_;
  std::vector<CoreState> cores_;
  std::size_t issued_ = 0;
};

/// As in "lowered.mlir:42, on cube core 3".
std::string place_of(const Recording& recording, int core, const Line& line);

}  // namespace tilefold::ascend::detail
