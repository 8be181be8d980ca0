// The MX kernels. The compiler lowers an MX product to a call that has no way to add to what L0C
// holds, and does so silently even if asked to. So each slice of K is a product of its own. FIXPIPE
// writes half of its rows straight to each vector core, which adds them to its totals.
//
// L1 holds each operand's scales as [rows / 16][K / 64][16][2], for several slices at a time. The
// weights are [K, N], and lie in L1 as [N / 32][bytes along K / 32][32][32].
#include "ascend/emit/cube.hpp"

namespace tilefold::ascend::detail {
namespace {

constexpr const char* cube_awaits_ub =
    "hivm.hir.sync_block_wait[<CUBE>, <PIPE_V>, <PIPE_FIX>] flag = 1";
constexpr const char* cube_announces_product =
    "hivm.hir.sync_block_set[<CUBE>, <PIPE_FIX>, <PIPE_V>] flag = 0";
constexpr const char* vector_awaits_product =
    "hivm.hir.sync_block_wait[<VECTOR>, <PIPE_FIX>, <PIPE_V>] flag = 0";
constexpr const char* vector_announces_ub =
    "hivm.hir.sync_block_set[<VECTOR>, <PIPE_V>, <PIPE_FIX>] flag = 1";

const char* element_of(Format format) {
  return format == Format::mxfp4 ? "i8" : format == Format::mxfp8_e4m3 ? "f8E4M3FN" : "f8E5M2";
}

/// The compiler's number for a format.
int code_of(Format format) {
  return format == Format::mxfp4 ? 3 : format == Format::mxfp8_e4m3 ? 2 : 1;
}

class MxKernel {
 public:
  explicit MxKernel(KernelSource& kernel)
      : kernel_(kernel),
        writer_(kernel.writer),
        tiling_(kernel.tiling),
        per_byte_(kernel.shape.format == Format::mxfp4 ? 2 : 1),
        half_{"half", {tiling_.rows / vectors_per_cube, tiling_.columns}, "f32"},
        a_(kernel, "uint8", element_of(kernel.shape.format)) {
    const auto [format, m, n, k] = kernel.shape;
    const Index ranks = kernel.ranks();
    a_scales_ = kernel.declare({"a_scales", "uint8", {ranks * m, k / ranks / mx_block}}, "i8");
    a_.declare_ring();
    w_ = kernel.declare({"w", "uint8", {k / per_byte_, n}}, element_of(format));
    w_scales_ = kernel.declare({"w_scales", "uint8", {n, k / mx_block}}, "i8");
    if (kernel.options.bias) bias_ = kernel.declare({"bias", "float32", {n}}, "f32");
    // Sums in float32 can move a result by one step, and by more where they nearly cancel.
    out_ = kernel.declare_output({m, n}, 1);
  }

  void write() {
    TileWalk walk(kernel_);
    arrival_.type = half_.type("memref");
    arrival_.type.insert(arrival_.type.size() - 1, ", #hivm.address_space<ub>");
    arrival_.name = writer_.define("arrival", "memref.alloc() : " + arrival_.type);
    write_cube(walk);
    write_vectors(walk);
  }

 private:
  void write_cube(TileWalk& walk) {
    writer_.comment("The cube core multiplies.");
    writer_.define("afresh", "arith.constant true");
    walk.row_blocks([&] {
      if (tiling_.resident_a) {
        writer_.comment("These rows of A stay in L1 for all their tiles.");
        resident_ = a_.load(all_of_k(), 1);
        resident_scales_ = load_a_scales(all_of_k(), 1);
      }
      walk.tiles([&] {
        writer_.let("multiplied",
                    concatenate("(columns ceildiv ", panel_columns, ") * ", panel_columns));
        walk.parts([&](const Stretch& part) {
          along(writer_, "scaled", part, tiling_.scale_depth,
                [&](const Stretch& scaled) { multiply_stretch(scaled); });
        });
      });
    });
    writer_.line(cube_awaits_ub);
  }

