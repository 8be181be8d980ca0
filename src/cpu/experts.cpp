#include "cpu/experts.hpp"

#include <algorithm>
#include <numeric>

#include "formats/access.hpp"

namespace tilefold::detail {
namespace {

MatmulOptions options_of(const ExpertsOptions& layer, const std::optional<View>& bias,
                         Activation activation) {
  return {layer.input_format, layer.scale_rule, bias, activation};
}

}  // namespace

MutableView take_floats(Arena& arena, Index rows, Index columns, const Tuning& tuning) {
  const Index stride = bank_aware_stride(columns, tuning);
  MutableView view(arena.take<float>(rows * stride), {rows, columns});
  view.strides.row = stride;
  return view;
}

SortedSlots::SortedSlots(Arena& arena, Index experts, Index slots)
    : experts_(experts),
      ends_(arena.take<Index>(experts)),
      token_of_row_(arena.take<Index>(slots)),
      row_of_slot_(arena.take<Index>(slots)) {}

void SortedSlots::sort(const Routing& routing) {
  const auto is_used = [this](Index id) { return id >= 0 && id < experts_; };
  std::fill_n(ends_, experts_, 0);
  for (const Index id : routing.ids) {
    if (is_used(id)) ++ends_[id];
  }
  std::exclusive_scan(ends_, ends_ + experts_, ends_, Index{0});
  for (Index slot = 0; slot < std::ssize(routing.ids); ++slot) {
    const Index id = routing.ids[slot];
    row_of_slot_[slot] = is_used(id) ? ends_[id]++ : skipped;
    if (is_used(id)) token_of_row_[row_of_slot_[slot]] = slot / routing.top_k;
  }
}

ExpertRows::ExpertRows(Arena& arena, const Team& team, const Experts& layer, const Source& x,
                       Index rows, const std::optional<MutableView>& results, Arena* plans)
    : layer_(layer),
      gate_up_options_(
          options_of(layer.options(), layer.options().gate_up_bias, layer.options().activation)),
      down_options_(options_of(layer.options(), layer.options().down_bias, {})),
      hidden_(take_floats(arena, rows, layer.intermediate_size(), team.tuning())),
      results_(results ? *results : take_floats(arena, rows, layer.hidden_size(), team.tuning())),
      gate_up_(plans != nullptr ? *plans : arena, team,
               Operation(team, x, rows, layer.gate_up(), hidden_, gate_up_options_),
               layer.expert_count(), &arena),
      down_(plans != nullptr ? *plans : arena, team,
            Operation(team, {hidden_, x.scale_rule}, rows, layer.down(), results_, down_options_),
            layer.expert_count(), &arena) {}

void ExpertRows::run(std::span<const Index> ends, Index first_row) {
  const auto multiply = [&](Job& job, Index k) {
    job.clear();
    for (Index expert = 0, first = first_row; expert < std::ssize(ends); first = ends[expert++]) {
      if (first < ends[expert]) job.add({0, expert, expert, 0, {first, ends[expert]}, {0, k}});
    }
    job.run();
  };
  multiply(gate_up_, layer_.hidden_size());
  multiply(down_, layer_.intermediate_size());
}

WeightedInputs::WeightedInputs(Arena& arena, Index slots, Index hidden_size)
    : tokens_(arena.take<float>(slots * hidden_size), {slots, hidden_size}),
      ones_(arena.take<float>(slots)) {}

Routing WeightedInputs::fill(const Team& team, const View& x, const Routing& routing) const {
  const Index columns = x.shape.columns;
  team.run_rows("weigh", tokens_.shape.rows, conversion_cycles(columns), [&](Index, Range slots) {
    for (Index slot = slots.begin; slot < slots.end; ++slot) {
      float* row = static_cast<float*>(tokens_.data) + slot * columns;
      load_floats(team.kernels(), x, slot / routing.top_k, row);
      for (float& value : std::span(row, columns)) value *= routing.weights[slot];
      ones_[slot] = 1;
    }
  });
  return {routing.ids, {ones_, routing.ids.size()}, routing.top_k};
}

WeightedSum::WeightedSum(Arena& arena, const Team& team, Index hidden_size)
    : team_(team), memory_(arena, team.workers(), padded(hidden_size) * Index{sizeof(float)}) {}

void WeightedSum::run(const View& results, const Index* row_of_slot, const Routing& routing,
                      const MutableView& out) const {
  const Kernels& kernels = team_.kernels();
  const auto add_up = [&](Index token, Range columns, float* total) {
    std::fill_n(total, padded(columns.size()), 0.0F);
    for (Index slot = token * routing.top_k; slot < (token + 1) * routing.top_k; ++slot) {
      if (row_of_slot[slot] == SortedSlots::skipped) continue;
      const auto* result = reinterpret_cast<const float*>(
          element_address(results, row_of_slot[slot], columns.begin));
      kernels.row.add_scaled(total, result, routing.weights[slot], columns.size());
    }
    store_floats(kernels, total, out.columns(columns.begin, columns.size()), token);
  };
  // Workers share the rows in pieces, since there may be only one.
  constexpr Index piece = 64;
  const Range row = {0, out.shape.columns};
  const Index per_row = divide_up(row.size(), piece);
  const Range pieces = {0, out.shape.rows * per_row};
  if (pieces.empty()) return;
  const double cycles = double(pieces.size() * piece) * double(routing.top_k + 1) / 4;
  const Index workers = std::min(team_.workers_for(cycles), pieces.size());
  team_.run(workers, [&](Index worker) {
    auto* total = memory_.of(worker).take<float>(padded(row.size()));
    const Range share = pieces.share(worker, workers);
    const Range tokens = {share.begin / per_row, divide_up(share.end, per_row)};
    team_.traced("sum", worker, 0, tokens, {}, [&] {
      for (Index token = tokens.begin, first = token * per_row; token < tokens.end;
           ++token, first += per_row)
        add_up(token, row.intersect({(share.begin - first) * piece, (share.end - first) * piece}),
               total);
    });
  });
}

}  // namespace tilefold::detail
