#include "ascend/emit/long_rows.hpp"

namespace tilefold::ascend::detail {
namespace {

constexpr Index slow_row_length = 65535;
constexpr Index copied_rows = 8;
constexpr Index widest_panel = 4096;
constexpr int ring_panels = 2;
/// With more strips of rows than this, copying the weights for each costs more than copying them
/// once.
constexpr Index most_strips_with_a_ring = 3;

constexpr const char* cube_awaits_panel =
    "hivm.hir.sync_block_wait[<CUBE>, <PIPE_MTE3>, <PIPE_S>] flag = 3";
constexpr const char* cube_frees_panel =
    "hivm.hir.sync_block_set[<CUBE>, <PIPE_MTE2>, <PIPE_S>] flag = 4";
constexpr const char* vector_announces_panel =
    "hivm.hir.sync_block_set[<VECTOR>, <PIPE_MTE3>, <PIPE_S>] flag = 3";
constexpr const char* vector_awaits_free_panel =
    "hivm.hir.sync_block_wait[<VECTOR>, <PIPE_MTE2>, <PIPE_S>] flag = 4";

}  // namespace

bool LongRows::are_in(const KernelSource& kernel) {
  return kernel.is(KernelKind::matmul) && !kernel.chip.l0c_to_ub &&
         kernel.shape.k >= slow_row_length;
}

LongRows::LongRows(KernelSource& kernel, const Array& a, const Array& w)
    : kernel_(kernel),
      writer_(kernel.writer),
      width_(std::max(round_down(widest_panel, kernel.tiling.l1_depth), kernel.tiling.l1_depth)),
      panels_(divide_up(kernel.shape.k, width_)),
      has_ring_(kernel.options.weights == WeightLayout::nd &&
                kernel.shape.m <= most_strips_with_a_ring * kernel.tiling.rows),
      a_(a),
      w_(w),
      a_copy_(kernel.declare({"a_panels", "int8", {panels_, kernel.shape.m, width_}, Role::scratch},
                             "i8")) {
  if (kernel.options.weights == WeightLayout::nz) return;
  const std::vector<Index> shape = {has_ring_ ? kernel.cores() * ring_panels : panels_,
                                    has_ring_ ? kernel.tiling.columns : kernel.shape.n, width_};
  w_copy_ = kernel.declare({"w_panels", "int8", shape, Role::scratch}, "i8");
}

std::string LongRows::place_in_whole(Index rows, const std::string& row,
                                     const std::string& k) const {
  return concatenate("((", k, " floordiv ", width_, ") * ", rows, " + ", row, ") * ", width_, " + ",
                     k, " mod ", width_);
}

std::string LongRows::place_in_ring(const std::string& row, const std::string& k) const {
  return concatenate("((core * ", ring_panels, " + (tile * ", panels_, " + ", k, " floordiv ",
                     width_, ") mod ", ring_panels, ") * ", kernel_.tiling.columns, " + ", row,
                     ") * ", width_, " + ", k, " mod ", width_);
}

void LongRows::copy(const Array& from, const std::string& top, const std::string& bottom,
                    const std::string& left, const Array& to, const std::string& place) {
  const Index k = kernel_.shape.k;
  const std::vector<Extent> piece = {
      {copied_rows, writer_.least("height", concatenate(bottom, " - (", top, "), ", copied_rows))},
      {width_, writer_.least("width", concatenate(k, " - ", left, ", ", width_))}};
  writer_.store(writer_.load("bytes", from, concatenate("(", top, ") * ", k, " + ", left), piece),
                to, place, piece);
}

void LongRows::copy_whole() {
  writer_.comment("They first copy the long rows into panels.");
  const auto copy_all = [&](const Array& from, const Array& to, Index rows) {
    writer_.loop(
        "piece", concatenate("core * ", vectors_per_cube, " + vector"),
        concatenate(divide_up(rows, copied_rows) * panels_), kernel_.cores() * vectors_per_cube,
        [&] {
          writer_.let("top", concatenate("(piece floordiv ", panels_, ") * ", copied_rows));
          writer_.let("left", concatenate("(piece mod ", panels_, ") * ", width_));
          copy(from, "top", concatenate(rows), "left", to, place_in_whole(rows, "top", "left"));
        });
  };
  if (kernel_.options.weights == WeightLayout::nd && !has_ring_)
    copy_all(w_, w_copy_, kernel_.shape.n);
  copy_all(a_, a_copy_, kernel_.shape.m);
  writer_.line("hivm.hir.sync_block[<ALL_VECTOR>, 2 : i64] tvector_pipe = <PIPE_ALL>");
  writer_.line(vector_announces_panel);
}

void LongRows::copy_for_tile() {
  if (!has_ring_) return;
  writer_.loop("left", "0", concatenate(kernel_.shape.k), width_, [&] {
    writer_.line(vector_awaits_free_panel);
    writer_.loop("top", concatenate("vector * ", copied_rows), "columns",
                 vectors_per_cube * copied_rows, [&] {
                   copy(w_, "first_column + top", "first_column + columns", "left", w_copy_,
                        place_in_ring("top", "left"));
                 });
    writer_.line(vector_announces_panel);
  });
}

void LongRows::end_copies() {
  for (int panel = 0; panel < ring_panels && has_ring_; ++panel)
    writer_.line(vector_awaits_free_panel);
}

void LongRows::await_whole() {
  for (int panel = 0; panel < ring_panels && has_ring_; ++panel) writer_.line(cube_frees_panel);
  writer_.line(cube_awaits_panel);
}

Writer::Values LongRows::along_k(const Stretch& part, const Writer::Values& carried,
                                 const Body& body) {
  const Index depth = kernel_.tiling.l1_depth;
  if (!has_ring_) return along(writer_, "k", part, depth, carried, body);
  return along(writer_, "panel", part, width_, carried,
               [&](const Stretch& panel, const Writer::Values& so_far) {
                 writer_.line(cube_awaits_panel);
                 Writer::Values next = along(writer_, "k", panel, depth, so_far, body);
                 writer_.line(cube_frees_panel);
                 return next;
               });
}

Writer::Window LongRows::a_window(const Stretch& slice, const std::vector<Extent>& extents) {
  return writer_.window("a_slice", a_copy_,
                        place_in_whole(kernel_.shape.m, "first_row", slice.begin), extents);
}

Writer::Window LongRows::w_window(const Stretch& slice, const std::vector<Extent>& extents) {
  return writer_.window("w_slice", w_copy_,
                        has_ring_ ? place_in_ring("0", slice.begin)
                                  : place_in_whole(kernel_.shape.n, "first_column", slice.begin),
                        extents);
}

}  // namespace tilefold::ascend::detail
