// simulate --compiled: a kernel from Huawei's compiler, executed on the host and then modelled.
#pragma once

#include "cli/simulate/report.hpp"

namespace tilefold::cli {

struct CompiledRequest {
  std::string folder;
  /// 0 for the default.
  int orders = 0;
  std::string save;
};

/// Returns the exit status.
int simulate_compiled(const CompiledRequest& compiled, const SimulateRequest& request,
                      const Common& common);

}  // namespace tilefold::cli
