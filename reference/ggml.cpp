#include "reference/ggml.hpp"

#include <array>
#include <map>

#include "reference/codecs.hpp"

namespace tilefold::reference {
namespace {

using Bytes = const std::uint8_t*;

double half_at(Bytes bytes) { return decode(Format::float16, bytes[0] + 256U * bytes[1]); }

// Field `index` of `width` bits, in bytes that are read as one little-endian number.
int field(Bytes bytes, int index, int width) {
  return bytes[index * width / 8] >> (index * width % 8) & ((1 << width) - 1);
}

// Value `i`, where each `count` bytes hold their first `count` values in their lowest bits, the
// next `count` above those, and so on.
int stacked(Bytes bytes, int i, int width, int count) {
  const int layers = 8 / width;
  return field(bytes + i / (count * layers) * count + i % count, i / count % layers, width);
}

double uneven(int code) {
  constexpr std::array values = {-127, -104, -83, -65, -49, -35, -22, -10,
                                 1,    13,   25,  38,  53,  69,  89,  113};
  return values.at(code);
}

GgmlWeight q8_0(Bytes b, int i) { return {decode(Format::int8, b[2 + i]), half_at(b)}; }

GgmlWeight q4_0(Bytes b, int i) { return {stacked(b + 2, i, 4, 16) - 8.0, half_at(b)}; }

GgmlWeight q4_1(Bytes b, int i) {
  return {1.0 * stacked(b + 4, i, 4, 16), half_at(b), half_at(b + 2)};
}

GgmlWeight q5_0(Bytes b, int i) {
  return {stacked(b + 6, i, 4, 16) + 16.0 * field(b + 2, i, 1) - 16, half_at(b)};
}

GgmlWeight q5_1(Bytes b, int i) {
  return {stacked(b + 8, i, 4, 16) + 16.0 * field(b + 4, i, 1), half_at(b), half_at(b + 2)};
}

GgmlWeight with_six_bit_scales(Bytes b, int i, double code) {
  const int j = i / 32;
  const Bytes six = b + 4;
  const int s = j < 4 ? six[j] % 64 : six[j + 4] % 16 + 16 * (six[j - 4] / 64);
  const int n = j < 4 ? six[j + 4] % 64 : six[j + 4] / 16 + 16 * (six[j] / 64);
  return {code, half_at(b) * s, -(half_at(b + 2) * n)};
}

GgmlWeight q4_k(Bytes b, int i) { return with_six_bit_scales(b, i, stacked(b + 16, i, 4, 32)); }

GgmlWeight q5_k(Bytes b, int i) {
  return with_six_bit_scales(b, i, stacked(b + 48, i, 4, 32) + 16 * stacked(b + 16, i, 1, 32));
}

GgmlWeight q6_k(Bytes b, int i) {
  return {stacked(b, i, 4, 64) + 16.0 * stacked(b + 128, i, 2, 32) - 32,
          half_at(b + 208) * decode(Format::int8, b[192 + i / 16])};
}

GgmlWeight iq4_nl(Bytes b, int i) { return {uneven(stacked(b + 2, i, 4, 16)), half_at(b)}; }

GgmlWeight iq4_xs(Bytes b, int i) {
  const int s = field(b + 4, i / 32, 4) + 16 * field(b + 2, i / 32, 2);
  return {uneven(stacked(b + 8, i, 4, 16)), half_at(b) * (s - 32)};
}

GgmlWeight mxfp4(Bytes b, int i) {
  return {decode(Format::mxfp4, stacked(b + 1, i, 4, 16)), decode_scale(b[0])};
}

// The scale has no sign and no NaN, and its code 0x7f is zero.
GgmlWeight nvfp4(Bytes b, int i) {
  const int code = b[i / 16];
  const double scale = code == 0x7f ? 0 : code == 0xff ? 480 : decode(Format::fp8_e4m3, code % 128);
  return {decode(Format::nvfp4, stacked(b + 4, i, 4, 8)), scale};
}

}  // namespace

const GgmlType& ggml_type(Format format) {
  static const std::map<Format, GgmlType> types = {
      {Format::q8_0, {32, 34, 32, {0}, q8_0}},       {Format::q4_0, {32, 18, 32, {0}, q4_0}},
      {Format::q4_1, {32, 20, 32, {0, 2}, q4_1}},    {Format::q5_0, {32, 22, 32, {0}, q5_0}},
      {Format::q5_1, {32, 24, 32, {0, 2}, q5_1}},    {Format::q4_k, {256, 144, 32, {0, 2}, q4_k}},
      {Format::q5_k, {256, 176, 32, {0, 2}, q5_k}},  {Format::q6_k, {256, 210, 16, {208}, q6_k}},
      {Format::iq4_nl, {32, 18, 32, {0}, iq4_nl}},   {Format::iq4_xs, {256, 136, 32, {0}, iq4_xs}},
      {Format::ggml_mxfp4, {32, 17, 32, {}, mxfp4}}, {Format::ggml_nvfp4, {64, 36, 16, {}, nvfp4}},
  };
  return types.at(format);
}

}  // namespace tilefold::reference
