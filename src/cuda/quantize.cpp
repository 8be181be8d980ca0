#include "cuda/check.hpp"
#include "cuda/kernels/kernel.hpp"
#include "ops/check_quantize.hpp"

namespace tilefold::cuda {

using namespace detail;
using namespace detail::gpu;

void quantize(const View& x, const MutableView& out, const QuantizeOptions& options,
              const Context& context) {
  check_quantize(x, out, options);
  if (options.scale_rule == ScaleRule::search) {
    fail("quantize: scale_rule cannot be search on the GPU: quantize the weights on the CPU");
  }
  const DeviceCheck check("quantize", context);
  check.view("x", x);
  check.view("out", out);
  check.view("smooth_scales", options.smooth_scales);
  const RowSource source{.values = x, .smooth_scales = options.smooth_scales.value_or(View())};
  launch(ConvertRows{source, out, options.scale_rule}, context.stream);
}

void dequantize(const View& q, const MutableView& out, const Context& context) {
  check_dequantize(q, out);
  const DeviceCheck check("dequantize", context);
  check.view("q", q);
  check.view("out", out);
  launch(DecodeRows{q, out}, context.stream);
}

}  // namespace tilefold::cuda
