#include "bench/data.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <string>
#include <vector>

#include "formats/access.hpp"
#include "reference/codecs.hpp"
#include "reference/ggml.hpp"
#include "tilefold/error.hpp"
#include "tilefold/quantize.hpp"

namespace tilefold::bench {
namespace {

constexpr std::string_view distribution_names[] = {"normal", "t3", "t4", "random-scales"};

constexpr std::size_t cells = 8192;
/// The outermost cells of the first table, which the second one divides again.
constexpr std::size_t tail_cells = 16;
constexpr std::int64_t outlier_period = 512;
constexpr float outlier_factor = 40;

// The chance that a value's magnitude exceeds x.
double normal_tail(double x) { return std::erfc(x / std::numbers::sqrt2); }

double student_t3_tail(double x) {
  const double u = x / std::numbers::sqrt3;
  return 1 - 2 / std::numbers::pi * (std::atan(u) + u / (1 + u * u));
}

double student_t4_tail(double x) {
  const double s = x / std::sqrt(4 + x * x);
  return 1 - s * (3 - s * s) / 2;
}

/// The magnitude in the middle of each cell of the two tables, from the largest down.
std::vector<float> invert(double (*tail)(double)) {
  std::vector<float> magnitudes;
  for (const double mass : {1.0, double{tail_cells} / cells}) {
    double high = 1024;
    for (std::size_t cell = 0; cell < cells; ++cell) {
      const double chance = mass * (static_cast<double>(cell) + 0.5) / cells;
      for (double low = 0; high - low > high * 1e-4;) {
        const double middle = (low + high) / 2;
        (tail(middle) > chance ? low : high) = middle;
      }
      magnitudes.push_back(static_cast<float>(high));
    }
  }
  return magnitudes;
}

template <double (*Tail)(double)>
const std::vector<float>& magnitudes_of() {
  static const std::vector<float> magnitudes = invert(Tail);
  return magnitudes;
}

const std::vector<float>& magnitudes_of(Distribution distribution) {
  if (distribution == Distribution::student_t3) return magnitudes_of<student_t3_tail>();
  if (distribution == Distribution::student_t4) return magnitudes_of<student_t4_tail>();
  return magnitudes_of<normal_tail>();
}

std::uint16_t to_bfloat16(float value) {
  return static_cast<std::uint16_t>((std::bit_cast<std::uint32_t>(value) + 0x8000) >> 16);
}

float from_bfloat16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

class Sampler {
 public:
  explicit Sampler(const Data& data) : data_(data) {
    std::ranges::transform(magnitudes_of(data.distribution), table_.begin(),
                           [&](float magnitude) { return to_bfloat16(magnitude * data.scale); });
  }

  /// Writes `columns` values, and up to three more.
  void draw_row(std::int64_t row, std::int64_t columns, std::uint16_t* values) const {
    Random random((data_.seed << 32) + static_cast<std::uint64_t>(row));
    for (std::int64_t column = 0; column < columns; column += 4) {
      const std::uint64_t four = draw_four(random);
      std::memcpy(values + column, &four, sizeof four);
    }
    if (data_.outlier_columns) enlarge_outliers(columns, values);
  }

 private:
  /// Each 16 random bits give a cell and a sign.
  std::uint64_t draw_four(Random& random) const {
    const std::uint64_t bits = random.next();
    std::uint64_t four = bits & 0x8000'8000'8000'8000;
#pragma GCC unroll 4
    for (int shift = 0; shift < 64; shift += 16) {
      std::size_t cell = (bits >> shift) % cells;
      if (cell < tail_cells) [[unlikely]] {
        cell = cells + random.next() % cells;
      }
      four |= std::uint64_t{table_[cell]} << shift;
    }
    return four;
  }

  void enlarge_outliers(std::int64_t columns, std::uint16_t* values) const {
    Random random(~data_.seed);
    for (std::int64_t first = 0; first < columns; first += outlier_period) {
      const auto column = first + static_cast<std::int64_t>(random.next() % outlier_period);
      if (column >= columns) break;
      values[column] = to_bfloat16(from_bfloat16(values[column]) * outlier_factor);
    }
  }

