// All the launches that a manifest asks for: one, or for an all-to-all, one for each chunk on each
// rank, with the data moved between them as the manifest's steps say.
#pragma once

#include "ascend/host/run.hpp"

namespace tilefold::ascend::detail {

/// The arrays that an argument's file has, one after another: one for each rank, or one that the
/// ranks share, or none for what is exchanged here.
Index copies_in_file(const Manifest& manifest, const Argument& argument);

/// As `run_on_host`, but `inputs` and the result are as the files have them. `launched` sees each
/// launch when it is over. One that hangs is the last.
std::vector<std::string> run_launches(const HostKernel& kernel, const Chip& chip,
                                      const std::vector<std::string>& inputs,
                                      const RunOptions& options,
                                      const std::function<void(const HostRun&)>& launched = {});

}  // namespace tilefold::ascend::detail
