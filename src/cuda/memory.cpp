#include "cuda/memory.hpp"

namespace tilefold::detail::gpu {
namespace {

/// The offsets from the pointer of the bytes that an array touches.
Range reach(const Shape& shape, Index columns, const Strides& strides, Index size) {
  if (shape.matrices == 0 || shape.rows == 0 || columns == 0) return {};
  Range range{0, size};
  for (const Index span : {(shape.matrices - 1) * strides.matrix, (shape.rows - 1) * strides.row,
                           (columns - 1) * strides.column}) {
    (span < 0 ? range.begin : range.end) += span * size;
  }
  return range;
}

Range data_reach(const View& view) {
  return reach(view.shape, elements_per_row(view.format, view.shape.columns), view.strides,
               element_size(view.format));
}

Range scale_reach(const View& view) {
  return reach(view.shape, scales_per_row(view.format, view.shape.columns, view.group),
               view.scale_strides, scale_size(view.format));
}

/// Copies what `from` reaches to `to`, and returns the pointer that stands for `from` there.
void* mirror(std::byte* to, const void* from, Range range, cuda::Stream stream) {
  if (range.empty()) return to;
  copy(to, static_cast<const std::byte*>(from) + range.begin, range.size(), stream);
  return to - range.begin;
}

}  // namespace

Buffer::Buffer(const char* op, Index bytes) : size_(bytes) {
  if (bytes == 0) return;
  memory_.reset(allocate(bytes));
  if (!memory_) fail_for_memory(op, bytes);
}

void fail_for_memory(const char* op, Index bytes) {
  constexpr Index mebibyte = 1 << 20;
  throw cuda::DeviceError(
      std::string(op) +
      ": the GPU has too little memory: " + std::to_string(divide_up(bytes, mebibyte)) +
      " MiB more are needed, and " + std::to_string(free_memory() / mebibyte) + " MiB are free");
}

DeviceTensor::DeviceTensor(const char* op, const View& host, cuda::Stream stream)
    : data_(op, data_reach(host).size()),
      scales_(op, scale_reach(host).size()),
      view_(host.format, host.shape, mirror(data_.data(), host.data, data_reach(host), stream),
            mirror(scales_.data(), host.scales, scale_reach(host), stream), host.group) {
  view_.strides = host.strides;
  view_.scale_strides = host.scale_strides;
}

void DeviceTensor::read(const MutableView& host, cuda::Stream stream) const {
  mirror(static_cast<std::byte*>(host.data) + data_reach(host).begin, view_.data, data_reach(host),
         stream);
  mirror(static_cast<std::byte*>(host.scales) + scale_reach(host).begin, view_.scales,
         scale_reach(host), stream);
}

HostView::HostView(const View& view, cuda::Stream stream) : view_(view) {
  const auto fetch = [stream](const void*& pointer, Range range, std::vector<std::byte>& bytes) {
    if (range.empty() || residence(pointer) == Residence::host) return;
    bytes.resize(range.size());
    pointer = mirror(bytes.data(), pointer, range, stream);
  };
  fetch(view_.data, data_reach(view), data_);
  fetch(view_.scales, scale_reach(view), scales_);
}

}  // namespace tilefold::detail::gpu
