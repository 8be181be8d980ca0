#include "cli/run/ranks.hpp"

#include <cstdlib>
#include <string_view>

#include "support/fail.hpp"

namespace tilefold::cli {
namespace {

/// Asking MPI itself would cost every plain run a third of a second.
bool launched_with_others() {
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (const char* size = std::getenv(variable)) return std::string_view(size) != "1";
  }
  // PMIx puts no size in the environment, but Slurm does.
  const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");
  return std::getenv("PMIX_RANK") != nullptr &&
         (tasks == nullptr || std::string_view(tasks) != "1");
}

}  // namespace

std::unique_ptr<Ranks> Ranks::join() {
  if (!launched_with_others()) return std::make_unique<Ranks>();
#ifdef TILEFOLD_CLI_MPI
  return join_mpi_job();
#else
  detail::fail("an MPI launcher started this command, but it was built without MPI");
#endif
}

}  // namespace tilefold::cli
