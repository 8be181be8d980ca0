// One row of a view, of any format and strides, read and written four values at a time.
#pragma once

#include "cuda/kernels/instructions.hpp"
#include "formats/codec.hpp"

namespace tilefold::detail::gpu {

/// Four floats, or the bits of four int32.
using Quad = Pack<float, 4>;
using ByteQuad = Pack<std::uint8_t, 4>;

TILEFOLD_HD Quad splat(float x) { return {{x, x, x, x}}; }

template <typename From, typename Function>
TILEFOLD_HD auto map(const Pack<From, 4>& from, const Function& function) {
  Pack<decltype(function(from[0])), 4> to;
  TILEFOLD_UNROLLED
  for (int i = 0; i < 4; ++i) to[i] = function(from[i]);
  return to;
}

/// `quad` with zeros from item `count` on.
TILEFOLD_HD Quad first_items(Quad quad, Index count) {
  TILEFOLD_UNROLLED
  for (int i = 0; i < 4; ++i) quad[i] = i < count ? quad[i] : 0;
  return quad;
}

/// Calls `use.operator()<format>()`.
template <typename Use>
TILEFOLD_HD auto with_float_format(Format format, const Use& use) {
  if (format == Format::bfloat16) return use.template operator()<Format::bfloat16>();
  if (format == Format::float32) return use.template operator()<Format::float32>();
  if (format == Format::float16) return use.template operator()<Format::float16>();
  trap();
}

/// The words that hold four values in a float format.
template <Format F>
TILEFOLD_HD auto rounded(const Quad& x) {
  if constexpr (F == Format::float32) {
    return map(x, [](float value) { return bits_of(value); });
  } else {
    return Pack<std::uint32_t, 2>{{round_pair<F>(x[0], x[1]), round_pair<F>(x[2], x[3])}};
  }
}

template <typename Void>
class BasicLine {
 public:
  /// `row` counts through all the matrices.
  TILEFOLD_HD BasicLine(const BasicView<Void>& view, Index row) : view_(view) {
    const Index matrix = view.shape.matrices > 1 ? row / view.shape.rows : 0;
    row -= matrix * view.shape.rows;
    data_ = matrix * view.strides.matrix + row * view.strides.row;
    scales_ = matrix * view.scale_strides.matrix + row * view.scale_strides.row;
  }

  /// The elements of a plain format from `column`, and zeros past the end of the row.
  TILEFOLD_HD Quad plain(Index column) const { return plain(column, view_.shape.columns - column); }
  TILEFOLD_HD float value(Index column) const { return plain(column, 1)[0]; }

  /// The same for any format, without the scales. In `mxfp4`, `column` is even.
  TILEFOLD_HD Quad elements(Index column) const {
    if (!is_quantized(view_.format)) return plain(column);
    return quantized_elements(column, view_.shape.columns - column);
  }

  TILEFOLD_HD std::uint8_t scale_byte(Index column) const {
    return load<std::uint8_t>(scale_address<std::uint8_t>(column / mx_block));
  }

  /// The scale that applies to `column`, which is 1 in a plain format.
  TILEFOLD_HD float scale(Index column) const {
    if (is_mx(view_.format)) return decode_scale(scale_byte(column));
    if (view_.format != Format::int8) return 1;
    return scale_at(view_.group > 0 ? column / view_.group : 0);
  }

  TILEFOLD_HD float scale_at(Index index) const { return load<float>(scale_address<float>(index)); }

  /// Rounds the first `count` values to the plain format of the row.
  TILEFOLD_HD void put(Index column, Index count, const Quad& values) const {
    with_float_format(stored_as(), [&]<Format F>() {
      using Item = std::conditional_t<F == Format::float32, float, std::uint16_t>;
      write(column, count, std::bit_cast<Pack<Item, 4>>(rounded<F>(values)));
    });
  }

  TILEFOLD_HD void put_codes(Index column, Index count, const ByteQuad& codes) const {
    if (view_.format != Format::mxfp4) return write(column, count, codes);
    const Pack<std::uint8_t, 2> pairs{
        {std::uint8_t(codes[0] | codes[1] << 4), std::uint8_t(codes[2] | codes[3] << 4)}};
    write(column / 2, (count + 1) / 2, pairs);
  }

