#include "ascend/emit/int8_cube.hpp"

namespace tilefold::ascend::detail {

std::string channel_of(const KernelSource& kernel, Index half) {
  std::string sum = "first_column";
  if (half > 0) sum += concatenate(" + ", kernel.out_columns());
  if (kernel.has_experts()) sum += concatenate(" + group * ", kernel.shape.n);
  return sum;
}

Int8Cube::Int8Cube(KernelSource& kernel)
    : kernel_(kernel), writer_(kernel.writer), a_(kernel, "int8", "i8") {
  const auto [format, m, n, k] = kernel.shape;
  const auto for_each_expert = [&](std::vector<Index> shape) {
    if (kernel.has_experts()) shape.insert(shape.begin(), kernel.options.groups);
    return shape;
  };
  a_scales_ = kernel.declare({"a_scales", "float32", {kernel.ranks() * m}}, "f32");
  a_.declare_ring();
  std::vector<Index> weights = {n, k};
  if (kernel.options.weights == WeightLayout::nz) {
    weights = {divide_up(k, fractal_width), divide_up(n, fractal), fractal, fractal_width};
  }
  w_ = kernel.declare({"w", "int8", for_each_expert(weights)}, "i8");
  w_scales_ = kernel.declare({"w_scales", "float32", for_each_expert({n})}, "f32");
}

void Int8Cube::declare_copies() {
  if (LongRows::are_in(kernel_)) copies_.emplace(kernel_, a_.array(), w_);
}

void Int8Cube::begin_rows() {
  if (!kernel_.tiling.resident_a) return;
  writer_.comment("These rows of A stay in L1 for all their tiles.");
  resident_ = a_.load({"0", concatenate(kernel_.shape.k), kernel_.shape.k, true}, 1);
}

Value Int8Cube::load_a(const Stretch& slice) {
  const int stages = kernel_.tiling.l1_stages;
  if (resident_) return a_.slice_of(*resident_, slice);
  if (!copies_) return a_.load(slice, stages);
  return a_.load(
      [&, &copies = *copies_](const std::vector<Extent>& extents) {
        return copies.a_window(slice, extents);
      },
      extent_of(writer_, slice), stages);
}

Value Int8Cube::load_w(const Stretch& slice, Index half) {
  const Index columns = kernel_.tile_columns();
  const Value buffer{
      "w_slice",
      {divide_up(slice.most, fractal_width), columns / fractal, fractal, fractal_width},
      "i8"};
  return fill_l1(writer_, buffer, kernel_.tiling.l1_stages, [&](const Writer::Window& to) {
    if (kernel_.options.weights == WeightLayout::nz) return load_nz_weights(slice, half, to);
    const std::vector<Extent> extents = {{columns, "columns"}, extent_of(writer_, slice)};
    const std::string row = channel_of(kernel_, half);
    load_as_nz(
        writer_,
        copies_ ? copies_->w_window(slice, extents)
                : writer_.window("w_slice", w_,
                                 concatenate("(", row, ") * ", w_.row_length, " + ", slice.begin),
                                 extents),
        to);
  });
}

// Weights in NZ already lie as they will in L1, so each block of K is one run of bytes. The
// compiler would convert any window of an argument to NZ, and fail. It does not follow a
// transposition, so the window is written transposed, and then transposed back.
void Int8Cube::load_nz_weights(const Stretch& slice, Index half, const Writer::Window& to) {
  const Index step = round_up(kernel_.shape.n, fractal) * fractal_width;
  std::string offset =
      concatenate("(", slice.begin, " floordiv ", fractal_width, ") * ", step,
                  " + (first_column + ", half * kernel_.out_columns(), ") * ", fractal_width);
  if (kernel_.has_experts()) {
    offset += concatenate(" + group * ", divide_up(kernel_.shape.k, fractal_width) * step);
  }
  const std::string at = writer_.let("w_at", offset);
  const std::string runs = writer_.let(
      "runs", concatenate("(", slice.end, " - ", slice.begin, ") ceildiv ", fractal_width));
  const std::string bytes = writer_.let("run_bytes", concatenate("columns * ", fractal_width));
  const std::string flipped_type =
      concatenate("memref<?x?xi8, strided<[1, ", step, "], offset: ?>>");
  const std::string source_type =
      concatenate("memref<?x?xi8, strided<[", step, ", 1], offset: ?>>");
  const std::string flipped = writer_.define(
      "w_flipped",
      concatenate("memref.reinterpret_cast %w to offset: [%", at, "], sizes: [%", bytes, ", %",
                  runs, "], strides: [1, ", step, "] : memref<?xi8> to ", flipped_type));
  const std::string source = writer_.define(
      "w_runs", concatenate("memref.transpose %", flipped, " (i, j) -> (j, i) : ", flipped_type,
                            " to ", source_type));
  const Index room = kernel_.tile_columns() * fractal_width;
  const std::string target_type = concatenate("memref<?x?xi8, strided<[", room, ", 1]>>");
  const std::string target = writer_.define(
      "w_target",
      concatenate("memref.reinterpret_cast %", to.name, " to offset: [0], sizes: [%", runs, ", %",
                  bytes, "], strides: [", room, ", 1] : ", to.type, " to ", target_type));
  writer_.line("hivm.hir.load ins(%", source, " : ", source_type, ") outs(%", target, " : ",
               target_type, ")");
}

// The device library of ascendnpu-ir 1.2.0 has a fault in `load_l1_to_l0b_with_trans`. If a tile is
// narrower than its buffer, and has at least as many fractals along N as the buffer has along K, it
// copies the whole slice where it should copy one part. That overflows L0B and reads past the
// buffer in L1. Such a tile is therefore multiplied at the buffer's full width, which takes another
// branch. The columns that this adds are neither loaded nor stored.
std::string Int8Cube::multiplied_columns(const Stretch& slice) {
  const Index width = kernel_.tile_columns();
  const std::string widened = writer_.least(
      "widened", concatenate("((columns ceildiv ", fractal, ") floordiv ",
                             divide_up(slice.most, fractal_width), ") * ", width, ", ", width));
  return writer_.greatest("multiplied", "columns, " + widened);
}

Writer::Values Int8Cube::multiply(const Stretch& part) {
  const Index rows = kernel_.tiling.rows;
  Writer::Values sums;
  for (Index half = 0; half < kernel_.halves(); ++half) {
    sums.push_back(writer_.empty(
        "sums", {kernel_.tile_columns() / fractal, rows / fractal, fractal, fractal}, "i32"));
  }
  const auto add = [&](const Stretch& slice, Writer::Values so_far) {
    const Value afresh{writer_.equal("afresh", slice.begin, part.begin), {}, "i1"};
    const Value height{used_size(writer_, {rows})};
    const Value depth{used_size(writer_, extent_of(writer_, slice))};
    const Value width{multiplied_columns(slice)};
    const Value a = load_a(slice);
    Writer::Values w;
    for (Index half = 0; half < kernel_.halves(); ++half) w.push_back(load_w(slice, half));
    for (Index half = 0; half < kernel_.halves(); ++half) {
      so_far[half] = writer_.structured(
          "product", concatenate("hivm.hir.mmadL1 {", as_written, ", b_transpose}"),
          {a, w[half], afresh, height, depth, width}, so_far[half]);
    }
    return so_far;
  };
  if (copies_) return copies_->along_k(part, sums, add);
  return along(writer_, "k", part, kernel_.tiling.l1_depth, sums, add);
}

}  // namespace tilefold::ascend::detail
