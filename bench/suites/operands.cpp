#include "bench/suites/operands.hpp"

#include <algorithm>
#include <cstring>
#include <set>

#include "reference/matmul.hpp"
#include "support/arithmetic.hpp"

namespace tilefold::bench {
namespace {

constexpr std::int64_t sampled_columns = 24;
constexpr std::size_t most_copies = 1024;

std::int64_t data_bytes(Format format, const Shape& shape) {
  return shape.rows * elements_per_row(format, shape.columns) * element_size(format);
}

std::int64_t scale_bytes(Format format, const Shape& shape, std::int64_t group) {
  return shape.rows * scales_per_row(format, shape.columns, group) * scale_size(format);
}

Tensor weights_for(const MatmulCase& spec, const Context& context) {
  Tensor w(spec.weights.format, {spec.shape.n, spec.shape.k}, spec.weights.group);
  fill(w, {.distribution = spec.data, .scale = weight_scale, .seed = 2}, context);
  return w;
}

std::vector<PackedWeights> pack_copies(const View& w, const Context& context, bool from_memory) {
  std::vector<PackedWeights> copies = {pack(w, {}, context)};
  const std::size_t bytes = from_memory ? beyond_cache_bytes(context.threads) : 0;
  while (copies.size() * copies.front().size_bytes() < bytes && copies.size() < most_copies) {
    copies.push_back(pack(w, {}, context));
  }
  return copies;
}

}  // namespace

std::vector<std::int64_t> samples_of(std::int64_t count) {
  const std::set<std::int64_t> indices = {0, (count - 1) * 5 / 8, count - 1};
  return {indices.begin(), indices.end()};
}

Output::Output(Format format, const Shape& shape) {
  const std::int64_t data = detail::round_up(data_bytes(format, shape), detail::cache_line);
  storage_ = detail::Pages(data + scale_bytes(format, shape, 0));
  view_ = {format, shape, storage_.data(), is_quantized(format) ? storage_.data() + data : nullptr};
  poison();
}

void Output::poison() { std::memset(storage_.data(), 0xFF, storage_.size()); }

Fault bits_differ(const View& expected, const View& got) {
  const auto same = [](const void* x, const void* y, std::int64_t bytes) {
    return bytes == 0 || std::memcmp(x, y, bytes) == 0;
  };
  if (same(expected.data, got.data, data_bytes(got.format, got.shape)) &&
      same(expected.scales, got.scales, scale_bytes(got.format, got.shape, got.group))) {
    return {};
  }
  return reference::mismatch(expected, got);
}

std::string label(const MatmulCase& spec) { return label(spec.shape) + "/" + label(spec.weights); }

Matmul::Matmul(const MatmulCase& spec, const Context& context, bool from_memory)
    : spec_(spec),
      options_{.input_format = spec.input},
      a_(activations_as(spec.activations, context)),
      w_(weights_for(spec, context)),
      packed_(pack_copies(w_, context, from_memory)),
      out_(Format::bfloat16, {spec.shape.m, spec.shape.n}) {}

Tensor Matmul::activations_as(Format format, const Context& context) const {
  return generate(format, {spec_.shape.m, spec_.shape.k}, {.distribution = spec_.data}, context);
}

void Matmul::multiply(const View& a, const PackedWeights& w, const Context& context) {
  matmul(a, w, out_.view().rows(0, a.shape.rows), options_, context);
}

Fault Matmul::check() const {
  const std::int64_t width = std::min(sampled_columns, spec_.shape.n);
  for (const std::int64_t row : samples_of(spec_.shape.m)) {
    for (const std::int64_t column : samples_of(spec_.shape.n - width + 1)) {
      const auto expected =
          reference::matmul(a().rows(row, 1), weights().rows(column, width), options_);
      const View got = out_.view().rows(row, 1).columns(column, width);
      if (const Fault fault = reference::mismatch(expected, got)) {
        return "from row " + std::to_string(row) + ", column " + std::to_string(column) + ": " +
               *fault;
      }
    }
  }
  return {};
}

}  // namespace tilefold::bench
