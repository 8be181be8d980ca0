// What the plug-in knows of the program that loaded it.
#pragma once

#include <string>

#include "ggml-backend-impl.h"
#include "ggml-impl.h"

namespace tilefold::ggml {

/// Writes one line to the host's log.
void log(ggml_log_level level, const std::string& text);

/// How the host's ggml differs from the headers that we were built with, or nothing if it does not.
std::string host_mismatch();

/// Whether the host has a GPU, and TILEFOLD_WITH_GPU does not ask for us all the same.
bool gpu_has_priority();

/// Whether TILEFOLD_TEST_BACKEND_OPS is set. ggml's test-backend-ops keeps weights in ordinary
/// memory, so we then pack them at each call, and refuse what we would pass on to ggml.
bool under_test();

}  // namespace tilefold::ggml
