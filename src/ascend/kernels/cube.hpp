// The K loop of one cube core, which every kernel shares:
//
//   MTE2 fills a ring of slices in L1, and a ring of their scales;
//   MTE1 fills a ring of thinner slices in L0A and L0B;
//   MMAD adds them up in L0C, and FIXPIPE stores the tile.
#pragma once

#include <optional>
#include <vector>

#include "ascend/kernels/tiles.hpp"
#include "tilefold/ascend/ring.hpp"

namespace tilefold::ascend::detail {

/// A quantized matrix in global memory.
struct Matrix {
  Buffer elements;
  Buffer scales;

  static Matrix input(Program& program, const std::string& name, const View& view) {
    return {program.input(name, view), program.input_scales(name + " scales", view)};
  }
  Matrix rows(Range range) const {
    return {detail::rows(elements, range), detail::rows(scales, range)};
  }
  /// For int8 with a scale for each row.
  Matrix along(Range range) const { return {detail::columns(elements, range), scales}; }
  /// For MX formats. `range` starts on a block.
  Matrix columns(Range range) const {
    return {detail::columns(elements, range), detail::columns(scales, blocks_of(range))};
  }
  static Range blocks_of(Range range) {
    return {range.begin / mx_block, divide_up(range.end, mx_block)};
  }
};

/// The shape of `a @ w.T`. Throws unless the chip can multiply them with this tiling.
MatmulShape checked_shape(const Chip& chip, const View& a, const View& w, const Tiling& tiling);
/// Throws unless `out` is floats of that shape.
void check_float_output(const View& out, const Shape& shape);
/// Throws unless the operands are int8, and there are `groups` counts that sum to the `size` of the
/// `side` that they divide.
void check_groups(const MatmulShape& shape, std::span<const Index> counts, Index groups,
                  const char* side, Index size);

class CubeLoop {
 public:
  CubeLoop(Core core, Format format, Index k, const Tiling& tiling);

  /// Adds `a @ b.T` to the tile. The parts of `b` are stacked.
  void accumulate(const Matrix& a, std::span<const Matrix> b);
  /// Writes the tile out, and begins the next.
  void store(const Buffer& to);
  void finish();

  Core core() const { return core_; }

 private:
  /// The buffers of one operand, each list by stage. A resident A has one stage in L1.
  struct Buffers {
    std::vector<Buffer> l1;
    std::vector<Buffer> l1_scales;
    std::vector<Buffer> l0;
    std::vector<Buffer> l0_scales;
  };

  Buffers allocate(const std::string& name, Index height, Index k, bool resident, Memory l0,
                   Memory l0_scales) const;
  void make_resident(const Matrix& a);
  Buffer load(const Buffer& to, std::span<const Matrix> parts, Buffer Matrix::*what, Range range,
              bool bypass_l2) const;
  void multiply_slice(const Matrix& a, const Matrix& b);

  Core core_;
  Format format_;
  const Tiling& tiling_;
  Buffers a_;
  Buffers b_;
  std::vector<Buffer> sums_;
  Ring slices_;
  Ring fragments_;
  std::optional<Ring> scales_;
  std::optional<Ring> tiles_;  // unless the unit flag does its job
  std::optional<Range> resident_rows_;
  Index stored_ = 0;
  bool started_ = false;
};

}  // namespace tilefold::ascend::detail