  Stretch all_of_k() const { return {"0", concatenate(kernel_.shape.k), kernel_.shape.k, true}; }

  /// The slices whose scales travel together. Scales for one slice load after its elements. The
  /// compiler lays L1 out in that order, and then the first stage's small buffers of scales come
  /// before the boundary between the banks, and the second stage's after it.
  void multiply_stretch(const Stretch& scaled) {
    Value a_scales;
    Value w_scales;
    const auto load_both_scales = [&] {
      const int stages = scale_stages(tiling_);
      a_scales = tiling_.resident_a ? resident_scales_ : load_a_scales(scaled, stages);
      w_scales = load_scales(w_scales_, "first_column", scaled.begin, {tiling_.columns, "columns"},
                             scaled, stages);
    };
    const bool merges = scaled.most > tiling_.l1_depth;
    if (merges) load_both_scales();
    along(writer_, "k", scaled, tiling_.l1_depth, [&](const Stretch& slice) {
      const Value w = load_w(slice);
      const Value a =
          tiling_.resident_a ? a_.slice_of(resident_, slice) : a_.load(slice, tiling_.l1_stages);
      if (!merges) load_both_scales();
      multiply({a, w, scales_of(a_scales, tiling_.resident_a ? all_of_k() : scaled, slice),
                scales_of(w_scales, scaled, slice)},
               slice);
    });
  }

  /// `first_row` and `first_value` say where in the array they start.
  Value load_scales(const Array& array, const std::string& first_row,
                    const std::string& first_value, const Extent& rows, const Stretch& stretch,
                    int stages) {
    const std::string name = array.name + "_loaded";
    const Writer::Window from =
        writer_.window(name, array,
                       concatenate("(", first_row, ") * ", array.row_length, " + (", first_value,
                                   ") floordiv ", mx_block),
                       {rows, extent_of(writer_, stretch, mx_block)});
    return fill_l1(writer_,
                   {name, {rows.size / fractal, stretch.most / depth_step, fractal, 2}, "i8"},
                   stages, [&](const Writer::Window& to) {
                     writer_.line("hivm.hir.load_scale ins(%", from.name, " : ", from.type,
                                  ") outs(%", to.name, " : ", to.type, ")",
                                  &array == &w_scales_ ? " is_transposed = true" : "");
                   });
  }

  /// In an all-to-all, each rank's scales are a matrix of their own.
  Value load_a_scales(const Stretch& stretch, int stages) {
    const Extent rows{tiling_.rows, "rows"};
    if (!kernel_.exchange)
      return load_scales(a_scales_, "first_row", stretch.begin, rows, stretch, stages);
    return load_scales(a_scales_, concatenate("part * ", kernel_.shape.m, " + first_row"),
                       concatenate(stretch.begin, " - part * ", a_scales_.row_length * mx_block),
                       rows, stretch, stages);
  }

  /// The scales of `slice`, among those that were `loaded` for a longer stretch.
  Value scales_of(const Value& scales, const Stretch& loaded, const Stretch& slice) {
    if (loaded.most == slice.most) return scales;
    return part_of(writer_, scales, 1,
                   concatenate("(", slice.begin, " - ", loaded.begin, ") floordiv ", depth_step),
                   extent_of(writer_, slice, depth_step));
  }

  Value load_w(const Stretch& slice) {
    const Extent bytes = extent_of(writer_, slice, per_byte_);
    const Writer::Window from =
        writer_.window("w_slice", w_,
                       concatenate("(", slice.begin, " floordiv ", per_byte_, ") * ", w_.row_length,
                                   " + first_column"),
                       {bytes, {tiling_.columns, "columns"}});
    return fill_l1(writer_,
                   {"w_slice",
                    {tiling_.columns / fractal_width, bytes.size / fractal_width, fractal_width,
                     fractal_width},
                    w_.element},
                   tiling_.l1_stages,
                   [&](const Writer::Window& to) { load_as_nz(writer_, from, to); });
  }

