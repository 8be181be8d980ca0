#include "tests/support/data.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "reference/codecs.hpp"
#include "reference/elements.hpp"
#include "reference/quantize.hpp"

namespace tilefold::test {
namespace {

// One odd row sends all its neighbours in a packed panel down the slow route, so most bands of this
// many rows keep to one texture.
constexpr std::int64_t band_rows = 32;

bool has_random_scales(Texture texture) { return texture >= Texture::close_scales; }

int block_exponent(Random& random, Texture texture) {
  switch (texture) {
    case Texture::rare_scales:
      return random.one_in(24) ? random.between(-6, 6) : 0;
    case Texture::close_scales:
      return random.between(-3, 0);
    case Texture::exact_scales:
      return random.between(-10, 2);
    case Texture::far_scales:
      return random.between(-36, 4);
    case Texture::any_scales:
      return random.between(-127, 127);
    default:
      return 0;
  }
}

void fill_from_floats(Random& random, const MutableView& row, Texture texture, int shift) {
  std::vector<float> x(row.shape.columns);
  const bool zero_row = texture == Texture::zero_blocks && random.one_in(4);
  float scale = 1;
  for (std::size_t k = 0; k < x.size(); ++k) {
    if (k % mx_block == 0) {
      const bool zero = zero_row || (texture == Texture::zero_blocks && random.one_in(3));
      scale = zero ? 0 : std::ldexp(1.0F, std::min(block_exponent(random, texture) + shift, 125));
    }
    x[k] = scale * (texture == Texture::student ? random.student() : random.normal());
    if (texture == Texture::outlier_columns && k % 149 == 5) x[k] *= k % 2 == 0 ? 20 : 100;
  }
  reference::quantize(View(x.data(), row.shape), row);
}

// Packing keeps the scales of int4 in the narrowest of these that holds them all.
Format scale_type_for(const Shape& shape) {
  constexpr std::array types = {Format::bfloat16, Format::float32, Format::float16};
  return types[shape.columns % 3];
}

// E4M3 of any sign. The textures up to `close_scales` keep within a few binades, as real rows do.
std::uint8_t nv_scale(Random& random, Texture texture) {
  if (texture == Texture::zero_blocks && random.one_in(3)) return 0;
  const std::int64_t magnitude =
      texture > Texture::close_scales
          ? random.between(0, 0x7e)
          : std::clamp<std::int64_t>(random.between(80, 95) + 8 * block_exponent(random, texture),
                                     0, 0x7e);
  return magnitude | (random.one_in(9) ? 0x80 : 0);
}

void fill_extras(Random& random, const MutableView& row, int shift) {
  for (std::int64_t i = 0; i < reference::extra_count(row); ++i) {
    const double global = std::ldexp(random.normal(), shift - 8);
    reference::set_extra_code(row, 0, i,
                              row.format == Format::uint4
                                  ? random.between(0, random.one_in(9) ? 255 : 15)
                                  : reference::encode(Format::float32, global));
  }
}

void fill_with_codes(Random& random, const MutableView& row, Texture texture, int shift) {
  for (std::int64_t k = 0; k < row.shape.columns; ++k) {
    const std::uint32_t code = random.bits() % (reference::has_nibbles(row.format) ? 16 : 256);
    reference::set_code(row, 0, k, std::isfinite(reference::decode(row.format, code)) ? code : 1);
  }
  const Format scale_type =
      reference::is_int4(row.format) ? scale_type_for(row.shape) : Format::float32;
  if (texture != Texture::any_scales) {
    shift -= is_mx(row.format) ? std::ilogb(reference::largest(row.format)) : 6;
  }
  for (std::int64_t i = 0; i < scales_per_row(row.format, row.shape.columns, row.group); ++i) {
    const int exponent = std::clamp(block_exponent(random, texture) + shift, -127, 127);
    std::uint32_t code = exponent + 127;
    if (row.format == Format::nvfp4) code = nv_scale(random, texture);
    if (is_grouped(row.format)) {
      const double scale = std::ldexp(random.normal() / 4, exponent);
      code = reference::encode(Format::float32, reference::round_to(scale_type, scale));
    }
    reference::set_scale_code(row, 0, i, code);
  }
}

// Random bytes, under scales that follow the texture. `any_scales` has every kind of float16.
void fill_with_blocks(Random& random, const MutableView& row, Texture texture, int shift) {
  const reference::GgmlType& type = reference::ggml_type(row.format);
  auto* block = static_cast<std::uint8_t*>(row.data);
  for (std::int64_t k = 0; k < row.shape.columns; k += type.block_values) {
    std::generate_n(block, type.block_bytes, [&] { return std::uint8_t(random.bits()); });
    const int exponent = block_exponent(random, texture) + shift;
    if (row.format == Format::ggml_mxfp4) block[0] = std::clamp(exponent + 125, 0, 255);
    if (row.format == Format::ggml_nvfp4 && texture != Texture::any_scales) {
      std::generate_n(block, 4, [&] { return nv_scale(random, texture); });
    }
    if (row.format == Format::f8_e4m3 && (block[0] & 0x7f) == 0x7f &&
        texture != Texture::any_scales) {
      block[0] = 1;
    }
    for (std::size_t index = 0; index < reference::factor_count(row.format); ++index) {
      const double usual = std::ldexp(random.normal(), std::clamp(exponent - 6, -26, 12));
      const std::uint32_t sign = random.one_in(2) ? 0x8000 : 0;
      reference::set_factor(
          row.format, block, index,
          texture == Texture::any_scales && random.one_in(2)
              ? sign | random.pick({0, 0, 1, 0x3ff, 0x7bff, 0x7bff, 0x7c00, 0x7c01, 0x7e00})
              : reference::encode(Format::float16, usual));
    }
    block += type.block_bytes;
  }
}

void fill(Random& random, const MutableView& row, Texture texture, int shift) {
  fill_extras(random, row, shift);
  if (is_blocks(row.format)) {
    fill_with_blocks(random, row, texture, shift);
  } else if (is_weights_only(row.format) ||
             (is_quantized(row.format) && has_random_scales(texture))) {
    fill_with_codes(random, row, texture, shift);
  } else {
    fill_from_floats(random, row, texture, shift);
  }
}

void spoil(Random& random, const MutableView& row) {
  if (row.shape.columns == 0 || row.format == Format::int32 || is_blocks(row.format)) return;
  if (row.format == Format::fp8_e4m3 && random.one_in(2)) {
    reference::set_code(row, 0, random.between(0, row.shape.columns - 1), 0x7f);
  } else if (is_quantized(row.format)) {
    const std::int64_t scales = scales_per_row(row.format, row.shape.columns, row.group);
    const std::uint32_t nan =
        !is_grouped(row.format) ? 255 : reference::encode(Format::float32, NAN);
    reference::set_scale_code(row, 0, random.between(0, scales - 1), nan);
  } else {
    const std::int64_t column = random.between(0, row.shape.columns - 1);
    reference::set_element(row, 0, column, random.pick({NAN, HUGE_VALF, -HUGE_VALF}));
  }
}

Texture any_up_to(Random& random, Texture last) {
  return static_cast<Texture>(random.between(0, static_cast<int>(last)));
}

void fill_hostile(Random& random, const MutableView& row) {
  const Texture texture =
      random.one_in(4) ? Texture::any_scales : any_up_to(random, Texture::far_scales);
  fill(random, row, texture, random.pick({0, 0, -140, -122, -101, -64, 64, 118}));
  if (random.one_in(4)) spoil(random, row);
}

void fill_band(Random& random, const MutableView& band, Texture texture) {
  const bool varied = texture >= Texture::mixed;
  const Texture usual = varied ? any_up_to(random, Texture::exact_scales) : texture;
  const bool has_odd_rows = varied && random.one_in(3);
  const bool has_hostile_rows = texture == Texture::hostile && !random.one_in(3);
  for (std::int64_t r = 0; r < band.shape.rows; ++r) {
    if (has_hostile_rows && random.one_in(4)) {
      fill_hostile(random, band.rows(r, 1));
      continue;
    }
    const bool odd = has_odd_rows && random.one_in(3);
    const Texture chosen = odd ? any_up_to(random, Texture::far_scales) : usual;
    fill(random, band.rows(r, 1), chosen, varied ? random.between(-5, 0) : 0);
  }
}

}  // namespace

std::uint64_t Random::bits() {
  std::uint64_t z = state_ += 0x9E3779B97F4A7C15;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
  return z ^ (z >> 31);
}

std::int64_t Random::between(std::int64_t low, std::int64_t high) {
  return low + static_cast<std::int64_t>(bits() % (high - low + 1));
}

float Random::normal() {
  const std::uint64_t word = bits();
  float sum = 0;  // of four uniform values
  for (int shift = 0; shift < 64; shift += 16) sum += static_cast<float>((word >> shift) & 0xFFFF);
  return (sum - 131070.3F) / 37837.2F;
}

float Random::student() {
  float squares = 0;
  for (const float x : {normal(), normal(), normal()}) squares += x * x;
  return normal() / std::sqrt(squares / 3);
}

Tensor random_tensor(Random& random, Format format, const Shape& shape, Texture texture,
                     std::int64_t group) {
  Tensor result(format, shape, group);
  for (std::int64_t i = 0; i < shape.matrices; ++i) {
    for (std::int64_t first = 0; first < shape.rows; first += band_rows) {
      const std::int64_t rows = std::min(band_rows, shape.rows - first);
      fill_band(random, result.view().matrix(i).rows(first, rows), texture);
    }
  }
  return result;
}

Tensor constant_blocks(Format format, const Shape& shape, std::uint8_t byte) {
  const reference::GgmlType& type = reference::ggml_type(format);
  Tensor result(format, shape);
  auto* const bytes = static_cast<std::uint8_t*>(result.view().data);
  const std::int64_t size = reference::row_count(shape) * elements_per_row(format, shape.columns);
  std::fill_n(bytes, size, byte);
  for (std::uint8_t* block = bytes; block < bytes + size; block += type.block_bytes) {
    if (format == Format::ggml_mxfp4) block[0] = 127;
    if (format == Format::ggml_nvfp4) std::fill_n(block, 4, reference::encode(Format::fp8_e4m3, 1));
    for (std::size_t index = 0; index < reference::factor_count(format); ++index) {
      reference::set_factor(format, block, index, reference::encode(Format::float16, 1));
    }
  }
  return result;
}

Tensor constant_tensor(Format format, const Shape& shape, double element, std::int64_t group) {
  Tensor result(format, shape, group);
  const MutableView view = result;
  const std::uint32_t code = reference::encode(format, element);
  const std::uint32_t one =
      is_mx(format) ? 127
                    : reference::encode(is_grouped(format) ? Format::float32 : Format::fp8_e4m3, 1);
  for (std::int64_t row = 0; row < reference::row_count(shape); ++row) {
    for (std::int64_t k = 0; k < shape.columns; ++k) reference::set_code(view, row, k, code);
    for (std::int64_t i = 0; i < scales_per_row(format, shape.columns, group); ++i) {
      reference::set_scale_code(view, row, i, one);
    }
  }
  return result;
}

Tensor rows_with_massive_values(Random& random, const Shape& shape, std::int64_t count,
                                double size) {
  Tensor rows = random_tensor(random, Format::float32, shape, Texture::normal);
  for (std::int64_t row = 0; row < shape.rows; row += 2) {
    for (std::int64_t i = 0; i < count; ++i) reference::set_element(rows, row, 7 + 1000 * i, size);
  }
  return rows;
}

}  // namespace tilefold::test
