#include "ascend/kernels/cube.hpp"

#include "tilefold/matmul.hpp"

namespace tilefold::ascend::detail {
namespace {

// Events between MTE1 and MTE2, after those of the slices.
constexpr int first_scale_event = 4;
constexpr int resident_event = 6;

}  // namespace

MatmulShape checked_shape(const Chip& chip, const View& a, const View& w, const Tiling& tiling) {
  const MatmulShape shape{a.format, a.shape.rows, w.shape.rows, a.shape.columns};
  validate(chip, shape);
  validate(tiling);
  if (w.format != a.format || w.shape.columns != shape.k) {
    fail("a is ", a.format, " ", a.shape, " and w is ", w.format, " ", w.shape,
         "; they must agree in format and in K");
  }
  if (a.group != 0 || w.group != 0) fail("the model's kernels take no int8 group scales");
  return shape;
}

void check_float_output(const View& out, const Shape& shape) {
  if (!is_float(out.format) || out.shape != shape) {
    fail("out is ", out.format, " ", out.shape, ", and must be floats of ", shape);
  }
}

void check_groups(const MatmulShape& shape, std::span<const Index> counts, Index groups,
                  const char* side, Index size) {
  if (shape.format != Format::int8) fail("the grouped kernels take int8, not ", shape.format);
  if (std::ssize(counts) != groups || groups > max_groups) {
    fail("there are ", counts.size(), " counts for ", groups, " matrices; at most ", max_groups);
  }
  Index total = 0;
  for (const Index count : counts) {
    if (count < 0 || count > size) fail("a count is ", count, ", and ", side, " is ", size);
    total += count;
  }
  if (total != size) fail("the counts sum to ", total, ", and ", side, " is ", size);
}

CubeLoop::CubeLoop(Core core, Format format, Index k, const Tiling& tiling)
    : core_(core),
      format_(format),
      tiling_(tiling),
      a_(allocate("A", tiling.rows, k, tiling.resident_a, Memory::l0a, Memory::l0a_scales)),
      b_(allocate("B", tiling.columns, k, false, Memory::l0b, Memory::l0b_scales)),
      slices_(core, Pipe::mte2, Pipe::mte1, tiling.l1_stages),
      fragments_(core, Pipe::mte1, Pipe::mmad, tiling.l0_stages) {
  const Format sums = is_mx(format) ? Format::float32 : Format::int32;
  for (int stage = 0; stage < tiling.l0c_stages; ++stage) {
    sums_.push_back(core.allocate("tile", Memory::l0c, sums, tiling.rows, tiling.columns));
  }
  if (is_mx(format)) {
    scales_ = Ring(core, Pipe::mte2, Pipe::mte1, scale_stages(tiling), first_scale_event);
  }
  if (!tiling.unit_flag) tiles_ = Ring(core, Pipe::mmad, Pipe::fixpipe, tiling.l0c_stages);
}

CubeLoop::Buffers CubeLoop::allocate(const std::string& name, Index height, Index k, bool resident,
                                     Memory l0, Memory l0_scales) const {
  const auto stages = [&](Memory memory, bool scales, int count, Index depth) {
    if (resident && memory == Memory::l1) {
      std::tie(count, depth) = std::pair(1, round_up(k, depth_step));
    }
    std::vector<Buffer> buffers(scales && !is_mx(format_) ? 0 : count);
    for (std::size_t stage = 0; stage < buffers.size(); ++stage) {
      const Bank bank = tiling_.separate_banks && stage % 2 != 0 ? Bank::upper : Bank::lower;
      buffers[stage] = scales ? core_.allocate(name + " scales", memory, scale_bytes, height,
                                               depth / mx_block, bank)
                              : core_.allocate(name, memory, format_, height, depth, bank);
    }
    return buffers;
  };
  return {stages(Memory::l1, false, tiling_.l1_stages, tiling_.l1_depth),
          stages(Memory::l1, true, scale_stages(tiling_), tiling_.scale_depth),
          stages(l0, false, tiling_.l0_stages, tiling_.l0_depth),
          stages(l0_scales, true, tiling_.l0_stages, tiling_.l0_depth)};
}

/// MTE2 runs in order, so the flag of B's next slice also announces these loads.
void CubeLoop::make_resident(const Matrix& a) {
  if (resident_rows_ == rows_of(a.elements)) return;
  if (resident_rows_) {
    core_.set_flag(Pipe::mte1, Pipe::mte2, resident_event);
    core_.wait_flag(Pipe::mte1, Pipe::mte2, resident_event);
  }
  resident_rows_ = rows_of(a.elements);
  load(a_.l1[0], {&a, 1}, &Matrix::elements, {0, a.elements.width}, tiling_.a_bypasses_l2);
  if (!scales_) return;
  load(a_.l1_scales[0], {&a, 1}, &Matrix::scales, {0, a.scales.width}, tiling_.a_bypasses_l2);
}

/// Stacks the columns `range` of the parts in `to`, and returns what they fill.
Buffer CubeLoop::load(const Buffer& to, std::span<const Matrix> parts, Buffer Matrix::*what,
                      Range range, bool bypass_l2) const {
  Index height = 0;
  for (const Matrix& part : parts) {
    const Buffer from = columns(part.*what, range);
    core_.copy(to.rows(height, from.height).columns(0, from.width), from, {bypass_l2});
    height += from.height;
  }
  return to.corner(height, range.size());
}

void CubeLoop::accumulate(const Matrix& a, std::span<const Matrix> b) {
  if (tiling_.resident_a) make_resident(a);
  const auto fetch_a = [&](const std::vector<Buffer>& buffers, int stage, Buffer Matrix::*what,
                           Range range) {
    return tiling_.resident_a ? block(buffers[0], {0, a.elements.height}, range)
                              : load(buffers[stage], {&a, 1}, what, range, tiling_.a_bypasses_l2);
  };
  for (const Range stretch : pieces_of({0, a.elements.width}, tiling_.scale_depth)) {
    Buffer a_scales;
    Buffer b_scales;
    if (scales_) {
      // The flag of the first slice announces these too.
      const int stage = scales_->acquire();
      const Range blocks = Matrix::blocks_of(stretch);
      a_scales = fetch_a(a_.l1_scales, stage, &Matrix::scales, blocks);
      b_scales = load(b_.l1_scales[stage], b, &Matrix::scales, blocks, tiling_.b_bypasses_l2);
    }
    for (const Range slice : pieces_of(stretch, tiling_.l1_depth)) {
      const int stage = slices_.acquire();
      const Buffer a_slice = fetch_a(a_.l1, stage, &Matrix::elements, slice);
      const Buffer b_slice = load(b_.l1[stage], b, &Matrix::elements, slice, tiling_.b_bypasses_l2);
      slices_.hand_over();
      const Range blocks =
          Matrix::blocks_of({slice.begin - stretch.begin, slice.end - stretch.begin});
      multiply_slice({a_slice, columns(a_scales, blocks)}, {b_slice, columns(b_scales, blocks)});
      slices_.release();
    }
    if (scales_) scales_->release();
  }
}

void CubeLoop::multiply_slice(const Matrix& a, const Matrix& b) {
  const Buffer sums =
      sums_[stored_ % tiling_.l0c_stages].corner(a.elements.height, b.elements.height);
  for (const Range fragment : pieces_of({0, a.elements.width}, tiling_.l0_depth)) {
    const int stage = fragments_.acquire();
    const auto to_l0 = [&](const std::vector<Buffer>& buffers, const Buffer& from) {
      const Buffer to = buffers[stage].corner(from.height, from.width);
      core_.copy(to, from);
      return to;
    };
    MmadOptions options{.accumulate = started_, .unit_flag = tiling_.unit_flag};
    const Buffer left = to_l0(a_.l0, a.columns(fragment).elements);
    if (scales_) options.a_scales = to_l0(a_.l0_scales, a.columns(fragment).scales);
    const Buffer right = to_l0(b_.l0, b.columns(fragment).elements);
    if (scales_) options.b_scales = to_l0(b_.l0_scales, b.columns(fragment).scales);
    fragments_.hand_over();
    if (tiles_ && !started_) tiles_->acquire();
    core_.mmad(sums, left, right, options);
    fragments_.release();
    started_ = true;
  }
}

void CubeLoop::store(const Buffer& to) {
  if (tiles_) tiles_->hand_over();
  const Buffer sums = sums_[stored_++ % tiling_.l0c_stages].corner(to.height, to.width);
  core_.copy(to, sums, {.unit_flag = tiling_.unit_flag});
  if (tiles_) tiles_->release();
  started_ = false;
}

void CubeLoop::finish() {
  slices_.drain();
  fragments_.drain();
  if (scales_) scales_->drain();
  if (tiles_) tiles_->drain();
}

}  // namespace tilefold::ascend::detail