  /// The operands are A, the weights, and the scales of each.
  void multiply(Writer::Values operands, const Stretch& slice) {
    operands.insert(operands.end(), {{"afresh", {}, "i1"},
                                     {used_size(writer_, {tiling_.rows})},
                                     {used_size(writer_, extent_of(writer_, slice, per_byte_))},
                                     {"multiplied"}});
    const int code = code_of(kernel_.shape.format);
    const Value product = writer_.structured(
        "product",
        concatenate("hivm.hir.mmadmxL1 {", as_written, ", lhsFormat = ", code,
                    " : i32, rhsFormat = ", code, " : i32}"),
        operands,
        writer_.empty("product",
                      {tiling_.columns / fractal, tiling_.rows / fractal, fractal, fractal},
                      "f32"));
    writer_.line(cube_awaits_ub);
    writer_.line("hivm.hir.fixpipe {dma_mode = #hivm.dma_mode<nz2nd>} ins(%", product.name, " : ",
                 product.type(), ") outs(%", arrival_.name, " : ", arrival_.type,
                 ") dual_dst_mode = <ROW_SPLIT>");
    writer_.line(cube_announces_product);
  }

  void write_vectors(TileWalk& walk) {
    writer_.comment("Its two vector cores each add half of the rows.");
    name_vector_core(writer_);
    writer_.line(vector_announces_ub);
    walk.row_blocks([&] {
      walk.tiles([&] {
        const auto add_part = [&](const Stretch& part, const Writer::Values& before) {
          return along(writer_, "k", part, tiling_.l1_depth, before,
                       [&](const Stretch& /*slice*/, const Writer::Values& so_far) {
                         return Writer::Values{add_product(so_far[0])};
                       });
        };
        store(walk.parts({writer_.filled("totals", half_, "0.0")}, add_part)[0]);
      });
    });
  }

  Value add_product(const Value& totals) {
    writer_.line(vector_awaits_product);
    const std::string plain = half_.type("memref");
    const std::string buffer =
        writer_.define("arrived", concatenate("memref.memory_space_cast %", arrival_.name, " : ",
                                              arrival_.type, " to ", plain));
    Value product = half_;
    product.name = writer_.define(
        "product", concatenate("bufferization.to_tensor %", buffer, " restrict : ", plain));
    Value sum = writer_.apply("sum", "arith.addf", {totals, product});
    writer_.line(vector_announces_ub);
    return sum;
  }

  void store(const Value& totals) {
    const Index half = half_.sizes[0];
    const Index rows = mx_piece_rows(kernel_.chip, tiling_, bias_.has_value());
    const Extent columns{tiling_.columns, "columns"};
    std::optional<Value> bias;
    if (bias_) bias = writer_.load("channel_bias", *bias_, "first_column", {columns});
    writer_.least("own_rows", concatenate("rows - vector * ", half, ", ", half));
    writer_.loop("piece", "0", "own_rows", rows, [&] {
      Value values = part_of(writer_, totals, 0, "piece", {rows});
      if (bias)
        values =
            writer_.apply("biased", "arith.addf", {values, writer_.broadcast(*bias, values, 0)});
      const std::string height = writer_.least("height", concatenate("own_rows - piece, ", rows));
      writer_.store(writer_.convert("result", "arith.truncf", values, out_.element), out_,
                    concatenate("(first_row + vector * ", half, " + piece) * ", out_.row_length,
                                " + first_column"),
                    {{rows, height}, columns});
    });
  }

  KernelSource& kernel_;
  Writer& writer_;
  const Tiling& tiling_;
  Index per_byte_;
  /// The sizes of a vector core's share of a tile.
  Value half_;
  Activations a_;
  Array a_scales_, w_, w_scales_, out_;
  std::optional<Array> bias_;
  Value resident_, resident_scales_;
  /// Where FIXPIPE leaves each product in UB.
  Writer::Window arrival_;
};

}  // namespace

void write_mx_kernel(KernelSource& kernel) { MxKernel(kernel).write(); }

}  // namespace tilefold::ascend::detail
