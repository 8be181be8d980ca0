// Applies scales to the sums of a tile: once in the epilogue, or piece by piece along K.
#pragma once

#include "cpu/vector/codec.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// Calls `use(row, column, value)` with each vector of `(sums * column_scales) * row_scales`.
/// A missing scale counts as 1, which changes no bit.
template <typename Use>
TILEFOLD_INLINE void for_each_scaled(const ScaleJob job, const Use& use) {
  F32 column_scales[panel_vectors];
  TILEFOLD_UNROLL
  for (Index v = 0; v < panel_vectors; ++v) {
    column_scales[v] =
        job.column_scales == nullptr ? splat(1.0F) : load<F32>(job.column_scales + v * lanes);
  }
  for (Index row = 0; row < job.rows; ++row) {
    const float row_scale = job.row_scales == nullptr ? 1.0F : job.row_scales[row];
    TILEFOLD_UNROLL
    for (Index v = 0; v < panel_vectors; ++v) {
      const I32 bits =
          load<I32>(static_cast<const Word*>(job.sums) + row * panel_width + v * lanes);
      const F32 sum = job.integers ? to_float(bits) : as<F32>(bits);
      use(row, v * lanes, sum * column_scales[v] * row_scale);
    }
  }
}

template <typename Use>
TILEFOLD_INLINE void for_each_result(const ScaleJob& job, const float* bias, const Use& use) {
  for_each_scaled(job, [&](Index row, Index column, F32 value) {
    use(row, column, bias == nullptr ? value : value + load<F32>(bias + column));
  });
}

inline void dequantize(const ScaleJob& job, const float* bias, float* out) {
  for_each_result(job, bias, [out](Index row, Index column, F32 value) {
    store(out + row * panel_width + column, value);
  });
}

inline void write_tile(Format format, const ScaleJob& job, const float* bias, std::byte* to,
                       Index stride) {
  const Index rows = job.rows;
  with_format<Format::bfloat16, Format::float16, Format::float32>(format, [&](auto f) {
    constexpr Index size = element_size(f());
    for_each_result(job, bias, [=](Index row, Index column, F32 value) {
      std::byte* const place = to + row * stride + column * size;
      store_as<f()>(place, value);
      // As in `store_tile`.
      if (column * size % cache_line == 0)
        prefetch(reinterpret_cast<std::uintptr_t>(place) + rows * stride);
    });
  });
}

inline void add_scaled_float(const ScaleJob& job, float* total) {
  for_each_scaled(job, [total](Index row, Index column, F32 value) {
    const Index offset = row * panel_width + column;
    store(total + offset, load<F32>(total + offset) + value);
  });
}

/// For int32 sums, and with both scales present. One is a power of two, so the products are exact
/// and fusing them changes no bit.
inline void add_scaled_double(const ScaleJob& job, double* total) {
  constexpr Index step = lanes / 2;
  F64 column_scales[panel_width / step];
  TILEFOLD_UNROLL
  for (Index v = 0; v < panel_width / step; ++v) {
    column_scales[v] = load_doubles(job.column_scales + v * step);
  }
  const auto* sums = static_cast<const std::int32_t*>(job.sums);
  for (const float *scale = job.row_scales, *end = scale + job.rows; scale != end; ++scale) {
    const F64 row_scale = double{*scale} - F64{};
    TILEFOLD_UNROLL
    for (Index v = 0; v < panel_width / step; ++v, sums += step, total += step) {
      store(total,
            multiply_add(load_doubles(sums) * column_scales[v], row_scale, load<F64>(total)));
    }
  }
}

/// The products are exact, so fusing them changes no bit.
inline void add_exact(const double* a, const float* w, Index count, double* total) {
  constexpr Index step = lanes / 2;
  F64 sums[panel_width / step];
  TILEFOLD_UNROLL
  for (Index v = 0; v < panel_width / step; ++v) sums[v] = load<F64>(total + v * step);
  for (Index k = 0; k < count; ++k, w += panel_width) {
    TILEFOLD_UNROLL
    for (Index v = 0; v < panel_width / step; ++v) {
      sums[v] = multiply_add(load_doubles(w + v * step), a[k] - F64{}, sums[v]);
    }
  }
  TILEFOLD_UNROLL
  for (Index v = 0; v < panel_width / step; ++v) store(total + v * step, sums[v]);
}

inline void round_to_float(const double* total, Index rows, float* out) {
  for (Index i = 0; i < rows * panel_width; i += lanes / 2) {
    store(out + i, __builtin_convertvector(load<F64>(total + i), HalfF32));
  }
}

inline void decode_panel_scales(const Piece& w, float* out) {
  for (Index block = w.blocks.begin; block < w.blocks.end; ++block, out += panel_width) {
    const std::uint8_t* bytes = w.panel->scale_bytes(block);
    for (Index i = 0; i < panel_width; i += lanes) store(out + i, decode_scales(bytes + i) * 0.5F);
  }
}

}  // namespace tilefold::detail::TILEFOLD_ISA
