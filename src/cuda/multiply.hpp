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

/// The rows of a tile if the two steps below can take a multiplication of an expert layer, and
/// otherwise 0.
Index fused_height(const Multiplication& job, Index tokens);

/// The pipeline in two launches, for a caller that lists the tiles and launches `prepare` itself.
/// Here it is the product that gathers, so `prepare` need not wait for that list.
struct FusedSteps {
  /// `ids` has the expert of each slot.
  FusedSteps(Queue& queue, const Multiplication& job, const Tiles& tiles, const std::int32_t* ids);

  void launch_product(const Queue& queue) const;

  PrepareOperands prepare;
  Product product;
  Sequel sequel;
  /// The weights as bfloat16, if the wide kernel multiplies.
  std::optional<Rows> b;
};

inline Rows rows_of(const View& view, int planes = 1) {
  return {view.data, view.strides.row * element_size(view.format) / planes,
          view.shape.rows * planes};
}

}  // namespace tilefold::detail::gpu
