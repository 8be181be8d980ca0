// What `simulate` shows of one kernel.
#pragma once

#include <string>

#include "output.hpp"
#include "tilefold/ascend.hpp"

namespace tilefold::cli {

struct SimulatedKernel {
  ascend::Chip chip;
  ascend::MatmulShape shape;
  ascend::Tiling tiling;
  /// Every operand and result once, with its scales.
  double least_bytes;
  ascend::Simulation simulation;
};

Json simulation_json(const SimulatedKernel& kernel);
void print_simulation(const SimulatedKernel& kernel);

/// For Perfetto: a process for each core, and a thread for each of its pipes.
std::string simulation_timeline(const SimulatedKernel& kernel);
/// SVG.
std::string simulation_roofline(const SimulatedKernel& kernel);

}  // namespace tilefold::cli
