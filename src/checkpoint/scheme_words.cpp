// The schemes that pack integers into int32 words, the first one lowest.
//
//                       codes             zero points            scales
//   compressed-tensors  [N, K / 8]        [N / 8, groups]        [N, groups]
//   GPTQ                [K / 8, N]        [groups, N / 8]        [groups, N]
//   AWQ, Quark's groups [K, N / 8]        [groups, N / 8]        [groups, N]
//   Quark's rows        [N, K / 8]        [N / 8]                [N]
//
// That is for 4 bits. With 8, a word holds four, and every zero point must be 128. AWQ and Quark
// may reorder the values within each word, and Quark's may be signed.
#include <algorithm>
#include <array>
#include <cstring>

#include "checkpoint/scheme.hpp"
#include "support/arithmetic.hpp"

namespace tilefold::detail {
namespace {

constexpr std::int64_t word_bits = 32;

template <typename T>
T element_at(const StoredTensor& tensor, std::int64_t index) {
  T value;
  std::memcpy(&value, &tensor.bytes[index * sizeof value], sizeof value);
  return value;
}

/// Of an I32 or I64 tensor.
Dimensions integers_in(const StoredTensor& tensor) {
  if (!is_one_of(tensor.dtype, {"I32", "I64"})) fail(tensor.label(), " must be int32 or int64");
  const bool wide = tensor.dtype == "I64";
  Dimensions values(tensor.elements());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] = wide ? element_at<std::int64_t>(tensor, i) : element_at<std::int32_t>(tensor, i);
  }
  tensor.release(tensor.bytes);
  return values;
}

/// Where each of a word's values lies in it.
using Places = std::array<int, 8>;
constexpr Places plain_places = {0, 1, 2, 3, 4, 5, 6, 7};
constexpr Places awq_places = {0, 4, 1, 5, 2, 6, 3, 7};

/// Flipping each nibble's top bit adds 8 to signed values, which makes them unsigned.
constexpr std::uint32_t sign_bits = 0x88888888;

/// Zero points in words that run along N.
struct ZeroWords {
  /// Its `height` is the rows in a word.
  Grid words;
  Places places = plain_places;
  /// GPTQ's first version stores a word less 1 in each field, with a borrow wherever one was 0.
  bool less_one = false;
  std::uint32_t flips = 0;

  std::uint8_t at(std::int64_t matrix, std::int64_t row, std::int64_t column) const {
    const std::int64_t bits = word_bits / words.height;
    const std::uint32_t mask = (1U << bits) - 1;
    auto word = element_at<std::uint32_t>(*words.tensor, words.index(matrix, row, column));
    if (less_one) word += ~0U / mask;
    return static_cast<std::uint8_t>((word ^ flips) >> places[row % words.height] * bits & mask);
  }

  /// The share of those of the first rows that lie in the middle half of 4 bits.
  double share_in_the_middle(const Shape& shape) const {
    const std::int64_t rows = std::min<std::int64_t>(shape.rows, 64);
    std::int64_t count = 0;
    for (std::int64_t column = 0; column < words.columns; ++column) {
      for (std::int64_t row = 0; row < rows; ++row) {
        const int value = at(0, row, column);
        count += value >= 4 && value < 12 ? 1 : 0;
      }
    }
    return static_cast<double>(count) / static_cast<double>(rows * words.columns);
  }

  bool all_are(const Shape& shape, int value) const {
    // A whole word is right if it equals one that is.
    const auto word_at = [&](std::int64_t matrix, std::int64_t row, std::int64_t column) {
      return element_at<std::uint32_t>(*words.tensor, words.index(matrix, row, column));
    };
    bool all = true;
    for (std::int64_t matrix = 0; all && matrix < shape.matrices; ++matrix) {
      for (std::int64_t column = 0; all && column < words.columns; ++column) {
        for (std::int64_t row = 0; all && row < shape.rows;) {
          const bool known =
              row >= words.height && word_at(matrix, row, column) == word_at(matrix, 0, column);
          all = known || at(matrix, row, column) == value;
          row += known ? words.height : 1;
        }
      }
    }
    words.tensor->release(words.tensor->bytes);
    return all;
  }

