// How the cube core of an int8 kernel gets a tile's sums.
#pragma once

#include "ascend/emit/cube.hpp"
#include "ascend/emit/long_rows.hpp"

namespace tilefold::ascend::detail {

/// The place of a tile's first column among the channels of all the groups' weights. SwiGLU's
/// second `half` is the up projection.
std::string channel_of(const KernelSource& kernel, Index half);

class Int8Cube {
 public:
  /// Declares `a`, `a_scales`, `w` and `w_scales`, and the ring of an all-to-all.
  explicit Int8Cube(KernelSource& kernel);

  const Array& a_scales() const { return a_scales_; }
  const Array& w_scales() const { return w_scales_; }

  /// Declares the workspaces for copies of the operands, if their rows are too long to load.
  void declare_copies();
  std::optional<LongRows>& copies() { return copies_; }

  /// At the start of a block of rows.
  void begin_rows();
  /// The sums over one part of K, in L0C: one tensor for each half of the tile.
  Writer::Values multiply(const Stretch& part);

 private:
  Value load_a(const Stretch& slice);
  Value load_w(const Stretch& slice, Index half);
  void load_nz_weights(const Stretch& slice, Index half, const Writer::Window& to);
  std::string multiplied_columns(const Stretch& slice);

  KernelSource& kernel_;
  Writer& writer_;
  Activations a_;
  Array a_scales_, w_, w_scales_;
  std::optional<Value> resident_;
  std::optional<LongRows> copies_;
};

}  // namespace tilefold::ascend::detail
