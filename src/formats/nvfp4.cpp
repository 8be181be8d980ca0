#include "formats/nvfp4.hpp"

#include <bit>
#include <cmath>

namespace tilefold::detail {
namespace {

constexpr Index block_bytes = nv_block / 2;
constexpr std::uint64_t signs = 0x8888888888888888U;
/// Every E4M3 value is a whole number of these.
constexpr float least_scale = 0x1p-9F;

/// In ggml's layout, the scales of four blocks come before their codes.
const std::byte* ggml_block(const View& view, Index row, Index block) {
  return element_address(view, row, block / 4 * traits(Format::ggml_nvfp4).block_elements);
}

float scale_of(const View& view, Index row, Index block) {
  if (view.format == Format::nvfp4) {
    return e4m3_values[read<std::uint8_t>(scale_address(view, row, block))];
  }
  // ggml ignores the sign, and has numbers for the two codes of NaN.
  const auto code = read<std::uint8_t>(ggml_block(view, row, block) + block % 4);
  if ((code & 0x7f) != 0x7f) return e4m3_values[code & 0x7f];
  return code == 0x7f ? 0 : 480;
}

/// In order, from the lowest nibble, and zeros after the row's end.
std::uint64_t codes_of(const View& view, Index row, Index block) {
  if (view.format == Format::ggml_nvfp4) {
    // Byte j holds the values j and j + 8.
    const auto bytes =
        read<std::uint64_t>(ggml_block(view, row, block) + 4 + block % 4 * block_bytes);
    return gather_nibbles(bytes) | std::uint64_t{gather_nibbles(bytes >> 4)} << 32;
  }
  const std::byte* const from = element_address(view, row, block * block_bytes);
  const Index count = std::min(nv_block, view.shape.columns - block * nv_block);
  if (count == nv_block && view.strides.column == 1) return read<std::uint64_t>(from);
  std::uint64_t codes = 0;
  copy_items(&codes, 1, from, view.strides.column, divide_up(count, 2), 1);
  return codes & ~std::uint64_t{0} >> (64 - 4 * count);
}

float global_scale(const View& view, Index row) {
  return view.extras == nullptr ? 1 : read<float>(extra_address(view, row));
}

}  // namespace

float pack_nvfp4(const View& view, Index row, Word* codes, std::byte* side, Index column) {
  const Index blocks = divide_up(view.shape.columns, nv_block);
  if (blocks % 2 != 0) codes[2 * blocks] = codes[2 * blocks + 1] = 0;
  float global = global_scale(view, row);
  // The scale of a block of zeros means nothing, and must not set the unit.
  const auto multiple = [&](Index block) {
    const float scale = std::abs(scale_of(view, row, block));
    const bool is_zero = (read<std::uint64_t>(codes + 2 * block) & ~signs) == 0;
    if (std::isnan(scale)) global = scale;
    return is_zero || std::isnan(scale) ? 0 : Word(scale / least_scale);
  };
  Word any = 0;
  for (Index block = 0; block < blocks; ++block) {
    const std::uint64_t flips = std::signbit(scale_of(view, row, block)) ? signs : 0;
    write(codes + 2 * block, codes_of(view, row, block) ^ flips);
    any |= multiple(block);
  }
  const int base = any == 0 ? 0 : std::countr_zero(any);
  std::uint64_t squares = 0;
  for (Index block = 0; block < blocks; ++block) {
    const Word scale = multiple(block) >> base;
    const int shift = std::bit_width(scale >> 4);
    side[nv_header_bytes + block * panel_width + column] = std::byte(shift << 4 | scale >> shift);
    squares += std::uint64_t{scale} * scale;
  }
  write(side + column * sizeof(float), global);
  write(side + word_row_bytes + column * sizeof(float), least_scale / 2 * power_of_two(base));
  // The tiles multiply by scales of 16 bits.
  if (any >> base > INT16_MAX) return INFINITY;
  return float(squares) * nv_block * 12 * 12;
}

void decode_nvfp4(const View& view, Index row, float* values) {
  for (Index block = 0; block * nv_block < view.shape.columns; ++block) {
    const float scale = scale_of(view, row, block);
    const float global = global_scale(view, row);
    std::uint64_t codes = codes_of(view, row, block);
    for (Index i = 0; i < nv_block; ++i, codes >>= 4) {
      // E2M1 is E4M3 with its exponent's two upper bits and its mantissa's two lower bits zero.
      const float element = e4m3_values[(codes & 8) << 4 | (codes & 7) << 2] * 64;
      *values++ = element * scale * global;
    }
  }
}

}  // namespace tilefold::detail
