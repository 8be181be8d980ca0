// Weights are prepared on the host, a matrix at a time, with the CPU's own fold.
#include <array>
#include <climits>
#include <numeric>
#include <utility>

#include "cuda/check.hpp"
#include "cuda/initialize.hpp"
#include "cuda/weights.hpp"
#include "formats/access.hpp"
#include "formats/mx_row.hpp"
#include "ops/check_matmul.hpp"

namespace tilefold {
namespace detail::gpu {
namespace {

/// Activations reach 128 in each plane, so below this a row's int32 sums cannot overflow.
constexpr Index max_folded_mass = Index{1} << 24;
constexpr Index max_block_mass = 12 * mx_block;
constexpr int max_row_shift = 15;

/// Collects what the kernels need to know of each row of MX weights.
class RowNotes {
 public:
  void add(MxRow& row, Format format) {
    flaws_.push_back(row.has_extreme_scale() ? Flaw::extreme : 0);
    if (format != Format::mxfp4) return;
    units_.push_back(0);
    windows_.push_back(0);
    if (!fold(row)) flaws_.back() |= Flaw::unfolded;
    first_corrections_.push_back(std::ssize(corrections_));
  }

  void upload(Weights& weights, cuda::Stream stream) const {
    const auto keep = [&]<typename T>(const std::vector<T>& values) {
      return weights.buffers.emplace_back("pack", values, stream).template data<const T>();
    };
    Packed& packed = weights.packed;
    packed.flaws = keep(flaws_);
    packed.units = keep(units_);
    packed.windows = keep(windows_);
    packed.corrections = keep(corrections_);
    if (!corrections_.empty()) packed.first_corrections = keep(first_corrections_);
    weights.flaws = std::reduce(flaws_.begin(), flaws_.end(), 0, std::bit_or());
  }

 private:
  bool fold(MxRow& row) {
    const std::optional<int> base = row.fold_base(max_row_shift);
    if (!base) return false;
    std::array<Index, max_row_shift + 1 + max_window_shift> blocks_at{};
    Index mass = 0;
    for (Index block = 0; block < row.blocks(); ++block) {
      if (row.is_zero(block)) continue;
      ++blocks_at[row.scales()[block] - *base];
      mass += max_block_mass << (row.scales()[block] - *base);
    }
    if (mass >= max_folded_mass) return false;

    const auto held_by = [&](int first) {
      return std::reduce(&blocks_at[first], &blocks_at[first + max_window_shift] + 1);
    };
    int window = 0;
    for (int first = 1; first <= max_row_shift; ++first) {
      if (held_by(first) > held_by(window)) window = first;
    }
    units_.back() = fold_unit(*base);
    windows_.back() = *base + window;

    // A raised window leaves out the lowest block at least, so there is a correction to lift by.
    int lift = window;
    for (Index block = 0; block < row.blocks(); ++block) {
      const int shift = row.scales()[block] - *base;
      if (unsigned(shift - window) <= max_window_shift || row.is_zero(block)) continue;
      corrections_.push_back({std::int32_t(units_.size() - 1), std::uint16_t(block),
                              std::uint8_t(shift), std::uint8_t(std::exchange(lift, 0))});
    }
    return true;
  }

  std::vector<std::uint8_t> flaws_;
  std::vector<float> units_;
  std::vector<std::uint8_t> windows_;
  std::vector<Index> first_corrections_ = {0};
  std::vector<Correction> corrections_;
};

class Uploader {
 public:
  Uploader(const View& like, const Shape& shape, Gated gated, cuda::Stream stream)
      : stream_(stream), weights_(std::make_shared<Weights>()) {
    check_format("pack", "weights", like);
    weights_->shape = shape;
    weights_->gated = gated;
    weights_->device = &ready_device("pack", stream);
    refuse_capture("pack", stream);
    const Index rows = shape.matrices * shape.rows;
    if (rows > INT_MAX / 2) fail("pack: weights of ", shape, " have too many rows for the GPU");

    const Format format = like.format;
    const Index padded = round_up(shape.columns, k_padding);
    MutableView& all = on_device_;
    all = {
        format, {rows, shape.columns}, nullptr, nullptr, format == Format::int8 ? like.group : 0};
    all.strides.row = elements_per_row(format, padded);
    if (is_mx(format)) all.scale_strides.row = padded / mx_block;
    std::vector<Buffer>& buffers = weights_->buffers;
    all.data = buffers.emplace_back("pack", rows * row_bytes()).data();
    all.scales = buffers.emplace_back("pack", rows * row_scale_bytes()).data();
    weights_->packed = {.values = all, .n = shape.rows, .pitch = row_bytes()};
  }