  void operator()(const RowSpan& rows, const MutableView& out) const {
    auto* next = static_cast<std::uint8_t*>(out.extras);
    for (std::int64_t row = rows.first; row < rows.first + rows.count; ++row) {
      for (std::int64_t column = 0; column < words.columns; ++column) {
        *next++ = at(rows.matrix, row, column);
      }
    }
    words.tensor->release(words.tensor->bytes);
  }
};

/// Signed zero points with a byte each, as compressed-tensors has for a whole tensor, and once had
/// for all.
struct ZeroBytes {
  Grid bytes;

  void operator()(const RowSpan& rows, const MutableView& out) const {
    auto* next = static_cast<std::uint8_t*>(out.extras);
    for (std::int64_t row = rows.first; row < rows.first + rows.count; ++row) {
      for (std::int64_t column = 0; column < bytes.columns; ++column) {
        *next++ =
            8 + element_at<std::uint8_t>(*bytes.tensor, bytes.index(rows.matrix, row, column));
      }
    }
    bytes.tensor->release(bytes.tensor->bytes);
  }
};

/// Transposes 8 x 8 nibbles, by swapping ever smaller corners.
void transpose_nibbles(std::array<std::uint32_t, 8>& words) {
  std::uint32_t mask = 0x0000FFFF;
  for (int step = 4; step > 0; step /= 2, mask ^= mask << 4 * step) {
    for (int i = 0; i < 8; ++i) {
      if ((i & step) != 0) continue;
      const std::uint32_t change = (words[i] >> 4 * step ^ words[i + step]) & mask;
      words[i] ^= change << 4 * step;
      words[i + step] ^= change;
    }
  }
}

void copy_awq_codes(const StoredTensor& data, const Places& places, std::uint32_t flips,
                    const RowSpan& rows, const MutableView& out) {
  constexpr std::int64_t band = 16;  // the words in a cache line
  const std::int64_t width = data.shape[1];
  const std::int64_t length = out.shape.columns / 8;
  const std::int64_t end = divide_up(rows.first + rows.count, 8);
  auto* to = static_cast<std::byte*>(out.data);
  for (std::int64_t begin = rows.first / 8; begin < end; begin += band) {
    for (std::int64_t k = 0; k < length; ++k) {
      for (std::int64_t column = begin; column < std::min(begin + band, end); ++column) {
        std::array<std::uint32_t, 8> words{};
        for (int i = 0; i < 8; ++i) {
          words[i] = element_at<std::uint32_t>(data, (8 * k + i) * width + column) ^ flips;
        }
        transpose_nibbles(words);
        for (int i = 0; i < 8; ++i) {
          const std::int64_t row = 8 * column + i - rows.first;
          if (row < 0 || row >= rows.count) continue;
          std::memcpy(to + 4 * (row * length + k), &words[places[i]], 4);
        }
      }
    }
  }
  data.release(data.bytes);
}

/// `zero_points` is empty if all are in the middle of the range.
StoredWeights integer_weights(const StoredModule& module, const Shape& shape, std::int64_t bits,
                              const StoredWeights::Reader& codes, const Grid& scales,
                              const StoredWeights::Reader& zero_points) {
  if (bits == 8 && zero_points) module.refuse("8-bit integers with nonzero zero points");
  if (bits == 4 && scales.group % mx_block != 0) {
    module.refuse("4-bit integers in groups of " + std::to_string(scales.group) +
                  ", which is no multiple of 32");
  }
  const Format format = bits == 8 ? Format::int8 : zero_points ? Format::uint4 : Format::int4;
  return module.weights(
      format, shape, scales.group, [=](const RowSpan& rows, const MutableView& out) {
        codes(rows, out);
        scales.read(rows, out.scales);
        if (zero_points) zero_points(rows, out);
        if (bits == 4) return;
        for (std::byte& code :
             std::span(static_cast<std::byte*>(out.data), rows.count * shape.columns)) {
          code ^= std::byte{0x80};
        }
      });
}

StoredWeights::Reader reader_of(const RowBytes& codes) {
  return [codes](const RowSpan& rows, const MutableView& out) { codes.copy(rows, out); };
}

