// An operand in guarded, poisoned memory, in any of the layouts that a view can describe.
#pragma once

#include <array>
#include <cstdint>

#include "tests/support/guarded.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold::test {

enum class Layout : std::uint8_t {
  contiguous,
  padded,       ///< Gaps between rows and between matrices.
  unaligned,    ///< Contiguous, at an odd address.
  transposed,   ///< Column by column.
  spread,       ///< Gaps between the elements of a row too.
  upside_down,  ///< Negative row and matrix strides.
  reversed,     ///< Every stride negative.
};

inline constexpr std::array all_layouts = {Layout::contiguous, Layout::padded, Layout::unaligned,
                                           Layout::transposed, Layout::spread, Layout::upside_down,
                                           Layout::reversed};

/// Copies share their storage.
class Array {
 public:
  Array(Format format, const Shape& shape, std::int64_t group = 0,
        Layout layout = Layout::contiguous);

  /// A copy of `values`.
  explicit Array(const View& values, Layout layout = Layout::contiguous);

  const MutableView& view() const { return view_; }
  operator MutableView() const { return view_; }
  operator View() const { return view_; }

  /// Whether every byte is still poison.
  bool untouched() const;

  /// Whether every byte that belongs to no element is still poison, and any unused nibble zero.
  bool gaps_untouched() const;

 private:
  Layout layout_;
  Guarded data_;
  Guarded scales_;
  Guarded extras_;
  MutableView view_;
};

}  // namespace tilefold::test
