// The one pipeline under every operator that multiplies:
//
//   convert the activations -> list the tiles -> expand the weights -> product -> repair
//
// Only formats and shapes decide which of these run, and with which kernel.
#pragma once

#include "cuda/queue.hpp"
#include "cuda/weights.hpp"
#include "ops/check_matmul.hpp"

namespace tilefold::detail::gpu {

/// Tiles and tensor maps count rows, two planes each, in int32.
inline constexpr Index max_rows = (Index{1} << 30) - 256;

struct Multiplication {
  /// Quantized `a.values` are taken as they are. Floats go through all that `a` describes.
  RowSource a;
  Index rows;
  InputFormat input_format;
  ScaleRule scale_rule;
  const Weights& w;
  Grouping grouping;
  GroupList groups;
  Epilogue epilogue;
  /// With groups, gets the number of rows that they cover. The others are not written.
  Index* valid_rows;
};

void multiply(Queue& queue, const Multiplication& job);

}  // namespace tilefold::detail::gpu
