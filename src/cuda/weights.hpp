#pragma once

#include "cuda/kernels/packed.hpp"
#include "cuda/memory.hpp"

namespace tilefold::detail::gpu {

/// The owner of the memory that `packed` points to.
struct Weights {
  Shape shape;
  Gated gated = Gated::none;
  const Device* device = nullptr;
  Packed packed;
  /// The Flaws of all the rows together.
  std::uint8_t flaws = 0;
  std::vector<Buffer> buffers;
};

}  // namespace tilefold::detail::gpu