void check_bits(const StoredModule& module, std::int64_t bits) {
  if (bits != 4 && bits != 8) {
    module.refuse(std::to_string(bits) + "-bit integers; 4 and 8 bits are supported");
  }
}

/// Takes the group of each column, if the columns are in the order of their groups.
void take_group_indices(StoredModule& module, Suffixes suffixes, const Shape& shape,
                        std::int64_t group) {
  const StoredTensor* tensor = module.take(suffixes);
  if (tensor == nullptr) {
    if (module.config.activation_order && group > 0) {
      module.fail_missing("activation order is", suffixes);
    }
    return;
  }
  if (tensor->shape != Dimensions{shape.columns}) module.fail_misfit(*tensor, "group indices");
  const Dimensions indices = integers_in(*tensor);
  // compressed-tensors' mark for no order.
  if (std::ranges::count(indices, -1) == shape.columns) return;
  for (std::int64_t k = 0; k < shape.columns; ++k) {
    if (indices[k] != (group == 0 ? 0 : k / group)) {
      module.refuse("activation order (desc_act or actorder): " + tensor->name +
                    " scatters the columns of each group");
    }
  }
}

/// The shape of compressed-tensors' values, and their bits.
std::pair<Shape, std::int64_t> unpacked_shape(StoredModule& module) {
  Shape shape = shape_of(module.data, module.data.shape);
  const std::int64_t words = shape.columns;
  std::set<std::int64_t> widths;
  for (const IntegerScheme& scheme : module.config.integers) widths.insert(scheme.bits);
  const Suffixes suffixes = {".weight_shape", "_shape"};
  const StoredTensor* stated = module.take(suffixes);
  if (stated == nullptr) {
    if (widths.size() != 1) module.fail_missing("shape is", suffixes);
    check_bits(module, *widths.begin());
    shape.columns = words * word_bits / *widths.begin();
    return {shape, *widths.begin()};
  }
  const Dimensions sizes = stated->elements() == shape.rank ? integers_in(*stated) : Dimensions{0};
  shape.columns = std::clamp<std::int64_t>(sizes.back(), 0, words * word_bits);
  if (widths.empty()) widths = {1, 2, 3, 4, 5, 6, 7, 8};
  std::erase_if(widths, [&](std::int64_t bits) {
    return bits > word_bits || divide_up(shape.columns * bits, word_bits) != words;
  });
  if (widths.size() != 1 || !has_shape(sizes, shape, shape.columns)) {
    module.fail_misfit(*stated, "sizes in");
  }
  check_bits(module, *widths.begin());
  return {shape, *widths.begin()};
}

StoredWeights::Reader packed_zero_points(StoredModule& module, const Shape& shape,
                                         std::int64_t bits, const Grid& scales) {
  const Suffixes suffixes = {".weight_zero_point", "_zero_point"};
  const StoredTensor* tensor = module.take(suffixes);
  const std::set<IntegerScheme>& stated = module.config.integers;
  const bool asymmetric = stated.contains({bits, false});
  if (tensor == nullptr) {
    if (asymmetric && !stated.contains({bits, true})) {
      module.fail_missing("zero points are", suffixes);
    }
    return {};
  }
  Grid grid = scales;
  grid.tensor = tensor;
  if (tensor->dtype == "I8" && tensor->shape == scales.tensor->shape) {
    if (!(asymmetric && bits == 4) && tensor->is_zero()) return {};
    const auto fits = [](std::byte code) { return ((static_cast<int>(code) + 8) & 0xF0) == 0; };
    if (bits == 4 && !std::ranges::all_of(tensor->bytes, fits)) {
      fail("the zero points ", tensor->label(), " are not all from -8 to 7");
    }
    return ZeroBytes{grid};
  }
  grid.height = word_bits / bits;
  grid.parts.clear();
  Shape words = shape;
  words.rows = divide_up(shape.rows, grid.height);
  grid.strides = {words.rows * grid.columns, grid.columns, 1};
  if (tensor->dtype != "I32" || !has_shape(tensor->shape, words, grid.columns)) {
    module.fail_misfit(*tensor, "zero points");
  }
  if (bits == 8 && ZeroWords{grid}.all_are(shape, 128)) return {};
  return ZeroWords{grid};
}

