// manifest.json: how to compile and launch the kernel beside it. docs/ascend.md has the format.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ascend/recording.hpp"

namespace tilefold::ascend::detail {

inline constexpr const char* manifest_name = "manifest.json";

/// An array in global memory, or a scalar.
struct Argument {
  std::string name;
  std::string type;  ///< As NumPy and PyTorch name it.
  std::vector<Index> shape = {};
  Role role = Role::input;
  /// How far an output may be from the expected one.
  double atol = 0;
  double rtol = 0;
  /// A scalar's bits.
  std::optional<std::uint64_t> scalar = {};

  Index element_bytes() const;
  Index elements() const;
  Index bytes() const { return elements() * element_bytes(); }
  /// The files beside the manifest that hold an input, and what an output should be.
  std::string file() const { return name + ".bin"; }
  std::string expected_file() const { return name + ".expected.bin"; }
};

/// An all-to-all, in which a host launches the kernel once for each chunk on each rank.
struct ExchangePlan {
  Index ranks = 0;
  Index chunks = 0;
  /// Of every chunk but the last.
  Index chunk_rows = 0;
  /// The chunks that the ring holds.
  Index depth = 0;
  /// What the host does, for a person to read.
  std::vector<std::string> steps = {};
};

struct Manifest {
  std::string source = "kernel.mlir";
  std::string entry;
  std::string description;
  std::string chip;
  std::string target;
  /// Its product is the number of blocks: cube cores, each with its two vector cores.
  std::array<int, 3> grid = {1, 1, 1};
  std::vector<std::string> flags;
  std::vector<Argument> arguments;
  /// What `emit` has to say about the options that it was given.
  std::vector<std::string> notes = {};
  std::optional<ExchangePlan> exchange = {};

  /// The place of the argument of that name. Throws Error if there is none.
  std::size_t place_of(const std::string& name) const;
  int blocks() const { return grid[0] * grid[1] * grid[2]; }
};

std::string to_json(const Manifest& manifest);
/// Throws Error for anything that it does not understand.
Manifest parse_manifest(std::string_view text);

}  // namespace tilefold::ascend::detail
