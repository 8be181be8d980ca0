// What the parts of `tilefold simulate` share.
#pragma once

#include <optional>
#include <string>

#include "ascend/host/run.hpp"
#include "cli/output.hpp"
#include "tilefold/ascend.hpp"

namespace tilefold::cli {

using ascend::detail::Agreement;

struct SimulatedKernel {
  ascend::Chip chip;
  /// For its mark on the roofline.
  std::string name;
  Format format;
  double multiply_adds;
  /// Every operand and result once, with its scales.
  double least_bytes;
  /// Nothing if the kernel hangs.
  std::optional<ascend::Simulation> simulation;
  std::optional<std::vector<ascend::Fault>> faults = {};
  std::optional<Agreement> agreement = {};

  bool passed() const {
    return simulation && (!faults || faults->empty()) && (!agreement || agreement->wrong == 0);
  }
};

/// What to find out, and the files to write.
struct SimulateRequest {
  bool check = false;
  bool verify = false;
  std::string timeline;
  std::string roofline;
};

/// Neither is replaced unless both can be written.
void write_simulation_files(const SimulatedKernel& kernel, const SimulateRequest& request);
void add_simulation(Json& json, const SimulatedKernel& kernel);
void print_simulation(const SimulatedKernel& kernel);

struct CompiledRequest {
  std::string folder;
  /// 0 for the default.
  int orders = 0;
  std::string save;
};

/// --compiled: executes a kernel from Huawei's compiler, and models it. Returns the exit status.
int simulate_compiled(const CompiledRequest& compiled, const SimulateRequest& request,
                      const Common& common);

/// --published: for one chip, or for all if `chip` is empty. `refit` fits the constants afresh, and
/// adds the leave-one-out errors.
void print_published(const std::string& chip, bool refit, const Common& common);

}  // namespace tilefold::cli
