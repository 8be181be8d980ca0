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

/// If the pipeline for float activations is a quantizer, a list and a NarrowProduct alone, the
/// height of its tiles. Otherwise 0.
Index narrow_height(const Multiplication& job);

/// The two ends of such a pipeline, for a caller that lists the tiles and launches them itself.
/// Here it is the product that gathers, so `convert` need not wait for that list.
struct NarrowSteps {
  ConvertRows convert;
  Product product;
};

NarrowSteps narrow_steps(Queue& queue, const Multiplication& job, const Tiles& tiles);

/// Calls `use` with the NarrowProduct for the format of the weights.
template <typename Use>
void with_narrow(const Product& product, const Use& use) {
  if (product.w.values.format == Format::int8) return use(NarrowProduct<Format::int8>{product});
  if (product.w.values.format == Format::mxfp4) return use(NarrowProduct<Format::mxfp4>{product});
  trap();
}

inline Rows rows_of(const View& view, int planes = 1) {
  return {view.data, view.strides.row * element_size(view.format) / planes,
          view.shape.rows * planes};
}

}  // namespace tilefold::detail::gpu