/// Where the settings allow both, the zero points tell: they lie near 0 for signed codes, and near
/// 8 for unsigned ones.
bool has_signed_codes(const StoredModule& module, const ZeroWords& zeros, const Shape& shape) {
  const Config& config = module.config;
  if (config.signed_codes.size() < 2) return config.signed_codes.contains(true);
  const double share = zeros.share_in_the_middle(shape);
  const bool awq = config.layout == Layout::awq;
  if (share < 0.1 && (!awq || zeros.all_are(shape, 0))) return true;
  if (share < (awq ? 0.1 : 0.9)) {
    module.refuse("4-bit codes that may be signed or not: neither the settings nor " +
                  zeros.words.tensor->name + " tell");
  }
  return false;
}

/// Copies Quark's rows, whose words may be reordered and signed.
void copy_quark_rows(const RowBytes& codes, const Places& places, std::uint32_t flips,
                     const RowSpan& rows, const MutableView& out) {
  codes.copy(rows, out);
  auto* bytes = static_cast<std::byte*>(out.data);
  for (std::int64_t at = 0; at < rows.count * out.shape.columns / 2; at += 4) {
    std::uint32_t stored = 0;
    std::memcpy(&stored, bytes + at, 4);
    std::uint32_t word = 0;
    for (int i = 0; i < 8; ++i) word |= ((stored ^ flips) >> 4 * places[i] & 15) << 4 * i;
    std::memcpy(bytes + at, &word, 4);
  }
}

/// The 4-bit weights of AWQ and Quark. Signed codes may do without zero points.
StoredWeights reordered_weights(StoredModule& module, const StoredTensor& scales,
                                const StoredTensor* zeros, bool in_groups) {
  const Config& config = module.config;
  const StoredTensor& data = module.data;
  if (data.shape.size() != 2) module.refuse("AWQ's or Quark's 4-bit integers in a stack");
  const Shape stored = shape_of(data, data.shape);
  const Shape shape =
      in_groups ? Shape{stored.columns * 8, stored.rows} : Shape{stored.rows, stored.columns * 8};
  if (shape.columns % 8 != 0) module.refuse("4-bit integers in rows that are no multiple of 8");
  const Grid grid = grid_of_scales(module, scales, shape, in_groups);
  if (!in_groups && grid.columns != 1) module.fail_misfit(scales, "scales");
  const Places& places = config.reordered_words ? awq_places : plain_places;

  const std::int64_t width = divide_up(shape.rows, 8);
  ZeroWords words{{zeros, 8, grid.group, grid.columns, {0, 1, width}}, places};
  bool is_signed = true;
  if (zeros != nullptr) {
    // The one zero point of a whole tensor has a word to itself.
    if (zeros->shape.empty() && scales.elements() == 1) {
      words = {{zeros, 8}, {}};
    } else if (zeros->shape != (in_groups ? Dimensions{grid.columns, width} : Dimensions{width})) {
      module.fail_misfit(*zeros, "zero points");
    }
    if (zeros->dtype != "I32") module.fail_misfit(*zeros, "zero points");
    is_signed = has_signed_codes(module, words, shape);
  } else if (config.signed_codes != std::set{true} || config.integers.contains({4, false})) {
    module.fail_missing("zero points are", {".weight_zero_point"});
  }
  words.flips = is_signed ? sign_bits : 0;
  const bool symmetric =
      zeros == nullptr || (config.integers.contains({4, true}) && words.all_are(shape, 8));
  take_group_indices(module, {".g_idx"}, shape, grid.group);
  StoredWeights::Reader codes =
      std::bind_front(copy_quark_rows, RowBytes{&data, shape}, places, words.flips);
  if (in_groups) codes = std::bind_front(copy_awq_codes, std::cref(data), places, words.flips);
  return integer_weights(module, shape, 4, codes, grid,
                         symmetric ? StoredWeights::Reader() : words);
}

}  // namespace

StoredWeights packed_weights(StoredModule& module, const StoredTensor& scales) {
  const auto [shape, bits] = unpacked_shape(module);
  const Grid grid = grid_of_scales(module, scales, shape);
  take_group_indices(module, {".weight_g_idx", "_g_idx"}, shape, grid.group);
  const StoredWeights::Reader zero_points = packed_zero_points(module, shape, bits, grid);
  return integer_weights(module, shape, bits, reader_of({&module.data, shape}), grid, zero_points);
}

