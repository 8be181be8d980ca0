#include <algorithm>
#include <cstring>
#include <utility>

#include "cpu/team.hpp"
#include "formats/packer.hpp"
#include "ops/check_matmul.hpp"
#include "plan/planner.hpp"

namespace tilefold {
namespace {

using namespace detail;

constexpr const char* pack_op = "pack";

/// Each worker touches the run of panels that a schedule gives it when all the matrices are equally
/// busy. Being the first to do so, it gets those pages on its own NUMA node.
void place(const Team& team, const Weights& weights) {
  constexpr Index page = 4096;
  constexpr double page_cycles = 1000;
  const PanelLayout& layout = weights.layout;
  const auto touch = [](std::byte* bytes, Index count) {
    for (Index i = 0; i < count; i += page) bytes[i] = {};
  };
  const Index panels = weights.shape.matrices * weights.order.panels();
  const Index bytes = Index(weights.size_bytes()) / std::max<Index>(panels, 1);
  const double cycles = page_cycles * double(bytes) / page;
  team.run_rows("place", panels, cycles, [&](Index, Range run) {
    for (Index index = run.begin; index < run.end; ++index) {
      const auto [matrix, panel] = row_major_order(index, weights.order.panels());
      if (weights.is_in_rows()) {
        const PanelColumns columns = weights.order.columns(panel);
        for (const Range rows : {columns.low, columns.high}) {
          if (rows.empty()) continue;
          touch(const_cast<std::byte*>(element_address(weights.rows.matrix(matrix), rows.begin)),
                rows.size() * weights.rows.strides.row);
        }
        continue;
      }
      for (Index strand = 0; strand < strands; ++strand) {
        touch(weights.panel_bytes(matrix, panel) + strand * layout.strand_bytes,
              layout.panel_bytes);
      }
      touch(weights.side_bytes(matrix, panel), layout.side_bytes);
    }
  });
}

/// ggml's types are multiplied as they are, so packing one only copies it.
std::shared_ptr<Weights> allocate_rows(Format format, const Shape& shape, Gated gated) {
  const Index rows = shape.matrices * shape.rows;
  const Index bytes = rows * elements_per_row(format, shape.columns);
  const auto memory = std::make_shared<Pages>(bytes + rows * extra_size(format));
  const View view(format, shape, memory->data(), nullptr, 0,
                  extra_size(format) == 0 ? nullptr : memory->data() + bytes);
  return std::make_shared<Weights>(view, gated, memory);
}

void copy_rows(const Team& team, const View& source, Index first_matrix, const View& all) {
  const Index bytes = elements_per_row(source.format, source.shape.columns);
  const Index count = source.shape.matrices * source.shape.rows;
  team.run_rows(pack_op, count, conversion_cycles(bytes), [&](Index, Range run) {
    for (Index index = run.begin; index < run.end; ++index) {
      const auto [matrix, row] = row_major_order(index, source.shape.rows);
      const View from = source.matrix(matrix);
      const View to = all.matrix(first_matrix + matrix);
      copy_elements(from, row, const_cast<std::byte*>(element_address(to, row)));
      if (to.extras == nullptr) continue;
      write(const_cast<std::byte*>(extra_address(to, row)),
            from.extras == nullptr ? 1.0F : read<float>(extra_address(from, row)));
    }
  });
}

std::shared_ptr<Weights> allocate(const View& like, const Shape& shape, const PackOptions& options,
                                  const Team& team) {
  auto weights = is_blocks(like.format) ? allocate_rows(like.format, shape, options.gated)
                                        : std::make_shared<Weights>(like.format, shape, like.group,
                                                                    options.gated, team.tuning());
  if (team.workers() > 1 && shape.matrices > 1) place(team, *weights);
  return weights;
}

/// Each worker packs a run of each matrix's panels, which also places a single matrix.
void pack_matrices(const Team& team, const View& source, Index first_matrix, Weights& weights) {
  if (weights.is_in_rows()) return copy_rows(team, source, first_matrix, weights.rows);
  const double cycles =
      double(source.shape.matrices) * conversion_cycles(panel_width * source.shape.columns / 2);
  team.run_rows(pack_op, weights.order.panels(), cycles, [&](Index, Range panels) {
    Packer packer(weights, team.tuning());
    for (Index matrix = 0; matrix < source.shape.matrices; ++matrix) {
      for (Index panel = panels.begin; panel < panels.end; ++panel) {
        packer.pack(source.matrix(matrix), first_matrix + matrix, panel);
      }
    }
  });
}

/// Keeps the scales of int4 and uint4 in 16 bits, as checkpoints do, if that changes none of them.
void narrow_scales(const Team& team, Weights& weights) {
  const bool to_bfloat16 = std::ranges::all_of(weights.notes, &PanelNotes::fits_bfloat16);
  if (!to_bfloat16 && !std::ranges::all_of(weights.notes, &PanelNotes::fits_float16)) return;
  const PanelLayout wide = weights.layout;
  PanelLayout& layout = weights.layout;
  layout.set_scale_format(to_bfloat16 ? Format::bfloat16 : Format::float16, weights.shape.columns);
  const Pages from = std::exchange(weights.side, Pages(weights.notes.size() * layout.side_bytes));
  const Index groups = Index(from.size()) / wide.group_bytes;
  team.run_rows("narrow", groups, conversion_cycles(panel_width), [&](Index, Range run) {
    for (Index group = run.begin; group < run.end; ++group) {
      const std::byte* const scales = from.data() + group * wide.group_bytes;
      std::byte* const to = weights.side.data() + group * layout.group_bytes;
      team.kernels().row.store(layout.scale_format, reinterpret_cast<const float*>(scales),
                               panel_width, to);
      std::copy(scales + word_row_bytes, scales + wide.group_bytes, to + word_row_bytes / 2);
    }
  });
}

PackedWeights seal(const Team& team, std::shared_ptr<Weights> weights) {
  if (is_int4(weights->format)) narrow_scales(team, *weights);
  weights->summarize();
  return PackedWeights(std::move(weights));
}

}  // namespace

PackedWeights::PackedWeights(std::shared_ptr<const Weights> weights)
    : weights_(std::move(weights)), shape_(weights_->shape) {}

Format PackedWeights::format() const { return traits(weights_->format).packs_to; }
const Shape& PackedWeights::shape() const { return shape_; }
std::int64_t PackedWeights::group() const {
  return weights_->format == Format::q8_0 ? mx_block : weights_->group;
}
Gated PackedWeights::gated() const { return up_ ? Gated::halves : weights_->gated; }

std::size_t PackedWeights::size_bytes() const {
  return weights_->size_bytes() + (up_ ? up_->size_bytes() : 0);
}

std::vector<PackedWeights> PackedWeights::parts() const {
  if (!up_) return {*this};
  return {PackedWeights(weights_), PackedWeights(up_)};
}

PackedWeights join(const PackedWeights& gate, const PackedWeights& up) {
  if (gate.gated() != Gated::none || up.gated() != Gated::none) {
    fail("join: gate and up must each be packed with gated none");
  }
  check_same_shape({"join", "up"}, up.shape(), gate.shape());
  PackedWeights joined = gate;
  joined.up_ = up.weights_;
  joined.shape_.rows *= 2;
  return joined;
}

PackedWeights borrow(const View& weights, const PackOptions& options,
                     std::shared_ptr<const void> owner) {
  check_packable("borrow", weights, options.gated);
  if (!is_blocks(weights.format) && !is_float(weights.format)) {
    fail("borrow: weights of ", weights.format,
         " must be packed; only ggml's types and floats are multiplied where they lie");
  }
  if (weights.strides.column != 1 && !has_no_values(weights.shape)) {
    fail("borrow: weights need a column stride of 1, not ", weights.strides.column);
  }
  // Nothing bounds the stride of a dimension that is never stepped along.
  View rows = weights;
  if (rows.shape.matrices <= 1) rows.strides.matrix = 0;
  if (rows.shape.rows <= 1) rows.strides.row = 0;
  return PackedWeights(std::make_shared<Weights>(rows, options.gated, std::move(owner)));
}

PackedWeights pack(const View& weights, const PackOptions& options, const Context& context) {
  check_packable(pack_op, weights, options.gated);
  const Team team(pack_op, context);
  auto packed = allocate(weights, weights.shape, options, team);
  pack_matrices(team, weights, 0, *packed);
  return seal(team, std::move(packed));
}

PackedWeights pack(std::int64_t count, const std::function<View(std::int64_t)>& matrix,
                   const PackOptions& options, const Context& context) {
  const Team team(pack_op, context);
  std::shared_ptr<Weights> packed;
  for_each_matrix(pack_op, count, matrix, options.gated,
                  [&](Index index, const View& view, const Shape& shape) {
                    if (index == 0) packed = allocate(view, shape, options, team);
                    pack_matrices(team, view, index, *packed);
                  });
  return seal(team, std::move(packed));
}

}  // namespace tilefold
