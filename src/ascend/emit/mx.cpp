// The MX kernel. The compiler lowers matmul_mx to a call that has no way to add to what L0C holds,
// and does so silently even if asked to. So each slice of K is a product of its own, which FIXPIPE
// writes straight to the vector cores, and they add. The compiler places the flags between them.
#include "ascend/emit/walk.hpp"

namespace tilefold::ascend::detail {

void write_mx_kernel(KernelSource& kernel) {
  const MatmulShape& shape = kernel.shape;
  const Index rows = kernel.tiling.rows;
  const Index columns = kernel.tiling.columns;
  const bool is_fp4 = shape.format == Format::mxfp4;
  const bool is_e4m3 = shape.format == Format::mxfp8_e4m3;
  const Index per_byte = is_fp4 ? 2 : 1;
  const char* element = is_fp4 ? "i8" : is_e4m3 ? "f8E4M3FN" : "f8E5M2";
  const int code = is_fp4 ? 3 : is_e4m3 ? 2 : 1;
  const Index blocks = shape.k / mx_block;

  const Array a = kernel.declare({"a", "uint8", {shape.m, shape.k / per_byte}}, element);
  const Array a_scales = kernel.declare({"a_scales", "uint8", {shape.m, blocks}}, "i8");
  // The compiler would send [N, K] weights through the vector cores to transpose them.
  const Array w = kernel.declare({"w", "uint8", {shape.k / per_byte, shape.n}}, element);
  const Array w_scales = kernel.declare({"w_scales", "uint8", {shape.n, blocks}}, "i8");
  // Sums in float32 can move a result by one step, and by more where they nearly cancel.
  const Array out = kernel.declare(
      {"out", "bfloat16", {shape.m, shape.n}, Role::output, 0x1p-14, 0x1p-7}, "bf16");

  Writer& writer = kernel.writer;
  const auto load_scales = [&](const Array& scales, const char* first, const Extent& extent,
                               const Slice& slice) {
    return writer.load(
        scales.name + "_slice", scales,
        concatenate(first, " * ", blocks, " + ", slice.begin, " floordiv ", mx_block),
        {extent, {slice.depth / mx_block}});
  };
  const auto multiply = [&](const Slice& slice) {
    const Value left = writer.load(
        "a_slice", a,
        concatenate("first_row * ", a.row_length, " + ", slice.begin, " floordiv ", per_byte),
        {{rows, "rows"}, {slice.depth / per_byte}});
    const Value left_scales = load_scales(a_scales, "first_row", {rows, "rows"}, slice);
    const Value right = writer.load(
        "w_slice", w,
        concatenate("(", slice.begin, " floordiv ", per_byte, ") * ", shape.n, " + first_column"),
        {{slice.depth / per_byte}, {columns, "columns"}});
    const Value scales = load_scales(w_scales, "first_column", {columns, "columns"}, slice);
    return writer.structured("product",
                             concatenate("hfusion.matmul_mx {lhsFormat = ", code,
                                         " : i32, rhsFormat = ", code, " : i32}"),
                             {left, right, left_scales, scales},
                             writer.empty("product", {rows, columns}, "f32"));
  };

  TileWalk walk(kernel);
  walk.row_blocks([&] {
    walk.tiles([&] {
      const auto add = [&](const Slice& slice, const Writer::Values& so_far) -> Writer::Values {
        const Value product = multiply(slice);
        return {so_far.empty() ? product : writer.apply("sum", "arith.addf", {so_far[0], product})};
      };
      Writer::Values sums;
      if (shape.k > kernel.tiling.l1_depth) {
        sums = {writer.filled("sums", {{}, {rows, columns}, "f32"}, "0.0")};
      }
      writer.store(writer.convert("result", "arith.truncf", along_k(kernel, sums, add)[0], "bf16"),
                   out, concatenate("first_row * ", shape.n, " + first_column"),
                   {{rows, "rows"}, {columns, "columns"}});
    });
  });
}

}  // namespace tilefold::ascend::detail
