#include "cuda/check.hpp"

#include <array>

#include "cuda/initialize.hpp"
#include "cuda/kernels/instructions.hpp"
#include "ops/check.hpp"

namespace tilefold::detail::gpu {
namespace {

constexpr std::array known_formats = {Format::float32,    Format::bfloat16,  Format::float16,
                                      Format::int32,      Format::int8,      Format::mxfp4,
                                      Format::mxfp8_e4m3, Format::mxfp8_e5m2};
constexpr std::array known_input_formats = {InputFormat::precise,    InputFormat::per_token,
                                            InputFormat::bfloat16,   InputFormat::mxfp4,
                                            InputFormat::mxfp8_e4m3, InputFormat::mxfp8_e5m2};

template <typename Enum, std::size_t Count>
void check_among(Argument argument, Enum value, const std::array<Enum, Count>& known) {
  if (std::find(known.begin(), known.end(), value) != known.end()) return;
  std::string names;
  for (const Enum each : known) names.append(names.empty() ? "" : ", ").append(to_string(each));
  argument.refuse(" cannot be ", value, " on the GPU, which takes only ", names);
}

}  // namespace

void check_format(const char* op, const char* name, const View& view) {
  check_among({op, name}, view.format, known_formats);
}

void check_input_format(const char* op, InputFormat format) {
  check_among({op, "input_format"}, format, known_input_formats);
}

DeviceCheck::DeviceCheck(const char* op, const cuda::Context& context)
    : op_(op), device_(ready_device(op, context.stream)), capturing_(is_capturing(context.stream)) {
  report_earlier_fault(op, device_);
  list("the workspace", context.workspace);
  if (context.status != nullptr) list("the status word", std::span(context.status, 1));
}

void DeviceCheck::weights(const cuda::PackedWeights& w) const {
  if (w.device() == device_.ordinal) return;
  fail(op_, ": the weights are on GPU ", w.device(), ", but the current one is ", device_.ordinal);
}

void DeviceCheck::view(const char* name, const std::optional<View>& given) const {
  if (!given) return;
  check_format(op_, name, *given);
  const Format format = given->format;
  const Index rows = given->shape.matrices * given->shape.rows;
  const Index columns = given->shape.columns;
  array(name, given->data, rows * columns, element_size(format));
  array(name, given->scales, rows * scales_per_row(format, columns, given->group),
        scale_size(format));
}

void DeviceCheck::array(const char* name, const void* data, Index count, Index item_size) const {
  if (count == 0) return;
  const Argument argument{op_, name};
  // What a graph allocates has an address but no memory yet, so CUDA need not know whose it is.
  const Residence where = capturing_ ? Residence::accessible : residence(data);
  if (where == Residence::host) argument.refuse(" is in host memory, not on the GPU");
  if (where == Residence::other_device) argument.refuse(" is not on the current GPU");
  if (!is_aligned(data, item_size)) {
    argument.refuse(" must be aligned to its elements' ", item_size, " bytes on the GPU");
  }
}

}  // namespace tilefold::detail::gpu
