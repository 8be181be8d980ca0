#include "ascend/host/sample.hpp"

#include <cmath>
#include <numeric>
#include <random>

#include "ascend/recording.hpp"
#include "tilefold/tilefold.hpp"

namespace tilefold::ascend::detail {
namespace {

float uniform(std::mt19937& random) { return static_cast<float>(random() >> 8) * 0x1p-24F; }

/// Values of about `size`. int8 codes cover their whole range.
Tensor random_operand(Format format, const Shape& shape, float size, std::mt19937& random) {
  const Index rows = shape.matrices * shape.rows;
  Tensor tensor(format, shape);
  const MutableView view = tensor.view();
  if (format == Format::int8) {
    std::generate_n(static_cast<std::int8_t*>(view.data), rows * shape.columns,
                    [&] { return static_cast<std::int8_t>(random()); });
    std::generate_n(static_cast<float*>(view.scales), rows,
                    [&] { return size * (0.5F + uniform(random)) / 64; });
    return tensor;
  }
  std::vector<float> values(rows * shape.columns);
  float block_size = 0;
  for (Index i = 0; i < std::ssize(values); ++i) {
    if (i % mx_block == 0) block_size = std::ldexp(size, int(random() % 4) - 1);
    values[i] = block_size * (2 * uniform(random) - 1);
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

/// int8 matrices of `n` rows, each in the NZ layout.
std::string in_nz(const std::string& matrices, Index n, Index k) {
  constexpr Index width = 2 * fractal;
  const Index count = std::ssize(matrices) / (n * k);
  const Index blocks = divide_up(k, width);
  std::string result(count * blocks * round_up(n, fractal) * width, 0);
  for (Index row = 0; row < count * n; ++row) {
    for (Index block = 0; block < blocks; ++block) {
      const Index place = ((row / n * blocks + block) * round_up(n, fractal) + row % n) * width;
      matrices.copy(&result[place], std::min(width, k - block * width), row * k + block * width);
    }
  }
  return result;
}

/// The matrix that `rank` multiplies: its block of each rank's rows, side by side.
Tensor after_exchange(std::span<const Tensor> all, Index rank) {
  const Index ranks = std::ssize(all);
  const Format format = View(all[0]).format;
  const Index m = all[0].shape().rows / ranks;
  const Index depth = all[0].shape().columns;
  Tensor a(format, {m, ranks * depth}, is_mx(format) ? 0 : depth);
  for (Index source = 0; source < ranks; ++source) {
    for (const auto& [from, to] : {std::pair{data_of(all[source]), a.view().data},
                                   {scale_data_of(all[source]), a.view().scales}}) {
      const Index bytes = std::ssize(from) / (ranks * m);
      for (Index row = 0; row < m; ++row) {
        from.copy(static_cast<char*>(to) + (row * ranks + source) * bytes, bytes,
                  (rank * m + row) * bytes);
      }
    }
  }
  return a;
}

class Sampler {
 public:
  Sampler(const MatmulShape& shape, const EmitOptions& options, std::span<const Index> counts)
      : shape_(shape), options_(options), counts_(counts) {}

  std::vector<EmittedFile> files() {
    const auto [format, m, n, k] = shape_;
    const Index ranks = is(KernelKind::all_to_all) ? options_.exchange.ranks : 1;
    const Index matrices = has_experts() ? std::ssize(counts_) : 1;
    const Index results = is(KernelKind::grouped_k) ? std::ssize(counts_) : 1;
    if (double(ranks) * (double(matrices * n + m) * double(k) + double(results * m) * double(n)) >
        0x1p32) {
      fail("sample data for this shape would take over 4 GiB");
    }
    std::vector<Tensor> a;
    for (Index rank = 0; rank < ranks; ++rank) {
      a.push_back(random_operand(format, {ranks * m, k / ranks}, 1, random_));
      append("a.bin", data_of(a.back()));
      append("a_scales.bin", scale_data_of(a.back()));
    }
    for (Index rank = 0; rank < ranks; ++rank)
      multiply(ranks == 1 ? a[0] : after_exchange(a, rank));
    if (has_experts() || is(KernelKind::grouped_k)) {
      std::vector<Index> ends(counts_.size());
      std::partial_sum(counts_.begin(), counts_.end(), ends.begin());
      append("group_ends.bin",
             {reinterpret_cast<const char*>(ends.data()), ends.size() * sizeof ends[0]});
    }
    return std::move(files_);
  }

 private:
  bool is(KernelKind kind) const { return options_.kind == kind; }
  bool has_experts() const { return is(KernelKind::grouped) || is(KernelKind::swiglu); }

  void append(const std::string& name, const std::string& bytes) {
    const auto found = std::ranges::find(files_, name, &EmittedFile::name);
    (found != files_.end() ? *found : files_.emplace_back(EmittedFile{name, {}})).contents += bytes;
  }

  /// Adds weights, a bias if there is one, and their result with `a`.
  void multiply(const View& a) {
    const auto [format, m, n, k] = shape_;
    const Index groups = std::ssize(counts_);
    const Tensor w = random_operand(format, has_experts() ? Shape{groups, n, k} : Shape{n, k},
                                    1 / std::sqrt(float(k)), random_);
    append("w.bin", is_mx(format)                          ? transposed_bytes(data_of(w), n)
                    : options_.weights == WeightLayout::nz ? in_nz(data_of(w), n, k)
                                                           : data_of(w));
    append("w_scales.bin", scale_data_of(w));

    MatmulOptions epilogue;
    const Shape biases = has_experts() || is(KernelKind::grouped_k) ? Shape{groups, n} : Shape{n};
    std::vector<float> bias(biases.rows * n);
    if (options_.bias) {
      for (float& value : bias) value = 2 * uniform(random_) - 1;
      epilogue.bias = View(bias.data(), biases);
      append("bias.bin", data_of(*epilogue.bias));
    }
    const bool is_fused = is(KernelKind::swiglu);
    if (is_fused) epilogue.activation = ActivationKind::swiglu;
    Tensor out(is_fused ? Format::int8 : options_.output_format,
               is(KernelKind::grouped_k) ? Shape{groups, m, n} : Shape{m, is_fused ? n / 2 : n});
    if (has_experts()) {
      grouped_matmul(a, pack(w), Groups::counts(counts_), out, epilogue);
    } else if (is(KernelKind::grouped_k)) {
      grouped_matmul_k(a, pack(w), Groups::counts(counts_), out, epilogue);
    } else {
      matmul(a, pack(w), out, epilogue);
    }
    append("out.expected.bin", data_of(out));
    if (is_fused) append("out_scales.expected.bin", scale_data_of(out));
  }

  const MatmulShape& shape_;
  const EmitOptions& options_;
  std::span<const Index> counts_;
  std::mt19937 random_{1};
  std::vector<EmittedFile> files_;
};

}  // namespace

std::vector<EmittedFile> sample_data(const MatmulShape& shape, const EmitOptions& options,
                                     std::span<const std::int64_t> counts) {
  return Sampler(shape, options, counts).files();
}

}  // namespace tilefold::ascend::detail
