// Kernels as source for Huawei's compiler, bishengir-compile. None has run on an Ascend chip:
// docs/ascend.md says how far each has been checked.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tilefold/ascend/tiling.hpp"
#include "tilefold/tuning.hpp"

namespace tilefold::ascend {

enum class KernelKind : std::uint8_t {
  matmul,   ///< int8 or MX operands, and a bfloat16 result.
  grouped,  ///< int8, with consecutive groups of rows that each meet their own weights.
  swiglu,   ///< The same, then SwiGLU of the two halves of N, quantized to int8 per row.
};

struct EmitOptions {
  KernelKind kind = KernelKind::matmul;
  /// The matrices of weights of a grouped kernel, which reads the groups' rows on the device.
  std::int64_t groups = 1;
  RowSchedule schedule = RowSchedule::automatic;
  TilingOptions tiling = {};
  /// The compiler's name for the device, such as "Ascend910_9382" for an A3. It must be of the
  /// chip's generation, with at least as many cores. Empty means the chip itself.
  std::string target = {};
};

struct EmittedFile {
  std::string name;
  std::string contents;
};

/// The files of one folder: kernel.mlir, manifest.json, and schedule.bin for a dense kernel.
/// Throws Error, with the reason, for a shape or a tile that the chip cannot take.
std::vector<EmittedFile> emit(const Chip& chip, const MatmulShape& shape,
                              const EmitOptions& options = {});

}  // namespace tilefold::ascend
