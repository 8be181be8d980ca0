// Addresses and copies within a View, which may have any strides and no alignment.
#pragma once

#include <cstddef>
#include <cstring>
#include <span>
#include <utility>

#include "support/arithmetic.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold::detail {

constexpr bool is_int4(Format format) { return format == Format::int4 || format == Format::uint4; }
/// Whether a byte holds two values.
constexpr bool has_nibbles(Format format) { return traits(format).block_values == 2; }
constexpr bool is_fp8(Format format) {
  return format == Format::fp8_e4m3 || format == Format::mxfp8_e4m3 || format == Format::mxfp8_e5m2;
}

template <typename T>
T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <typename T>
void write(void* address, const T& value) {
  std::memcpy(address, &value, sizeof value);
}

template <typename Void>
auto* element_address(const BasicView<Void>& view, Index row, Index element = 0) {
  using Address = typename BasicView<Void>::template Pointer<std::byte>;
  const Index offset = row * view.strides.row + element * view.strides.column;
  return static_cast<Address>(view.data) + offset * element_size(view.format);
}

/// From the lowest byte of a checked view's data to past its highest.
inline Range address_range(const View& view) {
  const auto base = reinterpret_cast<std::intptr_t>(view.data);
  const Index size = element_size(view.format);
  Range range = {base, base + size};
  for (const auto& [count, stride] :
       {std::pair(view.shape.matrices, view.strides.matrix),
        std::pair(view.shape.rows, view.strides.row),
        std::pair(elements_per_row(view.format, view.shape.columns), view.strides.column)}) {
    if (count == 0) return {base, base};
    (stride < 0 ? range.begin : range.end) += stride * (count - 1) * size;
  }
  return range;
}

/// The same as bytes.
inline std::span<const std::byte> bytes_spanned(const View& view) {
  const Range range = address_range(view);
  const Index before = reinterpret_cast<std::intptr_t>(view.data) - range.begin;
  return {static_cast<const std::byte*>(view.data) - before, std::size_t(range.size())};
}

template <typename Void>
auto* scale_address(const BasicView<Void>& view, Index row, Index index = 0) {
  using Address = typename BasicView<Void>::template Pointer<std::byte>;
  const Index offset = row * view.scale_strides.row + index * view.scale_strides.column;
  return static_cast<Address>(view.scales) + offset * scale_size(view.format);
}

template <typename Void>
auto* extra_address(const BasicView<Void>& view, Index row, Index index = 0) {
  using Address = typename BasicView<Void>::template Pointer<std::byte>;
  const Index offset = row * view.extra_strides.row + index * view.extra_strides.column;
  return static_cast<Address>(view.extras) + offset * extra_size(view.format);
}

/// Copies `count` items of `size` bytes, which is 1, 2 or 4. The strides count items.
inline void copy_items(void* to, Index to_stride, const void* from, Index from_stride, Index count,
                       Index size) {
  if (count == 0) return;
  if (to_stride == 1 && from_stride == 1) {
    std::memcpy(to, from, count * size);
    return;
  }
  const auto copy = [&]<typename T>(T) {
    for (Index i = 0; i < count; ++i) {
      write(static_cast<std::byte*>(to) + i * to_stride * size,
            read<T>(static_cast<const std::byte*>(from) + i * from_stride * size));
    }
  };
  if (size == 1) return copy(std::uint8_t{});
  if (size == 2) return copy(std::uint16_t{});
  copy(std::uint32_t{});
}

/// Copies the elements of one row to contiguous memory.
inline void copy_elements(const View& view, Index row, void* to) {
  const Index count = elements_per_row(view.format, view.shape.columns);
  if (count == 0) return;
  copy_items(to, 1, element_address(view, row), view.strides.column, count,
             element_size(view.format));
}

/// Copies the scales of one row to contiguous memory.
inline void copy_scales(const View& view, Index row, void* to) {
  const Index count = scales_per_row(view.format, view.shape.columns, view.group);
  if (count == 0) return;
  copy_items(to, 1, scale_address(view, row), view.scale_strides.column, count,
             scale_size(view.format));
}

}  // namespace tilefold::detail