  Data data_;
  std::array<std::uint16_t, 2 * cells> table_{};
};

void randomize_scales(const MutableView& out, std::uint64_t seed) {
  Random random(seed);
  auto* scales = static_cast<std::uint8_t*>(out.scales);
  const std::int64_t blocks = scales_per_row(out.format, out.shape.columns);
  for (std::int64_t row = 0; row < out.shape.rows; ++row) {
    for (std::int64_t block = 0; block < blocks; ++block) {
      scales[row * out.scale_strides.row + block * out.scale_strides.column] =
          static_cast<std::uint8_t>(115 + random.next() % 13);
    }
  }
}

void draw_bytes(Random& random, std::uint8_t* bytes, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += 8) {
    const std::uint64_t bits = random.next();
    std::memcpy(bytes + i, &bits, std::min<std::int64_t>(8, count - i));
  }
}

/// The float16 factors that make random blocks center on zero, with a deviation of `scale`.
std::vector<std::uint16_t> centered_factors(Format format, float scale) {
  const reference::GgmlType& type = reference::ggml_type(format);
  constexpr int samples = 4096;
  const auto half = [](double value) {
    return static_cast<std::uint16_t>(reference::encode(Format::float16, value));
  };
  Random random(0);
  std::vector<std::uint8_t> block(type.block_bytes);
  std::vector<reference::GgmlWeight> weights;
  double codes = 0;
  double minimums = 0;
  for (int i = 0; i < samples; ++i) {
    draw_bytes(random, block.data(), type.block_bytes);
    for (std::size_t index = 0; index < reference::factor_count(format); ++index) {
      reference::set_factor(format, block.data(), index, half(1));
    }
    const auto& weight = weights.emplace_back(type.weight(block.data(), 0));
    codes += weight.element * weight.scale;
    minimums += weight.minimum.value_or(0);
  }
  const double balance = minimums == 0 ? 0 : -codes / minimums;
  double squares = 0;
  for (const auto& [element, factor, minimum] : weights) {
    squares += std::pow(element * factor + balance * minimum.value_or(0), 2);
  }
  const double factor = scale / std::sqrt(squares / samples);
  return {half(factor), half(factor * balance)};
}

void fill_blocks(const MutableView& out, const Data& data) {
  const reference::GgmlType& type = reference::ggml_type(out.format);
  const std::vector<std::uint16_t> factors = centered_factors(out.format, data.scale);
  const std::int64_t size = elements_per_row(out.format, out.shape.columns);
  const auto nv = reference::encode(Format::mxfp8_e4m3, data.scale / 4);
  for (std::int64_t row = 0; row < out.shape.rows; ++row) {
    Random random((data.seed << 32) + static_cast<std::uint64_t>(row));
    auto* const bytes = static_cast<std::uint8_t*>(out.rows(row, 1).data);
    draw_bytes(random, bytes, size);
    for (std::uint8_t* block = bytes; block < bytes + size; block += type.block_bytes) {
      if (out.format == Format::f8_e4m3) block[0] &= 0xbf;
      if (out.format == Format::ggml_mxfp4) block[0] = 125 + std::ilogb(data.scale) + block[0] % 2;
      for (int i = 0; out.format == Format::ggml_nvfp4 && i < 4; ++i) block[i] = nv + block[i] % 4;
      for (std::size_t i = 0; i < reference::factor_count(out.format); ++i) {
        reference::set_factor(out.format, block, i, factors[i]);
      }
    }
  }
}

}  // namespace

std::string_view to_string(Distribution distribution) {
  return distribution_names[static_cast<std::size_t>(distribution)];
}

Distribution parse_distribution(std::string_view name) {
  const auto* found = std::ranges::find(distribution_names, name);
  if (found == std::end(distribution_names)) {
    throw Error("unknown data \"" + std::string(name) + "\"; use normal, t3, t4 or random-scales");
  }
  return static_cast<Distribution>(found - distribution_names);
}

void fill(const MutableView& out, const Data& data, const Context& context) {
  if (is_blocks(out.format)) return fill_blocks(out, data);
  const Sampler sampler(data);
  const std::int64_t columns = out.shape.columns;
  const std::int64_t stride = columns + 4;
  const int workers = context.threads > 0 ? context.threads : threads();
  // A band of rows at a time, so that `quantize` finds the values in cache.
  const std::int64_t band = std::min(out.shape.rows, ((1 << 18) / stride + 1) * workers);
  std::vector<std::uint16_t> values(band * stride);
  for (std::int64_t first = 0; first < out.shape.rows; first += band) {
    const std::int64_t rows = std::min(band, out.shape.rows - first);
#pragma omp parallel for num_threads(workers) schedule(static)
    for (std::int64_t row = 0; row < rows; ++row) {
      sampler.draw_row(first + row, columns, &values[row * stride]);
    }
    View drawn(Format::bfloat16, {rows, columns}, values.data());
    drawn.strides.row = stride;
    quantize(drawn, out.rows(first, rows), {}, context);
  }
  if (data.distribution == Distribution::random_scales && is_mx(out.format)) {
    randomize_scales(out, data.seed);
  }
}

Tensor generate(Format format, const Shape& shape, const Data& data, const Context& context) {
  Tensor tensor(format, shape);
  fill(tensor, data, context);
  return tensor;
}

}  // namespace tilefold::bench