StoredWeights qweight_weights(StoredModule& module, const StoredTensor& scales) {
  const Config& config = module.config;
  const StoredTensor& data = module.data;
  if (config.layout == Layout::none) {
    module.refuse("GPTQ or AWQ, and no quantization_config says which");
  }
  const StoredTensor& zeros = module.need({".qzeros"}, "zero points are");
  if (config.layout == Layout::awq) {
    // AWQ's scales have a column for each row of the weights, whatever the bits.
    const std::int64_t rows = scales.shape.size() == 2 ? scales.shape[1] : 0;
    const bool four_bits = std::ranges::count(config.integers, 4, &IntegerScheme::bits) > 0;
    if (!four_bits || (data.shape.size() == 2 && rows == 4 * data.shape[1])) {
      module.refuse("AWQ with other than 4 bits");
    }
    return reordered_weights(module, scales, &zeros, true);
  }
  if (data.shape.size() != 2) module.refuse("GPTQ in a stack");
  const Shape stored = shape_of(data, data.shape);

  // A module may have other bits than the settings' first. Its zero points tell.
  std::int64_t bits = 0;
  for (const IntegerScheme& scheme : config.integers) {
    if (zeros.shape.size() == 2 &&
        zeros.shape[1] == divide_up(stored.columns * scheme.bits, word_bits)) {
      bits = scheme.bits;
    }
  }
  if (bits == 0) module.fail_misfit(zeros, "zero points");
  check_bits(module, bits);
  const Shape shape = {stored.columns, stored.rows * word_bits / bits};
  if (scales.shape.size() != 2) module.fail_misfit(scales, "scales");
  const Grid grid = grid_of_scales(module, scales, shape, true);
  if (zeros.dtype != "I32" || zeros.shape[0] != grid.columns) {
    module.fail_misfit(zeros, "zero points");
  }
  take_group_indices(module, {".g_idx"}, shape, grid.group);

  const ZeroWords words{
      {&zeros, word_bits / bits, grid.group, grid.columns, {0, 1, zeros.shape[1]}},
      plain_places,
      config.zero_points_less_one};
  const int middle = 1 << (bits - 1);
  const bool said_symmetric = config.integers.contains({bits, true});
  // Symmetric weights have one zero point, which shows the version whatever the settings call it.
  const bool symmetric =
      ((said_symmetric || bits == 8) && words.all_are(shape, middle)) ||
      (said_symmetric && words.all_are(shape, middle + (words.less_one ? 1 : -1)));
  return integer_weights(module, shape, bits, reader_of({&data, shape, 4}), grid,
                         symmetric ? StoredWeights::Reader() : words);
}

StoredWeights quark_weights(StoredModule& module, const StoredTensor& scales) {
  if (module.config.signed_codes.empty()) {
    module.refuse("Quark's integers in words, of a type that its settings do not declare");
  }
  // In two stages, the first scale is that of the whole matrix in FP8, and the second that of int4.
  const StoredTensor* second = module.take({".weight_scale_2"});
  const StoredTensor& own = second == nullptr ? scales : *second;
  if (!float_format(own.dtype)) module.fail_misfit(own, "scales");
  const StoredTensor* zeros =
      module.take({second == nullptr ? ".weight_zero_point" : ".weight_zero_point_2"});
  const bool in_groups = own.shape.size() == 2 && own.shape[1] > 1;
  StoredWeights weights = reordered_weights(module, own, zeros, in_groups);
  if (second == nullptr) return weights;
  weights.reader = [inner = weights.reader,
                    factors = GlobalScales(module, &scales, weights.shape, false)](
                       const RowSpan& rows, const MutableView& out) {
    inner(rows, out);
    const std::int64_t count = scales_per_row(out.format, out.shape.columns, out.group);
    for (std::int64_t i = 0; i < rows.count * count; ++i) {
      static_cast<float*>(out.scales)[i] *= factors.at(rows.matrix, rows.first + i / count);
    }
  };
  return weights;
}

}  // namespace tilefold::detail
