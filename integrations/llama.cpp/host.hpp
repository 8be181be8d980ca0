// The program that loaded the plug-in: finding its ggml, and speaking to its user.
#pragma once

#include <exception>
#include <memory>
#include <string>

#include "ggml.hpp"

namespace tilefold::ggml {

/// Fills the pointers of ggml.hpp from the library that holds the address `caller`, which need not
/// be in the global scope. Throws, with advice for the user, if ggml.hpp does not describe it.
void bind_host(const void* caller);

/// Checks the structures of ggml.hpp against the host's, and our results against ggml's on a tiny
/// graph. Throws likewise.
void prove_host();

ggml_backend_device* cpu_device();

/// A symbol of the library that holds the CPU back end, or null.
void* find_in_cpu_library(const char* name);

/// Memory for tensors and graphs of our own.
using Arena = std::unique_ptr<ggml_context, void (*)(ggml_context*)>;
Arena make_arena(std::size_t bytes);

using Threadpool = std::unique_ptr<ggml_threadpool, void (*)(ggml_threadpool*)>;
Threadpool make_threadpool(int threads);

/// Writes one line to stderr. The host's log will not do, since llama-cli hides its warnings.
void tell(const char* text) noexcept;

/// No exception may reach ggml, which is C.
template <typename Result, typename Work>
Result guarded(Result failure, const Work& work) noexcept {
  try {
    return work();
  } catch (const std::exception& error) {
    tell(error.what());
    return failure;
  }
}

}  // namespace tilefold::ggml
