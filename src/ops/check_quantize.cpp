#include "ops/check_quantize.hpp"

namespace tilefold::detail {
namespace {

void check_conversion(Argument input, const View& from, const View& out) {
  const Argument output = {input.op, "out", !is_blocks(out.format)};
  check_input(input, from);
  check_output(output, out);
  if (from.format == Format::int32) input.refuse(" cannot be int32");
  if (out.format == Format::int32) output.refuse(" cannot be int32");
  check_same_shape(output, out.shape, from.shape);
  check_apart(output, out, input.name, from);
}

}  // namespace

void check_quantize(const View& x, const View& out, const QuantizeOptions& options) {
  constexpr const char* op = "quantize";
  check_floats({op, "x"}, x);
  check_enum({op, "scale_rule"}, options.scale_rule);
  if (options.smooth_scales) {
    const Argument argument = {op, "smooth_scales"};
    check_input(argument, *options.smooth_scales);
    check_floats(argument, *options.smooth_scales);
    check_same_shape(argument, options.smooth_scales->shape, {x.shape.columns});
  }
  check_conversion({op, "x"}, x, out);
  if (options.smooth_scales) check_apart({op, "out"}, out, "smooth_scales", *options.smooth_scales);
}

void check_dequantize(const View& q, const View& out) {
  check_floats({"dequantize", "out"}, out);
  check_conversion({"dequantize", "q", true}, q, out);
}

}  // namespace tilefold::detail
