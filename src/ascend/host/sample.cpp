#include "ascend/host/sample.hpp"

#include <cmath>
#include <numeric>
#include <random>

#include "ascend/recording.hpp"
#include "tilefold/tilefold.hpp"

namespace tilefold::ascend::detail {
namespace {

/// Values of about `size`. int8 codes cover their whole range.
Tensor random_operand(Format format, const Shape& shape, float size, std::mt19937& random) {
  const auto uniform = [&] { return static_cast<float>(random() >> 8) * 0x1p-24F; };
  const Index rows = shape.matrices * shape.rows;
  Tensor tensor(format, shape);
  const MutableView view = tensor.view();
  if (format == Format::int8) {
    std::generate_n(static_cast<std::int8_t*>(view.data), rows * shape.columns,
                    [&] { return static_cast<std::int8_t>(random()); });
    std::generate_n(static_cast<float*>(view.scales), rows,
                    [&] { return size * (0.5F + uniform()) / 64; });
    return tensor;
  }
  std::vector<float> values(rows * shape.columns);
  float block_size = 0;
  for (Index i = 0; i < std::ssize(values); ++i) {
    if (i % mx_block == 0) block_size = std::ldexp(size, int(random() % 4) - 1);
    values[i] = block_size * (2 * uniform() - 1);
  }
  quantize(View(values.data(), shape), view);
  return tensor;
}

std::string data_of(const View& view) {
  const Shape& shape = view.shape;
  return {static_cast<const char*>(view.data),
          std::size_t(bytes_of(view.format, shape.matrices * shape.rows, shape.columns))};
}

std::string scale_data_of(const View& view) {
  const Shape& shape = view.shape;
  return {static_cast<const char*>(view.scales),
          std::size_t(shape.matrices * shape.rows * scales_per_row(view.format, shape.columns) *
                      scale_size(view.format))};
}

std::string transposed_bytes(const std::string& matrix, Index rows) {
  const Index columns = std::ssize(matrix) / rows;
  std::string result(matrix.size(), 0);
  for (Index i = 0; i < std::ssize(matrix); ++i)
    result[i % columns * rows + i / columns] = matrix[i];
  return result;
}

}  // namespace

std::vector<EmittedFile> sample_data(KernelKind kind, const MatmulShape& shape,
                                     std::span<const std::int64_t> counts) {
  const auto [format, m, n, k] = shape;
  const bool is_fused = kind == KernelKind::swiglu;
  const Shape weights = kind == KernelKind::matmul ? Shape{n, k} : Shape{std::ssize(counts), n, k};
  if (double(weights.matrices * n + m) * double(k) + double(m) * double(n) > 0x1p32) {
    fail("sample data for this shape would take over 4 GiB");
  }
  std::mt19937 random(1);
  const Tensor a = random_operand(format, {m, k}, 1, random);
  const Tensor w = random_operand(format, weights, 1 / std::sqrt(float(k)), random);
  Tensor out(is_fused ? Format::int8 : Format::bfloat16, {m, is_fused ? n / 2 : n});

  std::vector<EmittedFile> files = {
      {"a.bin", data_of(a)},
      {"a_scales.bin", scale_data_of(a)},
      {"w.bin", is_mx(format) ? transposed_bytes(data_of(w), n) : data_of(w)},
      {"w_scales.bin", scale_data_of(w)}};
  if (kind == KernelKind::matmul) {
    matmul(a, pack(w), out);
  } else {
    grouped_matmul(a, pack(w), Groups::counts(counts), out,
                   {.activation = is_fused ? ActivationKind::swiglu : ActivationKind::none});
    std::vector<std::int64_t> ends(counts.size());
    std::partial_sum(counts.begin(), counts.end(), ends.begin());
    files.push_back({"group_ends.bin",
                     {reinterpret_cast<const char*>(ends.data()), ends.size() * sizeof ends[0]}});
  }
  files.push_back({"out.expected.bin", data_of(out)});
  if (is_fused) files.push_back({"out_scales.expected.bin", scale_data_of(out)});
  return files;
}

}  // namespace tilefold::ascend::detail
