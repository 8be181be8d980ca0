// Executes a compiled kernel on emulated cores, and records its instructions for the model.
#pragma once

#include <functional>

#include "ascend/host/compiled.hpp"

namespace tilefold::ascend::detail {

struct RunOptions {
  /// Of the order of the pipes, and of the noise in all memory but the inputs.
  std::uint64_t seed = 0;
  /// Picks sets and waits to leave out, to see whether they are needed.
  std::function<bool(const Instruction&, CoreKind)> omit = {};
  /// If false, every product counts as zero. That is for timing a kernel without data, which may be
  /// far too large to multiply here.
  bool multiplies = true;
};

struct HostRun {
  /// For `check` and `simulate`.
  Program program;
  /// The bytes of each argument afterwards.
  std::vector<std::string> contents;
  /// False if the kernel hung.
  bool ended = false;
  double multiply_adds = 0;
  Format format = Format::float16;
};

/// `inputs` has the bytes of each argument. An input without any is zeros, a scalar has the
/// manifest's value, and any other argument is noise. Throws Error, naming the line, for an
/// instruction that is unknown, misaligned or out of bounds.
HostRun run_on_host(const HostKernel& kernel, const Chip& chip, std::vector<std::string> inputs,
                    const RunOptions& options = {});

/// Of results with what they should be.
struct Agreement {
  Index values = 0;
  Index different = 0;
  Index wrong = 0;

  /// Compares the outputs among a kernel's arguments, by their tolerances. NaN equals NaN.
  void add(const Manifest& manifest, std::span<const std::string> actual,
           std::span<const std::string> expected);
};

}  // namespace tilefold::ascend::detail
