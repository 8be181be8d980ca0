#include "cpu/operation.hpp"

namespace tilefold::detail {

Operation::Operation(const Team& team, const Source& its_a, Index rows,
                     const PackedWeights& weights, const MutableView& its_out,
                     const MatmulOptions& its_options)
    : a(its_a),
      w(&weights.internals()),
      up(weights.up_internals()),
      gated(weights.gated()),
      mostly_folded(w->mostly_folded && (up == nullptr || up->mostly_folded)),
      all_folded(w->all_folded && (up == nullptr || up->all_folded)),
      has_corrections(w->has_corrections || (up != nullptr && up->has_corrections)),
      out(its_out),
      options(&its_options),
      size{rows, weights.shape().rows, w->shape.columns},
      deferred(out.format != Format::int32 &&
               (!team.tuning().early_write_out ||
                (is_gated(options->activation.kind) && gated == Gated::none))) {
  choose(team);
}

void Operation::choose(const Team& team) {
  path = {a.view.format, a.view.group, options->input_format, w->format, w->group};
  kernel = choose_kernel(team.kernels(), path, *w, size.m);
  size.weights = w->format;
  blocking = plan_blocks(size, team.hardware(kernel.shape));
}

std::optional<Operation> Operation::up_apart(const Team& team) const {
  if (up == nullptr ||
      (up->format == w->format && up->group == w->group && up->is_in_rows() == w->is_in_rows()))
    return std::nullopt;
  Operation other = *this;
  other.w = up;
  other.choose(team);
  other.blocking.block_rows = blocking.block_rows;
  other.blocking.batch_panels = blocking.batch_panels;
  other.blocking.batch_rows = blocking.batch_rows;
  if (!other.path.converts_like(path) || !other.path.on_integers() ||
      (other.path.engine == Engine::scaled) != (path.engine == Engine::scaled)) {
    other.a.encoded = nullptr;
  }
  return other;
}

Grid Operation::grid(const Team& team, Index rows, Index k, Index panels) const {
  const MatmulSize work = {size.m, panels * panel_width, up == nullptr ? k : 2 * k, size.weights};
  return plan_grid(work, rows, blocking, team.hardware(kernel.shape));
}

}  // namespace tilefold::detail
