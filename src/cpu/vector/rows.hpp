// Loads, stores and arithmetic on rows of floats. Memory that may be the caller's is never touched
// past its end.
#pragma once

#include "cpu/vector/codec.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

template <Format F>
TILEFOLD_INLINE void load_row_as(const std::byte* from, Index count, float* to) {
  constexpr Index size = element_size(F);
  Index i = 0;
  for (; i + lanes <= count; i += lanes) store(to + i, load_as<F>(from + i * size));
  if (i == count) return;
  U32 rest{};
  std::memcpy(&rest, from + i * size, (count - i) * size);
  const F32 values = load_as<F>(&rest);
  std::memcpy(to + i, &values, (count - i) * sizeof(float));
}

template <Format F>
TILEFOLD_INLINE void store_row_as(const float* from, Index count, std::byte* to) {
  constexpr Index size = element_size(F);
  Index i = 0;
  for (; i + lanes <= count; i += lanes) store_as<F>(to + i * size, load<F32>(from + i));
  if (i == count) return;
  U32 rest{};
  store_as<F>(&rest, load<F32>(from + i));
  std::memcpy(to + i * size, &rest, (count - i) * size);
}

inline void load_row(Format format, const void* from, Index count, float* to) {
  with_format<Format::float32, Format::bfloat16, Format::float16, Format::f8_e4m3, Format::int8>(
      format, [=](auto f) { load_row_as<f()>(static_cast<const std::byte*>(from), count, to); });
}

inline void store_tile(Format format, const float* values, Index rows, Index columns, std::byte* to,
                       Index stride) {
  with_format<Format::bfloat16, Format::float16, Format::float32>(format, [=](auto f) {
    for (Index row = 0; row < rows; ++row) {
      store_row_as<f()>(values + row * panel_width, columns, to + row * stride);
      // The next tile's rows lie too far apart for the hardware to see them coming.
      const auto next = reinterpret_cast<std::uintptr_t>(to) + (row + rows) * stride;
      prefetch(next);
      prefetch(next + columns * element_size(f()) - 1);
    }
  });
}

inline void store_row(Format format, const float* from, Index count, void* to) {
  store_tile(format, from, 1, count, static_cast<std::byte*>(to), 0);
}

template <Format F>
TILEFOLD_INLINE void load_block(const std::uint8_t* codes, float scale, float* to) {
  TILEFOLD_UNROLL
  for (Index i = 0; i < mx_block; i += 2 * lanes) {
    U32 first;
    U32 second;
    if constexpr (F == Format::mxfp4) {
      load_nibbles(codes + i / 2, first, second);
    } else {
      first = as<U32>(load_widened<std::uint8_t>(codes + i));
      second = as<U32>(load_widened<std::uint8_t>(codes + i + lanes));
    }
    store(to + i, decode<F>(first) * scale);
    store(to + i + lanes, decode<F>(second) * scale);
  }
}

inline void load_mx(Format format, const std::uint8_t* codes, const std::uint8_t* scales,
                    Index blocks, float* to) {
  with_mx_format(format, [=](auto f) {
    for (Index block = 0; block < blocks; ++block) {
      load_block<f()>(codes + block * elements_per_row(f(), mx_block), decode_scale(scales[block]),
                      to + block * mx_block);
    }
  });
}

inline void multiply_row(float* x, const float* factors, Index count) {
  Index i = 0;
  for (; i + lanes <= count; i += lanes) store(x + i, load<F32>(x + i) * load<F32>(factors + i));
  for (; i < count; ++i) x[i] *= factors[i];
}

inline void add_scaled_row(float* total, const float* x, float factor, Index count) {
  Index i = 0;
  for (; i + lanes <= count; i += lanes) {
    store(total + i, load<F32>(total + i) + load<F32>(x + i) * factor);
  }
  for (; i < count; ++i) total[i] += x[i] * factor;
}

}  // namespace tilefold::detail::TILEFOLD_ISA
