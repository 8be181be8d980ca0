// The cube core's side of an emitted kernel, in the compiler's own operations. Those take buffers
// in L1 as the cube reads them, so the kernel says how large each is, how many stages it has, and
// how much of it a product uses. The compiler still chooses the addresses and places the flags.
//
// A matrix of bytes lies in L1 as [columns / 32][rows / 16][16][32], which is the NZ layout. The
// sums lie in L0C as [columns / 16][rows / 16][16][16].
#pragma once

#include "ascend/emit/walk.hpp"

namespace tilefold::ascend::detail {

/// The bytes in one row of a fractal.
inline constexpr Index fractal_width = 32;

/// Keeps the compiler from adding a FIXPIPE, and from choosing the sizes of the product.
inline constexpr const char* as_written =
    "already_set_real_mkn, fixpipe_for_result_already_inserted = true, "
    "fixpipe_for_mmad_result_already_inserted = true";

/// A buffer of `like`'s sizes in L1, which `fill` loads. `fill` takes the buffer as an operand,
/// with its type.
Value fill_l1(Writer& writer, const Value& like, int stages,
              const std::function<void(const Writer::Window&)>& fill);

/// Converts a window of global memory to the NZ layout on its way into a buffer.
void load_as_nz(Writer& writer, const Writer::Window& from, const Writer::Window& to);

/// `count` places along one dimension of `whole`, from the expression `first`.
Value part_of(Writer& writer, const Value& whole, std::size_t dimension, const std::string& first,
              const Extent& count);

/// The name of an extent's used size.
std::string used_size(Writer& writer, const Extent& extent);

/// The argument `a`, from wherever a tile's rows of it are. In an all-to-all, this rank's own part
/// of K is in `a`, and the other ranks' parts are in the ring `received`.
class Activations {
 public:
  /// Declares `a`.
  Activations(KernelSource& kernel, const std::string& type, const std::string& element);

  /// Declares `received`, if there is an all-to-all.
  void declare_ring();
  const Array& array() const { return a_; }

  /// The tile's rows of one stretch of K, in L1.
  Value load(const Stretch& stretch, int stages);
  /// The same from a window that the caller chose, with `bytes` along K.
  Value load(const std::function<Writer::Window(const std::vector<Extent>&)>& source,
             const Extent& bytes, int stages);
  /// The part of a resident A that a slice needs.
  Value slice_of(const Value& resident, const Stretch& slice);

 private:
  Value buffer(const Extent& bytes) const;

  KernelSource& kernel_;
  Writer& writer_;
  Index per_byte_;
  std::string type_;
  Array a_;
  Array ring_;
};

}  // namespace tilefold::ascend::detail
