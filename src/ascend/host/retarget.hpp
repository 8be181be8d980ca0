// Rewrites the compiler's last IR, and the device library that it calls, for this processor.
// Pointers keep their device addresses. Whatever is left undefined, which is the instructions, and
// every scalar access to device memory, goes to one hook by name.
#pragma once

#include <array>
#include <string>

#include "ascend/emit/manifest.hpp"

namespace tilefold::ascend::detail {

using Word = std::uint64_t;
using Hook = Word (*)(const char* name, const Word* arguments);

inline constexpr const char* hook_symbol = "tilefold_hook";
/// What reports call the compiler's last IR.
inline constexpr const char* lowered_name = "lowered.mlir";

/// Argument i lies at `(i + 1) << argument_shift`, and the compiler's workspace follows the last.
inline constexpr int argument_shift = 40;
/// A 950's vector intrinsics reach the hook under this prefix, with a number for each register.
/// The end of a function of them does too, as "return".
inline constexpr std::string_view register_prefix = "register.";
/// The functions of a device library that is not linked reach it under this one, with a pointer to
/// each memref's descriptor.
inline constexpr std::string_view library_prefix = "_mlir_ciface_";
/// LLVM's numbers for the address spaces.
inline constexpr int global_space = 1;
inline constexpr int ub_space = 6;
/// The hardware's numbers for the pipes.
inline constexpr std::array<std::string_view, 11> pipe_codes = {
    "S", "V", "M", "MTE1", "MTE2", "MTE3", "ALL", "", "", "", "FIX"};

struct HostModule {
  /// In MLIR's own dialects.
  std::string text;
  /// For each kind of core, a function without arguments, or nothing.
  std::array<std::string, 2> entries;
};

/// Binds the manifest's arguments. A scalar's value comes from the hook, as "argument".
/// Throws Error if they do not fit, or for an unknown operation.
HostModule retarget_kernel(const std::string& lowered, const Manifest& manifest);

/// Takes the LLVM IR of a HostModule linked with the device library.
std::string retarget_linked(const std::string& linked);

}  // namespace tilefold::ascend::detail