  template <typename Scale>
  TILEFOLD_HD void put_scale(Index index, Scale scale) const {
    store(scale_address<Scale>(index), scale);
  }

  /// Up to `Count` stored items, in one load if the layout allows.
  template <typename T, int Count>
  TILEFOLD_HD Pack<T, Count> read(Index first, Index count) const {
    if (is_whole<T, Count>(first, count)) return load<Pack<T, Count>>(address<T>(first));
    Pack<T, Count> pack{};
    TILEFOLD_UNROLLED
    for (int i = 0; i < Count; ++i) {
      if (i < count) pack[i] = load<T>(address<T>(first + i));
    }
    return pack;
  }

  template <typename T, int Count>
  TILEFOLD_HD void write(Index first, Index count, const Pack<T, Count>& pack) const {
    if (is_whole<T, Count>(first, count)) return store(address<T>(first), pack);
    TILEFOLD_UNROLLED
    for (int i = 0; i < Count; ++i) {
      if (i < count) store(address<T>(first + i), pack[i]);
    }
  }

 private:
  template <typename T>
  using Pointer = typename BasicView<Void>::template Pointer<T>;

  template <typename T>
  TILEFOLD_HD Pointer<T> address(Index element) const {
    return static_cast<Pointer<T>>(view_.data) + (data_ + element * view_.strides.column);
  }

  template <typename T>
  TILEFOLD_HD Pointer<T> scale_address(Index index) const {
    return static_cast<Pointer<T>>(view_.scales) + (scales_ + index * view_.scale_strides.column);
  }

  template <typename T, int Count>
  TILEFOLD_HD bool is_whole(Index first, Index count) const {
    return count >= Count && view_.strides.column == 1 &&
           is_aligned(address<T>(first), Count * sizeof(T));
  }

  template <Format F, typename Code>
  TILEFOLD_HD static Quad decode(const Pack<Code, 4>& codes) {
    return map(codes, [](Code code) {
      constexpr Minifloat type = element_type(F);
      return type.decode(code);
    });
  }

  /// The bits of int32 pass through floats.
  TILEFOLD_HD Format stored_as() const {
    return view_.format == Format::int32 ? Format::float32 : view_.format;
  }

  TILEFOLD_HD Quad plain(Index column, Index count) const {
    if (stored_as() == Format::float32) return read<float, 4>(column, count);
    const auto codes = read<std::uint16_t, 4>(column, count);
    if (view_.format == Format::float16) return decode<Format::float16>(codes);
    if (view_.format != Format::bfloat16) trap();
    return map(codes, [](std::uint16_t code) { return from_bfloat16(code); });
  }

  TILEFOLD_HD Quad quantized_elements(Index column, Index count) const {
    if (view_.format == Format::mxfp4) {
      const auto pairs = read<std::uint8_t, 2>(column / 2, (count + 1) / 2);
      const Pack<int, 4> codes{{pairs[0] & 15, pairs[0] >> 4, pairs[1] & 15, pairs[1] >> 4}};
      return first_items(decode<Format::mxfp4>(codes), count);
    }
    const ByteQuad codes = read<std::uint8_t, 4>(column, count);
    if (view_.format == Format::mxfp8_e4m3) return decode<Format::mxfp8_e4m3>(codes);
    if (view_.format == Format::mxfp8_e5m2) return decode<Format::mxfp8_e5m2>(codes);
    if (view_.format != Format::int8) trap();
    return map(codes, [](std::uint8_t code) { return float(std::int8_t(code)); });
  }

  const BasicView<Void>& view_;
  Index data_;
  Index scales_;
};

/// What stands in the output of a call whose list was bad.
TILEFOLD_HD Quad nan_quad() {
  const float nan = float_of(nan_bits);
  return {{nan, nan, nan, nan}};
}

using Line = BasicLine<const void>;
using MutableLine = BasicLine<void>;

}  // namespace tilefold::detail::gpu
