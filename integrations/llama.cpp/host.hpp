// What the plug-in knows of the program that loaded it.
#pragma once

#include <exception>
#include <string>

#include "ggml-backend-impl.h"
#include "ggml-impl.h"

namespace tilefold::ggml {

/// Writes one line to the host's log.
void log(ggml_log_level level, const std::string& text);

/// No exception may reach ggml, which is C.
template <typename Result, typename Work>
Result guarded(Result failure, const Work& work) noexcept {
  try {
    return work();
  } catch (const std::exception& error) {
    ggml_log_internal(GGML_LOG_LEVEL_ERROR, "tilefold: %s\n", error.what());
    return failure;
  }
}

/// How the host's ggml differs from the headers that we were built with, or nothing if it does not.
std::string host_mismatch();

/// Whether the host has a GPU, and TILEFOLD_WITH_GPU does not ask for us all the same.
bool gpu_has_priority();

/// Whether TILEFOLD_TEST_BACKEND_OPS is set. ggml's test-backend-ops keeps weights in ordinary
/// memory, so we then pack them at each call, and refuse what we would pass on to ggml.
bool under_test();

}  // namespace tilefold::ggml
