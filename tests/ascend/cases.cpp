#include "tests/ascend/cases.hpp"

#include <cmath>
#include <cstring>

namespace tilefold::ascend {
namespace {

/// Every int8 value occurs. MX values are few-bit multiples of nearby scales, so that float32 adds
/// them exactly in any order and the model has to give the library's bits.
Tensor operand(Format format, const Shape& shape, std::uint64_t seed, std::int64_t group = 0) {
  test::Random random(seed);
  if (format == Format::int8) {
    return test::random_tensor(random, format, shape, test::Texture::close_scales, group);
  }
  std::vector<float> values(shape.matrices * shape.rows * shape.columns);
  float scale = 1;
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    if (i % shape.columns % mx_block == 0) scale = random.pick({0.5F, 1.0F, 2.0F});
    values[i] = scale * random.pick({0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F}) *
                random.pick({-1.0F, 1.0F});
  }
  return quantize(View(values.data(), shape), format);
}

}  // namespace

Chip small_chip(const char* name, int cube_cores) {
  Chip chip = find_chip(name);
  chip.cube_cores = cube_cores;
  chip.link_bandwidth = 1e10;
  return chip;
}

std::string reports(const Program& program) {
  std::string text;
  for (const Fault& fault : check(program)) text += to_string(fault) + "\n";
  return text;
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

KernelCase::KernelCase(const Chip& chip, const MatmulShape& shape, const Shape& weights,
                       Format out_format, const Shape& out, std::int64_t group)
    : a_(operand(shape.format, {shape.m, shape.k}, 1, group)),
      w_(operand(shape.format, weights, 2)),
      out_(out_format, out),
      expected_(out_),
      program_(chip) {}

KernelCase KernelCase::matmul(const Chip& chip, const MatmulShape& shape, const Tiling& tiling) {
  const Format out = shape.m % 2 == 0 ? Format::float32 : Format::bfloat16;
  KernelCase it(chip, shape, {shape.n, shape.k}, out, {shape.m, shape.n});
  it.program_ = matmul_kernel(chip, it.a_, it.w_, it.out_, tiling);
  tilefold::matmul(it.a_, pack(it.w_), it.expected_);
  return it;
}

KernelCase KernelCase::all_to_all(const Chip& chip, const MatmulShape& shape, const Tiling& tiling,
                                  const Exchange& exchange) {
  KernelCase it(chip, shape, {shape.n, shape.k}, Format::float32, {shape.m, shape.n},
                shape.k / exchange.ranks);
  it.program_ = all_to_all_kernel(chip, it.a_, it.w_, it.out_, tiling, exchange);
  tilefold::matmul(it.a_, pack(it.w_), it.expected_);
  return it;
}

KernelCase KernelCase::grouped(const Chip& chip, const MatmulShape& shape, const Tiling& tiling,
                               const std::vector<std::int64_t>& counts, RowSchedule schedule) {
  KernelCase it(chip, shape, {std::ssize(counts), shape.n, shape.k}, Format::float16,
                {shape.m, shape.n});
  it.program_ = grouped_kernel(chip, it.a_, it.w_, counts, it.out_, tiling, schedule);
  grouped_matmul(it.a_, pack(it.w_), Groups::counts(counts), it.expected_);
  return it;
}

KernelCase KernelCase::grouped_k(const Chip& chip, const MatmulShape& shape, const Tiling& tiling,
                                 const std::vector<std::int64_t>& counts) {
  KernelCase it(chip, shape, {shape.n, shape.k}, Format::bfloat16,
                {std::ssize(counts), shape.m, shape.n});
  it.program_ = grouped_k_kernel(chip, it.a_, it.w_, counts, it.out_, tiling);
  grouped_matmul_k(it.a_, pack(it.w_), Groups::counts(counts), it.expected_);
  return it;
}

KernelCase KernelCase::swiglu(const Chip& chip, const MatmulShape& shape, const Tiling& tiling,
                              const std::vector<std::int64_t>& counts, RowSchedule schedule) {
  KernelCase it(chip, shape, {std::ssize(counts), shape.n, shape.k}, Format::int8,
                {shape.m, shape.n / 2});
  it.program_ = grouped_swiglu_kernel(chip, it.a_, it.w_, counts, it.out_, tiling, schedule);
  grouped_matmul(it.a_, pack(it.w_), Groups::counts(counts), it.expected_,
                 {.activation = ActivationKind::swiglu});
  return it;
}

std::int64_t KernelCase::wrong_values(const Program& program) {
  const MutableView out = out_;
  const View want = expected_;
  const std::int64_t size = element_size(out.format);
  const std::int64_t count = out.shape.matrices * out.shape.rows * out.shape.columns;
  std::memset(out.data, 0x80, count * size);
  if (out.format == Format::int8) std::memset(out.scales, 0xff, out.shape.rows * sizeof(float));
  execute(program);

  const auto* actual = static_cast<const std::int8_t*>(out.data);
  const auto* expected = static_cast<const std::int8_t*>(want.data);
  std::int64_t wrong = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    if (out.format != Format::int8) {
      wrong += std::memcmp(actual + i * size, expected + i * size, size) == 0 ? 0 : 1;
      continue;
    }
    const float scale = static_cast<const float*>(out.scales)[i / out.shape.columns];
    const float expected_scale = static_cast<const float*>(want.scales)[i / out.shape.columns];
    const bool same_scale = std::abs(scale - expected_scale) <= 1e-5F * expected_scale;
    wrong += same_scale && std::abs(actual[i] - expected[i]) <= 1 ? 0 : 1;
  }
  return wrong;
}

}  // namespace tilefold::ascend
