// Runs a Program in modelled time. Each instruction starts as soon as its pipe and its flags allow,
// and the transfers under way share the bandwidth of L2, of memory and of the link.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "tilefold/ascend/program.hpp"

namespace tilefold::ascend {

struct PipeUse {
  double busy_us = 0;
  std::int64_t bytes = 0;  ///< Written by its instructions.
  std::int64_t instructions = 0;
};

struct CoreUse {
  CoreKind kind = CoreKind::cube;
  int index = 0;
  std::array<PipeUse, pipe_count> pipes = {};

  const PipeUse& operator[](Pipe pipe) const { return pipes[static_cast<int>(pipe)]; }
  /// Whether it neither moved nor computed anything.
  bool idle() const;
};

/// One copy, MMAD or vector instruction.
struct Span {
  int core = 0;  ///< Its place in `Simulation::cores`.
  Pipe pipe = Pipe::scalar;
  const char* name = "";
  Line line;
  Buffer target;
  double begin_us = 0;
  double end_us = 0;
};

/// One pipe over the cores of one kind that are not idle.
struct PipeSummary {
  CoreKind kind = CoreKind::cube;
  Pipe pipe = Pipe::scalar;
  double mean_busy_us = 0;
  double max_busy_us = 0;
  std::int64_t max_bytes = 0;
  std::int64_t total_bytes = 0;
};

struct Simulation {
  double time_us = 0;             ///< With the launch.
  std::vector<CoreUse> cores;     ///< The cube cores, and then the vector cores.
  std::int64_t memory_bytes = 0;  ///< Reads that missed L2, and what L2 wrote back.
  std::int64_t l2_bytes = 0;      ///< Reads that hit L2, and writes.
  std::int64_t link_bytes = 0;
  std::vector<Span> spans;  ///< If a timeline was asked for.

  PipeSummary summary(CoreKind kind, Pipe pipe) const;
  /// The pipes that did any work, in the order that data passes through them.
  std::vector<PipeSummary> summaries() const;
  /// The pipe that is busy for longest on any core.
  PipeSummary bound() const;
  int idle_cores(CoreKind kind) const;
};

struct SimulateOptions {
  bool timeline = false;
};

/// Throws Error, with the report of `check`, if the program hangs or overflows a buffer.
Simulation simulate(const Program& program, const SimulateOptions& options = {});

/// Also moves real bytes, from the inputs through the modelled buffers to the outputs. Each
/// instruction takes effect when it ends, so a missing flag can spoil the result as it would on the
/// device. Unwritten memory holds the byte 0x7f. This is slow, and meant for small shapes.
Simulation execute(const Program& program, const SimulateOptions& options = {});

}  // namespace tilefold::ascend
