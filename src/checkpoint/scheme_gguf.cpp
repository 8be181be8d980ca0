// ggml's blocks. They are packed as they lie, but callers get three of them in the layout that
// their format has in safetensors.
#include <cstring>

#include "checkpoint/scheme.hpp"

namespace tilefold::detail {
namespace {

std::string gguf_name(Format format) {
  std::string_view own = to_string(format);
  if (own.starts_with("ggml_")) own.remove_prefix(5);
  std::string name(own);
  for (char& letter : name) {
    if (letter >= 'a' && letter <= 'z') letter = static_cast<char>(letter - 'a' + 'A');
  }
  return name;
}

/// A block is `scales` bytes, and for each of them `half` bytes, of which byte j holds the values j
/// and j + half.
void unpack_gguf_fp4(Bytes blocks, std::size_t scales, std::size_t half, const MutableView& out) {
  auto* data = static_cast<std::byte*>(out.data);
  auto* scale = static_cast<std::byte*>(out.scales);
  for (; !blocks.empty(); blocks = blocks.subspan(scales * (1 + half))) {
    for (std::size_t part = 0; part < scales; ++part, data += half) {
      // ggml reads an E4M3 scale without its sign, and its NaN as zero.
      const std::byte e4m3 =
          blocks[part] == std::byte{0x7F} ? std::byte{0} : blocks[part] & std::byte{0x7F};
      *scale++ = out.format == Format::nvfp4 ? e4m3 : blocks[part];
      const Bytes codes = blocks.subspan(scales + part * half, half);
      for (std::size_t pair = 0; pair < half / 2; ++pair) {
        const std::byte even = codes[2 * pair];
        const std::byte odd = codes[2 * pair + 1];
        data[pair] = (even & std::byte{0x0F}) | odd << 4;
        data[pair + half / 2] = even >> 4 | (odd & std::byte{0xF0});
      }
    }
  }
}

/// A block is a float16 scale, and then 32 values.
void unpack_gguf_q8(Bytes blocks, const MutableView& out) {
  constexpr std::int64_t values = 32;
  constexpr std::int64_t block_bytes = 2 + values;
  const std::int64_t count = std::ssize(blocks) / block_bytes;
  std::vector<std::uint16_t> scales(count);
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(&scales[i], &blocks[i * block_bytes], 2);
    std::memcpy(static_cast<std::byte*>(out.data) + i * values, &blocks[i * block_bytes + 2],
                values);
  }
  const Shape shape = {out.shape.rows, count / out.shape.rows};
  quantize(View(Format::float16, shape, scales.data()),
           MutableView(Format::float32, shape, out.scales), {}, {.threads = 1});
}

void read_blocks(Format format, const RowBytes& stored, const RowSpan& rows,
                 const MutableView& out) {
  if (out.format == format) return stored.copy(rows, out);
  const std::int64_t size = elements_per_row(format, out.shape.columns);
  std::vector<std::byte> blocks(rows.count * size);
  stored.copy(rows, blocks.data(), size);
  if (format == Format::q8_0) return unpack_gguf_q8(blocks, out);
  if (format == Format::ggml_mxfp4) return unpack_gguf_fp4(blocks, 1, 16, out);
  unpack_gguf_fp4(blocks, 4, 8, out);
}

Format block_format(const StoredModule& module) {
  std::string supported;
  for (const Format format : formats()) {
    if (!is_blocks(format)) continue;
    if (module.data.dtype == gguf_name(format)) return format;
    supported += gguf_name(format) + ", ";
  }
  module.refuse("GGUF's " + module.data.dtype + "; " + supported +
                "BF16, F16 and F32 are supported");
}

}  // namespace

StoredWeights gguf_weights(StoredModule& module) {
  const Format format = block_format(module);
  const RowBytes blocks{&module.data, shape_of(module.data, module.data.shape)};
  const bool nvfp4 = format == Format::ggml_nvfp4;
  // As in llama.cpp, NVFP4 need not have this tensor.
  const GlobalScales factors(module, nvfp4 ? module.take({".scale"}) : nullptr, blocks.shape,
                             false);
  return module.weights(format, blocks.shape, 0, [=](const RowSpan& rows, const MutableView& out) {
    read_blocks(format, blocks, rows, out);
    if (nvfp4) factors.read(rows, out);
  });
}

}  // namespace tilefold::detail
