#include "reference/ggml.hpp"

#include <array>
#include <bit>
#include <map>
#include <string_view>

#include "reference/codecs.hpp"
#include "src/formats/grid_digits.hpp"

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

// ggml has no negative zero.
double e2m1(int code) { return code == 8 ? 0 : decode(Format::mxfp4, code); }

GgmlWeight mxfp4(Bytes b, int i) { return {e2m1(stacked(b + 1, i, 4, 16)), decode_scale(b[0])}; }

// The scale has no sign and no NaN, and its code 0x7f is zero.
GgmlWeight nvfp4(Bytes b, int i) {
  const int code = b[i / 16];
  const double scale = code == 0x7f ? 0 : code == 0xff ? 480 : decode(Format::fp8_e4m3, code % 128);
  return {e2m1(stacked(b + 4, i, 4, 8)), scale};
}

GgmlWeight q2_k(Bytes b, int i) {
  const int both = b[i / 16];
  const int minimum = both / 16;
  return {1.0 * stacked(b + 16, i, 2, 32), half_at(b + 80) * (both % 16),
          -(half_at(b + 82) * minimum)};
}

GgmlWeight q3_k(Bytes b, int i) {
  const int s = stacked(b + 96, i / 16, 4, 8) + 16 * stacked(b + 104, i / 16, 2, 4);
  return {stacked(b + 32, i, 2, 32) + 4.0 * stacked(b, i, 1, 32) - 4, half_at(b + 108) * (s - 32)};
}

GgmlWeight q1_0(Bytes b, int i) { return {2.0 * field(b + 2, i, 1) - 1, half_at(b)}; }
GgmlWeight q2_0(Bytes b, int i) { return {field(b + 2, i, 2) - 1.0, half_at(b)}; }
GgmlWeight tq2_0(Bytes b, int i) { return {stacked(b, i, 2, 32) - 1.0, half_at(b + 64)}; }

GgmlWeight tq1_0(Bytes b, int i) {
  const int count = i < 160 ? 32 : i < 240 ? 16 : 4;
  const int first = i < 160 ? 0 : i < 240 ? 160 : 240;
  int fraction = b[first / 5 + (i - first) % count];
  for (int place = 0; place < (i - first) / count; ++place) fraction = fraction * 3 % 256;
  const int digit = fraction * 3 / 256;
  return {digit - 1.0, half_at(b + 52)};
}

GgmlWeight f8_e4m3(Bytes b, int /*i*/) { return {decode(Format::fp8_e4m3, b[0]), 1}; }

// `count` bits from bit `first` on, in bytes that are read as one little-endian number.
int bits_at(Bytes bytes, int first, int count) {
  int value = 0;
  for (int bit = count - 1; bit >= 0; --bit) value = 2 * value + field(bytes, first + bit, 1);
  return value;
}

// The code books are data of the formats, which the tests compare with the gguf package's.
namespace grids = detail::grid_digits;

int level_at(std::string_view grid, int size, int entry, int i) {
  return grid.at(entry * (size + 1) + i % size) - '0';
}

// The eighth sign makes the number of negative weights even.
int sign_of_seven(int seven, int i) {
  const int bit = i % 8 == 7 ? std::popcount(unsigned(seven)) % 2 : seven >> i % 8 & 1;
  return 1 - 2 * bit;
}

GgmlWeight iq2(Bytes b, int level, int sign, int s) {
  return {1.0 * std::array{8, 25, 43}.at(level) * sign, half_at(b) * (2 * s + 1) / 8};
}

GgmlWeight iq2_xxs(Bytes b, int i) {
  const Bytes step = b + 2 + i / 32 * 8;
  return iq2(b, level_at(grids::iq2_xxs, 8, step[i / 8 % 4], i),
             sign_of_seven(bits_at(step + 4, i / 8 % 4 * 7, 7), i), step[7] / 16);
}

GgmlWeight iq2_xs(Bytes b, int i) {
  return iq2(b, level_at(grids::iq2_xs, 8, bits_at(b + 2, i / 8 * 16, 9), i),
             sign_of_seven(bits_at(b + 2, i / 8 * 16 + 9, 7), i), field(b + 66, i / 16, 4));
}

GgmlWeight iq2_s(Bytes b, int i) {
  return iq2(b, level_at(grids::iq2_s, 8, b[2 + i / 8] + 256 * field(b + 66, i / 8, 2), i),
             1 - 2 * field(b + 34, i, 1), field(b + 74, i / 16, 4));
}

