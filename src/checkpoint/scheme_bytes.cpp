// The schemes whose codes lie in the file as a View has them: int8, FP8, MXFP4 and NVFP4.
#include "checkpoint/scheme.hpp"
#include "support/arithmetic.hpp"

namespace tilefold::detail {
namespace {

/// ModelOpt leaves the stacks of Llama 4 and gpt-oss as `[E, K, N]`. No other tool has this name.
bool is_turned(const StoredTensor& scales) { return scales.name.ends_with("_proj_weight_scale"); }

/// Whether a stack with a byte for each weight lies as `[E, K, N]`, as Qwen3-VL's do. It may be
/// square, but it fits the layer's other stack in one way only.
bool is_turned_stack(const StoredModule& module, const StoredTensor& scales) {
  if (is_turned(scales)) return true;
  const StoredTensor* gate_up = module.sibling("gate_up_proj");
  const StoredTensor* down = module.sibling("down_proj");
  if (gate_up != &module.data && down != &module.data) return false;
  if (gate_up == nullptr || down == nullptr) return false;
  const Dimensions& first = gate_up->shape;
  const Dimensions& second = down->shape;
  // `tilefold quantize` turns only the stack that it quantizes, and copies one that it keeps.
  const bool alike = gate_up->dtype == down->dtype || module.config.quant_method == "fp8";
  return alike && first.size() == 3 && second.size() == 3 && first[1] == second[2] &&
         first[2] == 2 * second[1];
}

StoredWeights with_grid(const StoredModule& module, Format format, const StoredTensor& scales,
                        bool turned) {
  const RowBytes codes{&module.data, shape_of(module.data, turn(module.data.shape, turned)),
                       turned ? 1 : 0};
  const Grid grid = grid_of_scales(module, scales, codes.shape, turned);
  StoredWeights weights = module.weights(format, codes.shape, grid.group,
                                         [=](const RowSpan& rows, const MutableView& out) {
                                           codes.copy(rows, out);
                                           grid.read(rows, out.scales);
                                         });
  weights.transposed = turned;
  return weights;
}

/// For the formats whose scales are bytes.
void copy_codes_and_scales(const RowBytes& codes, const StoredTensor* scales, const RowSpan& rows,
                           const MutableView& out) {
  codes.copy(rows, out);
  RowBytes{scales, codes.shape, codes.turned}.copy(rows, out.scales,
                                                   scales_per_row(out.format, out.shape.columns));
}

StoredWeights mx_weights(const StoredModule& module, Format format, const Shape& shape,
                         const StoredTensor& scales) {
  if (is_turned(scales)) module.refuse("MX in ModelOpt's transposed stacks");
  return module.weights(format, shape, 0,
                        [codes = RowBytes{&module.data, shape}, &scales](const RowSpan& rows,
                                                                         const MutableView& out) {
                          copy_codes_and_scales(codes, &scales, rows, out);
                        });
}

/// Of the values, two of which share a byte.
Shape fp4_shape(const StoredTensor& data, const Dimensions& sizes) {
  Shape shape = shape_of(data, sizes);
  if (data.dtype != "F4") shape.columns *= 2;
  if (shape.columns % 2 != 0) fail("the rows of ", data.label(), " are not whole bytes");
  return shape;
}

}  // namespace

StoredWeights int8_weights(StoredModule& module, const StoredTensor& scales) {
  const bool in_groups = module.data.shape.size() == 2 && scales.shape.size() == 2 &&
                         scales.shape[1] > 1 && has_turned_groups(module.config);
  return with_grid(module, Format::int8, scales, in_groups || is_turned_stack(module, scales));
}

StoredWeights fp8_weights(StoredModule& module, const StoredTensor& scales) {
  const bool e4m3 = module.data.dtype == "F8_E4M3";
  const bool turned = is_turned_stack(module, scales);
  const Shape shape = shape_of(module.data, turn(module.data.shape, turned));
  if (!float_format(scales.dtype) &&
      has_shape(turn(scales.shape, turned), shape, divide_up(shape.columns, mx_block))) {
    if (turned) module.refuse("MXFP8 in transposed stacks");
    return mx_weights(module, e4m3 ? Format::mxfp8_e4m3 : Format::mxfp8_e5m2, shape, scales);
  }
  // Without settings that say otherwise, E8M0 scales are those of MXFP8.
  if (!float_format(scales.dtype) && module.config.scale_blocks.empty()) {
    module.fail_misfit(scales, "scales");
  }
  if (!e4m3) module.refuse("FP8 E5M2 with other scales than MXFP8's");
  return with_grid(module, Format::fp8_e4m3, scales, turned);
}

StoredWeights mxfp4_weights(StoredModule& module, const StoredTensor& scales) {
  Dimensions sizes = module.data.shape;
  // gpt-oss gives each block's bytes a dimension of their own.
  if (sizes.size() > 2 && sizes.size() == scales.shape.size() + 1 && sizes.back() == mx_block / 2) {
    sizes.pop_back();
    sizes.back() *= mx_block / 2;
  }
  const Shape shape = fp4_shape(module.data, sizes);
  const auto fits_bits = [&](std::int64_t bits) {
    return has_shape(scales.shape, shape, divide_up(shape.columns * 4, bits * mx_block));
  };
  if (fits_bits(4)) return mx_weights(module, Format::mxfp4, shape, scales);
  if (fits_bits(6) && module.data.dtype == "U8") module.refuse("MXFP6");
  module.fail_misfit(scales, "scales");
}

StoredWeights nvfp4_weights(StoredModule& module, const StoredTensor& scales) {
  const bool turned = is_turned(scales) && module.data.dtype == "U8";
  const Shape shape = fp4_shape(module.data, turn(module.data.shape, turned));
  if (!has_shape(turn(scales.shape, turned), shape, scales_per_row(Format::nvfp4, shape.columns))) {
    if (has_shape(scales.shape, shape, divide_up(shape.columns, mx_block))) {
      module.refuse("FP4 with E4M3 scales for groups of 32");
    }
    module.fail_misfit(scales, "scales");
  }
  // compressed-tensors divides by its global scale, and ModelOpt multiplies.
  const bool divides = module.data.name.ends_with("_packed");
  const StoredTensor& global =
      divides ? module.need({".weight_global_scale", "_global_scale"}, "global scale is")
              : module.need({".weight_scale_2", "_weight_scale_2"}, "global scale is");
  return module.weights(Format::nvfp4, shape, 0,
                        [codes = RowBytes{&module.data, shape, turned ? 1 : 0}, &scales,
                         factors = GlobalScales(module, &global, shape, divides)](
                            const RowSpan& rows, const MutableView& out) {
                          copy_codes_and_scales(codes, &scales, rows, out);
                          factors.read(rows, out);
                        });
}

}  // namespace tilefold::detail
