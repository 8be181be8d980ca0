#include "distributed/token_pool.hpp"

#include "plan/planner.hpp"

namespace tilefold::detail {
namespace {

Index whole_words(Index bytes) { return round_up(bytes, sizeof(Word)); }

/// Tokens travel as the gate and the up would convert them, or as float32 if those two differ.
Path path_of(const Experts& layer) {
  const auto against = [&](const Weights& w) {
    return Path(Format::float32, 0, layer.options().input_format, w.format, w.group);
  };
  const Path gate = against(layer.gate_up().internals());
  const Weights* const up = layer.gate_up().up_internals();
  if (up == nullptr || gate.converts_like(against(*up))) return gate;
  return {Format::float32, 0, InputFormat::precise, Format::float32, 0};
}

}  // namespace

TokenPool::TokenPool(Arena& arena, const Experts& layer, Index tokens)
    : path_(path_of(layer)),
      scale_rule_(layer.options().scale_rule),
      shape_{tokens, layer.hidden_size()},
      scales_offset_(
          whole_words(elements_per_row(path_.a, shape_.columns) * element_size(path_.a))),
      record_bytes_(path_.precise
                        ? EncodedRow::bytes(path_, shape_.columns)
                        : scales_offset_ +
                              whole_words(scales_per_row(path_.a, shape_.columns, path_.a_group) *
                                          scale_size(path_.a))),
      records_(arena.take<std::byte>(tokens * record_bytes_)) {}

MutableView TokenPool::view() const {
  MutableView view(path_.a, shape_, records_, nullptr, path_.a_group);
  view.strides.row = record_bytes_ / element_size(path_.a);
  if (is_quantized(path_.a)) {
    view.scales = records_ + scales_offset_;
    view.scale_strides.row = record_bytes_ / scale_size(path_.a);
  }
  return view;
}

void TokenPool::fill(Team& team, const View& x) const {
  const Index k = shape_.columns;
  const Kernels& kernels = team.kernels();
  const Index scratch = scratch_size<RowReader>(kernels, path_, k, false) +
                        scratch_size<RowCodec>(kernels, k, path_.a);
  const WorkerMemory memory =
      team.in_workspace([&](Arena& arena) { return WorkerMemory(arena, team.workers(), scratch); });
  team.run_rows("encode", x.shape.rows, conversion_cycles(k), [&](Index worker, Range tokens) {
    Arena arena = memory.of(worker);
    RowReader reader(arena, kernels, path_, k, false);
    RowCodec codec(arena, kernels, k, path_.a);
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      if (path_.precise) {
        reader.encode({x}, token, {record(token), path_, k});
      } else {
        codec.write(codec.read(x, token), view(), token, scale_rule_, next_row(x, token));
      }
    }
  });
}

Source TokenPool::source(const Index* row_map) const {
  if (path_.precise)
    return {View(Format::float32, shape_, nullptr), scale_rule_, row_map, records_};
  return {.view = view(), .scale_rule = scale_rule_, .row_map = row_map, .incomplete = true};
}

}  // namespace tilefold::detail