GgmlWeight iq3_xxs(Bytes b, int i) {
  const Bytes rest = b + 66 + i / 32 * 4;
  const int level = level_at(grids::iq3_xxs, 4, b[2 + i / 4], i);
  const int s = rest[3] / 16;
  return {(level == 7 ? 62.0 : 4.0 + 8 * level) * sign_of_seven(bits_at(rest, i / 8 % 4 * 7, 7), i),
          half_at(b) * (2 * s + 1) / 4};
}

GgmlWeight iq3_s(Bytes b, int i) {
  const int level = level_at(grids::iq3_s, 4, b[2 + i / 4] + 256 * field(b + 66, i / 4, 1), i);
  return {(2.0 * level + 1) * (1 - 2 * field(b + 74, i, 1)),
          half_at(b) * (2 * field(b + 106, i / 32, 4) + 1)};
}

GgmlWeight iq1(int entry, int i, int shift, double d, int s) {
  return {8.0 * (level_at(grids::iq1, 8, entry, i) - 1) + 1 - 2 * shift, d * (2 * s + 1) / 8};
}

GgmlWeight iq1_s(Bytes b, int i) {
  const Bytes rest = b + 34 + i / 32 * 2;
  return iq1(b[2 + i / 8] + 256 * bits_at(rest, i / 8 % 4 * 3, 3), i, bits_at(rest, 15, 1),
             half_at(b), bits_at(rest, 12, 3));
}

GgmlWeight iq1_m(Bytes b, int i) {
  const int nibble = field(b + 32, i / 8, 4);
  unsigned d = 0;
  for (int part = 3; part >= 0; --part) d = 16 * d + b[49 + 2 * part] / 16;
  return iq1(b[i / 8] + 256 * (nibble % 8), i, nibble / 8, decode(Format::float16, d),
             bits_at(b + 48, i / 64 * 16 + i / 16 % 4 * 3, 3));
}

}  // namespace

const GgmlType& ggml_type(Format format) {
  static const std::map<Format, GgmlType> types = {
      {Format::q8_0, {32, 34, 32, {0}, q8_0}},
      {Format::q4_0, {32, 18, 32, {0}, q4_0}},
      {Format::q4_1, {32, 20, 32, {0, 2}, q4_1}},
      {Format::q5_0, {32, 22, 32, {0}, q5_0}},
      {Format::q5_1, {32, 24, 32, {0, 2}, q5_1}},
      {Format::q4_k, {256, 144, 32, {0, 2}, q4_k}},
      {Format::q5_k, {256, 176, 32, {0, 2}, q5_k}},
      {Format::q6_k, {256, 210, 16, {208}, q6_k}},
      {Format::iq4_nl, {32, 18, 32, {0}, iq4_nl}},
      {Format::iq4_xs, {256, 136, 32, {0}, iq4_xs}},
      {Format::ggml_mxfp4, {32, 17, 32, {}, mxfp4}},
      {Format::ggml_nvfp4, {64, 36, 16, {}, nvfp4}},
      {Format::q2_k, {256, 84, 16, {80, 82}, q2_k}},
      {Format::q3_k, {256, 110, 16, {108}, q3_k}},
      {Format::iq1_s, {256, 50, 32, {0}, iq1_s}},
      {Format::iq1_m, {256, 56, 16, {}, iq1_m}},
      {Format::iq2_xxs, {256, 66, 32, {0}, iq2_xxs}},
      {Format::iq2_xs, {256, 74, 16, {0}, iq2_xs}},
      {Format::iq2_s, {256, 82, 16, {0}, iq2_s}},
      {Format::iq3_xxs, {256, 98, 32, {0}, iq3_xxs}},
      {Format::iq3_s, {256, 110, 32, {0}, iq3_s}},
      {Format::q1_0, {128, 18, 32, {0}, q1_0}},
      {Format::q2_0, {64, 18, 32, {0}, q2_0}},
      {Format::tq1_0, {256, 54, 32, {52}, tq1_0}},
      {Format::tq2_0, {256, 66, 32, {64}, tq2_0}},
      {Format::f8_e4m3, {1, 1, 32, {}, f8_e4m3}},
  };
  return types.at(format);
}

std::size_t factor_count(Format format) {
  return format == Format::iq1_m ? 1 : ggml_type(format).factors.size();
}

void set_factor(Format format, std::uint8_t* block, std::size_t index, std::uint32_t code) {
  if (format == Format::iq1_m) {
    for (int part = 0; part < 4; ++part) {
      block[49 + 2 * part] = block[49 + 2 * part] % 16 + 16 * (code >> 4 * part & 15);
    }
    return;
  }
  std::uint8_t* const place = block + ggml_type(format).factors.at(index);
  place[0] = code & 0xff;
  place[1] = code >> 8;
}

}  // namespace tilefold::reference
