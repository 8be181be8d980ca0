#include "formats/nvfp4.hpp"

#include <cmath>

namespace tilefold::detail {
namespace {

constexpr Index block_bytes = nv_block / 2;
constexpr std::uint64_t signs = 0x8888888888888888U;

std::uint8_t scale_byte(const View& view, Index row, Index block) {
  return read<std::uint8_t>(scale_address(view, row, block));
}

/// In order, from the lowest nibble, and zeros after the row's end.
std::uint64_t codes_of(const View& view, Index row, Index block) {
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

void pack_nvfp4(const View& view, Index row, Word* codes, std::byte* side, Index column) {
  const Index blocks = divide_up(view.shape.columns, nv_block);
  if (blocks % 2 != 0) codes[2 * blocks] = codes[2 * blocks + 1] = 0;
  float global = global_scale(view, row);
  for (Index block = 0; block < blocks; ++block) {
    const std::uint8_t byte = scale_byte(view, row, block);
    if (std::isnan(e4m3_values[byte])) global = e4m3_values[byte];
    write(codes + 2 * block, codes_of(view, row, block) ^ (byte >= 0x80 ? signs : 0));
    side[word_row_bytes + block * panel_width + column] = std::byte(byte & 0x7f);
  }
  write(side + column * sizeof(float), global);
}

void decode_nvfp4(const View& view, Index row, float* values) {
  for (Index block = 0; block * nv_block < view.shape.columns; ++block) {
    const float scale = e4m3_values[scale_byte(view, row, block)];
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
