#include "checkpoint/conversion_rows.hpp"

#include <algorithm>
#include <cmath>

#include "checkpoint/naming.hpp"
#include "formats/weight_quantizer.hpp"
#include "ops/quantize.hpp"

namespace tilefold::detail {
namespace {

Range rows_of_module(const Conversion& conversion, Index module) {
  const Shape& shape = conversion.weights->shape;
  const Index share = shape.matrices * shape.rows / std::ssize(conversion.modules);
  return {module * share, (module + 1) * share};
}

Bytes bytes_at(const void* start, Index size) {
  return {static_cast<const std::byte*>(start), std::size_t(size)};
}

/// Collects the zero points of one matrix at a time, and writes them when it is whole.
class ZeroPointPacker {
 public:
  ZeroPointPacker(const TensorSpec& spec, Index rows)
      : name_(spec.name),
        rows_(rows),
        groups_(spec.shape.back()),
        words_(divide_up(rows, 8) * groups_) {}

  void add(const View& codes, SafetensorsWriter& writer) {
    const auto* zero = static_cast<const std::uint8_t*>(codes.extras);
    for (const Index end = row_ + codes.shape.rows; row_ < end; ++row_) {
      for (Index group = 0; group < groups_; ++group) {
        words_[row_ / 8 * groups_ + group] |= std::uint32_t{*zero++} << (row_ % 8 * 4);
      }
    }
    if (row_ < rows_) return;
    writer.append(name_, std::as_bytes(std::span(words_)));
    std::ranges::fill(words_, 0);
    row_ = 0;
  }

 private:
  std::string name_;
  Index rows_;
  Index groups_;
  Index row_ = 0;
  std::vector<std::uint32_t> words_;
};

}  // namespace

class TensorQuantizer::ErrorNorm {
 public:
  void add(const float* exact, const float* rounded, Index count) {
    for (Index i = 0; i < count; ++i) {
      const double value = exact[i];
      change_ += (rounded[i] - value) * (rounded[i] - value);
      size_ += value * value;
    }
  }

  bool finite() const { return std::isfinite(size_); }
  double relative() const { return size_ == 0 ? 0 : std::sqrt(change_ / size_); }

 private:
  double change_ = 0;
  double size_ = 0;
};

TensorQuantizer::TensorQuantizer(const ConversionPlan& plan, ScaleRule rule, Meter& meter,
                                 const Context& context)
    : rule_(rule), meter_(meter), context_(context) {
  for (const Conversion& conversion : plan.tensors) {
    for (Index i = 0; i < std::ssize(conversion.modules); ++i) {
      const QuantizedModule& module = conversion.modules[i];
      if (!module.global_scale) continue;
      fused_[fused_name(module_of(module.data.name))].parts.emplace_back(
          &*conversion.weights, rows_of_module(conversion, i));
    }
  }
}

template <typename Visit>
void TensorQuantizer::read(const StoredWeights& weights, Range rows, const Visit& visit) {
  const Shape& whole = weights.shape;
  for (Index row = rows.begin; row < rows.end;) {
    const Index within = row % whole.rows;
    const Shape shape = {std::min({weights.rows_per_chunk(), whole.rows - within, rows.end - row}),
                         whole.columns};
    exact_.resize(shape.rows * shape.columns);
    stored_.resize(exact_.size() * element_size(weights.format));
    const MutableView floats(weights.format, shape, stored_.data());
    weights.read(row / whole.rows, within, floats, ScaleRule::floor, context_);
    dequantize(floats, MutableView(exact_.data(), shape), context_);
    visit(floats);
    row += shape.rows;
  }
}

float TensorQuantizer::shared_amax(const QuantizedModule& module) {
  Fused& fused = fused_.at(fused_name(module_of(module.data.name)));
  if (fused.amax) return *fused.amax;
  float amax = 0;
  for (const auto& [weights, rows] : fused.parts) {
    read(*weights, rows, [&, &name = weights->data->name](const View&) {
      const float part = largest_magnitude(exact_);
      if (!std::isfinite(part)) fail("quantize: ", quote(name), " holds Inf or NaN");
      amax = std::max(amax, part);
      meter_.advance(0);  // which lets the caller cancel
    });
  }
  return fused.amax.emplace(amax);
}

double TensorQuantizer::write(const Conversion& conversion, SafetensorsWriter& writer) {
  ErrorNorm error;
  for (Index i = 0; i < std::ssize(conversion.modules); ++i) {
    write_module(conversion, conversion.modules[i], rows_of_module(conversion, i), writer, error);
  }
  return error.relative();
}

void TensorQuantizer::write_module(const Conversion& conversion, const QuantizedModule& module,
                                   Range rows, SafetensorsWriter& writer, ErrorNorm& error) {
  const StoredWeights& weights = *conversion.weights;
  const Index height = std::min(rows.size(), weights.shape.rows);
  std::optional<float> amax;
  if (module.global_scale) {
    const float divisor = global_divisor(amax.emplace(shared_amax(module)), rule_);
    writer.append(module.global_scale->name, bytes_at(&divisor, sizeof divisor));
  }
  if (module.shape) {
    writer.append(module.shape->name, std::as_bytes(std::span(module.unpacked_shape)));
  }
  std::optional<ZeroPointPacker> zero_points;
  if (module.zero_points) zero_points.emplace(*module.zero_points, height);

  Tensor room(conversion.scheme.format,
              {std::min(weights.rows_per_chunk(), height), weights.shape.columns},
              conversion.scheme.group);
  read(weights, rows, [&](const View& floats) {
    const MutableView codes = room.view().rows(0, floats.shape.rows);
    quantize_part(floats, codes, {rule_}, amax, context_);
    rounded_.resize(exact_.size());
    dequantize(codes, MutableView(rounded_.data(), codes.shape), context_);
    error.add(exact_.data(), rounded_.data(), std::ssize(exact_));
    if (!error.finite()) fail("quantize: ", quote(weights.data->name), " holds Inf or NaN");

    writer.append(module.data.name, bytes_at(codes.data, codes.shape.rows * codes.strides.row));
    write_scales(codes, module.scales, writer);
    if (zero_points) zero_points->add(codes, writer);
    meter_.advance(std::ssize(stored_));
  });
}

void TensorQuantizer::write_scales(const View& codes, const TensorSpec& spec,
                                   SafetensorsWriter& writer) {
  const Shape shape = {codes.shape.rows * codes.scale_strides.row};
  const std::optional<Format> type = float_format(spec.dtype);
  if (!type) return writer.append(spec.name, bytes_at(codes.scales, shape.columns));
  // Nothing is rounded here: `quantize` has chosen scales that the weights' own type holds.
  const Tensor cast = quantize(View(Format::float32, shape, codes.scales), *type, 0, {}, context_);
  writer.append(spec.name, bytes_at(cast.view().data, Index(cast.size_bytes())));
}

}  // namespace tilefold::detail