  void add(const View& matrix) {
    const HostView source(matrix, stream_);
    const Index n = matrix.shape.rows;
    std::vector<std::byte> data(n * row_bytes());
    std::vector<std::byte> scales(n * row_scale_bytes());
    if (is_mx(matrix.format)) {
      add_mx(source.view(), data.data(), scales.data());
    } else {
      for (Index row = 0; row < n; ++row) {
        copy_elements(source.view(), row, data.data() + row * row_bytes());
        copy_scales(source.view(), row, scales.data() + row * row_scale_bytes());
      }
    }
    const MutableView to = on_device_.rows(n * added_++, n);
    copy(to.data, data.data(), std::ssize(data), stream_);
    copy(to.scales, scales.data(), std::ssize(scales), stream_);
  }

  cuda::PackedWeights finish() {
    notes_.upload(*weights_, stream_);
    return cuda::PackedWeights(std::move(weights_));
  }

 private:
  Index row_bytes() const { return on_device_.strides.row * element_size(on_device_.format); }
  Index row_scale_bytes() const {
    return on_device_.scale_strides.row * scale_size(on_device_.format);
  }

  void add_mx(const View& matrix, std::byte* data, std::byte* scales) {
    std::vector<std::byte> scratch(row_bytes() + row_scale_bytes() + 3 * cache_line);
    Arena arena(scratch);
    MxRow row(arena, matrix.format, matrix.shape.columns);
    for (Index i = 0; i < matrix.shape.rows; ++i) {
      row.load(matrix, i);
      copy_items(data + i * row_bytes(), 1, row.codes(), 1, row.blocks() * row.block_bytes(), 1);
      copy_items(scales + i * row_scale_bytes(), 1, row.scales(), 1, row.blocks(), 1);
      notes_.add(row, matrix.format);
    }
  }

  cuda::Stream stream_;
  std::shared_ptr<Weights> weights_;
  MutableView on_device_;
  Index added_ = 0;
  RowNotes notes_;
};

}  // namespace

}  // namespace detail::gpu

namespace cuda {

using namespace detail;

PackedWeights::PackedWeights(std::shared_ptr<const gpu::Weights> weights)
    : weights_(std::move(weights)) {}

Format PackedWeights::format() const { return weights_->packed.values.format; }
const Shape& PackedWeights::shape() const { return weights_->shape; }
std::int64_t PackedWeights::group() const { return weights_->packed.values.group; }
Gated PackedWeights::gated() const { return weights_->gated; }
int PackedWeights::device() const { return weights_->device->ordinal; }

std::size_t PackedWeights::size_bytes() const {
  std::size_t total = 0;
  for (const gpu::Buffer& buffer : weights_->buffers) total += buffer.size();
  return total;
}

PackedWeights pack(const View& weights, const PackOptions& options, const Context& context) {
  check_packable("pack", weights, options.gated);
  gpu::Uploader uploader(weights, weights.shape, options.gated, context.stream);
  for (Index i = 0; i < weights.shape.matrices; ++i) uploader.add(weights.matrix(i));
  return uploader.finish();
}

PackedWeights pack(std::int64_t count, const std::function<View(std::int64_t)>& matrix,
                   const PackOptions& options, const Context& context) {
  std::optional<gpu::Uploader> uploader;
  for_each_matrix("pack", count, matrix, options.gated,
                  [&](Index index, const View& view, const Shape& shape) {
                    if (index == 0) uploader.emplace(view, shape, options.gated, context.stream);
                    uploader->add(view);
                  });
  return uploader->finish();
}

}  // namespace cuda
}  // namespace tilefold
