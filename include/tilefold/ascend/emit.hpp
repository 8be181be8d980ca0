// Kernels as source for Huawei's compiler, bishengir-compile. None has run on an Ascend chip:
// docs/ascend.md says how far each has been checked.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tilefold/ascend/kernels.hpp"
#include "tilefold/ascend/tiling.hpp"
#include "tilefold/tuning.hpp"

namespace tilefold::ascend {

enum class KernelKind : std::uint8_t {
  matmul,      ///< int8 or MX operands, and a result in 16-bit floats.
  grouped,     ///< int8, with consecutive groups of rows that each meet their own weights.
  swiglu,      ///< The same, then SwiGLU of the two halves of N, quantized to int8 per row.
  grouped_k,   ///< int8, with consecutive groups along K that each give a matrix of their own.
  all_to_all,  ///< One chunk of the matmul that follows an all-to-all, in int8 or an MX format.
};

/// How int8 weights lie in global memory.
enum class WeightLayout : std::uint8_t {
  nd,  ///< `[N, K]`.
  nz,  ///< `[ceil(K / 32), ceil(N / 16), 16, 32]`, padded with zeros.
};

struct EmitOptions {
  KernelKind kind = KernelKind::matmul;
  /// The number of groups of a grouped kernel, which reads their sizes on the device.
  std::int64_t groups = 1;
  RowSchedule schedule = RowSchedule::automatic;
  TilingOptions tiling = {};
  /// The compiler's name for the device, such as "Ascend910_9382" for an A3. It must be of the
  /// chip's generation, with at least as many cores. Empty means the chip itself.
  std::string target = {};
  /// bfloat16 or float16. SwiGLU's result is always int8.
  Format output_format = Format::bfloat16;
  /// Whether the kernel takes a float32 bias of `[N]`, or of `[groups, N]` if it is grouped.
  bool bias = false;
  WeightLayout weights = WeightLayout::nd;
  /// For `all_to_all`, whose shape is that of one rank's matmul after the exchange.
  Exchange exchange = {};
};

struct EmittedFile {
  std::string name;
  std::string contents;
};

/// The files of one folder: kernel.mlir, manifest.json, and schedule.bin unless the groups are
/// of rows.
/// Throws Error, with the reason, for a shape or a tile that the chip cannot take.
std::vector<EmittedFile> emit(const Chip& chip, const MatmulShape& shape,
                              const EmitOptions& options = {});

}  // namespace tilefold::ascend
