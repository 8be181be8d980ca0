#include "tilefold/attention.hpp"

#include <cmath>
#include <limits>

#include "cpu/attention/job.hpp"
#include "ops/check.hpp"

namespace tilefold {
namespace {

using namespace detail;

constexpr const char* attention_op = "attention";
/// The total of the weights has 32 bits above its point, and the kernels count keys in 32 bits.
constexpr Index max_keys = std::numeric_limits<std::int32_t>::max();

void check_sequence_shapes(const AttentionSequence& sequence, const AttentionSequence& first) {
  const auto check = [](const char* name, const View& view) {
    check_layout({attention_op, name}, view);
    check_floats({attention_op, name}, view);
    return view.shape;
  };
  const Shape query = check("query", sequence.query);
  const Shape key = check("key", sequence.key);
  const Shape value = check("value", sequence.value);
  const Shape out = check("out", sequence.out);
  if (key.matrices == 0 || query.matrices == 0 || query.matrices % key.matrices != 0) {
    fail(attention_op, ": query has ", query.matrices, " heads, which is no multiple of the ",
         key.matrices, " of key");
  }
  for (const Index width : {query.columns, value.columns}) {
    if (width < 1 || width > max_float_width) {
      fail(attention_op, ": a head has ", width, " columns, not 1 to ", max_float_width);
    }
  }
  const Index keys = sequence.key_count();
  if (keys > max_keys) fail(attention_op, ": there are ", keys, " keys, over ", max_keys);
  check_same_shape({attention_op, "key"}, key, {key.matrices, key.rows, query.columns});
  check_same_shape({attention_op, "value"}, value, {key.matrices, key.rows, value.columns});
  check_same_shape({attention_op, "out"}, out, {query.matrices, query.rows, value.columns});
  if (sequence.bias) {
    const Shape bias = check("bias", *sequence.bias);
    check_same_shape({attention_op, "bias"}, bias,
                     {bias.matrices == 1 ? 1 : query.matrices, query.rows, keys});
  }
  if (query.matrices != first.query.shape.matrices || key.matrices != first.key.shape.matrices ||
      key.columns != first.key.shape.columns || value.columns != first.value.shape.columns) {
    fail(attention_op, ": the sequences of a batch differ in their heads or widths");
  }
}

void check_cache_rows(const AttentionSequence& sequence) {
  for (const Index row : sequence.cache_rows.value_or(std::span<const std::int32_t>())) {
    if (row < 0 || row >= sequence.key.shape.rows) {
      fail(attention_op, ": cache_rows holds ", row, ", but key has ", sequence.key.shape.rows,
           " rows");
    }
  }
}

void check_attention_options(const AttentionOptions& options) {
  if (options.scale && !std::isfinite(*options.scale)) {
    fail(attention_op, ": scale must be finite, not ", *options.scale);
  }
  if (options.soft_cap != 0 && !(options.soft_cap > 0 && std::isnormal(options.soft_cap))) {
    fail(attention_op, ": soft_cap must be 0 or a positive normal number, not ", options.soft_cap);
  }
  if (options.window < 0) fail(attention_op, ": window is negative: ", options.window);
  if (options.window > 0 && !options.causal) fail(attention_op, ": a window needs causal");
  if (options.sinks) {
    check_input({attention_op, "sinks"}, *options.sinks);
    check_floats({attention_op, "sinks"}, *options.sinks);
  }
}

/// Calls `visit(name, view)` for all that a sequence reads.
template <typename Visit>
void for_each_input(const AttentionSequence& sequence, const Visit& visit) {
  visit("query", sequence.query);
  visit("key", sequence.key);
  visit("value", sequence.value);
  if (sequence.bias) visit("bias", *sequence.bias);
  if (const auto& rows = sequence.cache_rows)
    visit("cache_rows", View(rows->data(), {std::ssize(*rows)}));
  if (const void* bytes = sequence.mask.data) {
    // As int8 whose one scale per row is never read, and lies in the mask itself.
    const Shape& query = sequence.query.shape;
    View mask(Format::int8, {query.matrices, query.rows, sequence.key_count()}, bytes, bytes);
    mask.strides = sequence.mask.strides;
    mask.scale_strides = {0, 0, 0};
    visit("mask", mask);
  }
}

/// From the lowest byte of a checked view's data to past its highest.
Range address_range(const View& view) {
  const auto base = reinterpret_cast<std::intptr_t>(view.data);
  const Index size = element_size(view.format);
  Range range = {base, base + size};
  for (const auto& [count, stride] : {std::pair(view.shape.matrices, view.strides.matrix),
                                      std::pair(view.shape.rows, view.strides.row),
                                      std::pair(view.shape.columns, view.strides.column)}) {
    if (count == 0) return {base, base};
    (stride < 0 ? range.begin : range.end) += stride * (count - 1) * size;
  }
  return range;
}

/// Views are compared in pairs only if they lie among the outputs, which in a large batch is rare.
void check_batch_memory(std::span<const AttentionSequence> batch, const AttentionOptions& options) {
  Range written = {std::numeric_limits<Index>::max(), std::numeric_limits<Index>::min()};
  const auto check_unwritten = [&](std::size_t outputs, const char* name, const View& view) {
    if (written.intersect(address_range(view)).empty()) return;
    for (const AttentionSequence& each : batch.first(outputs)) {
      check_apart({attention_op, "out"}, each.out, name, view);
    }
  };
  for (std::size_t i = 0; i < batch.size(); ++i) {
    check_output({attention_op, "out"}, batch[i].out);
    check_unwritten(i, "another sequence's out", batch[i].out);
    const Range range = address_range(batch[i].out);
    written = {std::min(written.begin, range.begin), std::max(written.end, range.end)};
  }
  for (const AttentionSequence& sequence : batch) {
    for_each_input(sequence, [&](const char* name, const View& view) {
      check_input({attention_op, name}, view);
      check_unwritten(batch.size(), name, view);
    });
  }
  if (options.sinks) {
    check_same_shape({attention_op, "sinks"}, options.sinks->shape,
                     {batch[0].query.shape.matrices});
    check_unwritten(batch.size(), "sinks", *options.sinks);
  }
}

}  // namespace

void attention(const AttentionSequence& sequence, const AttentionOptions& options,
               const Context& context) {
  attention(std::span(&sequence, 1), options, context);
}

void attention(std::span<const AttentionSequence> batch, const AttentionOptions& options,
               const Context& context) {
  check_attention_options(options);
  Team team(attention_op, context);
  if (batch.empty()) return;
  for (const AttentionSequence& sequence : batch) check_sequence_shapes(sequence, batch[0]);
  check_batch_memory(batch, options);
  for (const AttentionSequence& sequence : batch) check_cache_rows(sequence);
  team.in_workspace([&](Arena& arena) { return AttentionJob(arena, team, batch); }).run(options);
}

std::size_t attention_workspace_size(std::span<const AttentionSequence> batch,
                                     const Context& context) {
  const Team team(attention_op, context);
  if (batch.empty()) return 0;
  for (const AttentionSequence& sequence : batch) check_sequence_shapes(sequence, batch[0]);
  return Team::workspace_size([&](Arena& arena) { return AttentionJob(arena, team, batch); });
}

}  // namespace tilefold
