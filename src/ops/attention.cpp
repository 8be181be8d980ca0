#include "tilefold/attention.hpp"

#include <cmath>
#include <limits>

#include "cpu/attention/job.hpp"
#include "ops/batch_memory.hpp"

namespace tilefold {
namespace {

using namespace detail;

constexpr const char* attention_op = "attention";
/// The total of the weights has 32 bits above its point, and the kernels count keys in 32 bits.
constexpr Index max_keys = std::numeric_limits<std::int32_t>::max();

/// Keys and values may be blocks, like weights.
Argument input_argument(const char* name) {
  return {attention_op, name, name == std::string_view("key") || name == std::string_view("value")};
}

void check_sequence_shapes(const AttentionSequence& sequence, const AttentionSequence& first) {
  const auto check = [](const char* name, const View& view) {
    const Argument argument = input_argument(name);
    check_layout(argument, view);
    if (!argument.is_weights) check_floats(argument, view);
    if (!is_cache_format(view.format)) {
      argument.refuse(
          " must be float32, bfloat16, float16, q8_0, q4_0, q4_1, q5_0, q5_1 or iq4_nl, not ",
          view.format);
    }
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

template <typename Visit>
void for_each_head_option(const AttentionOptions& options, const Visit& visit) {
  if (options.sinks) visit("sinks", *options.sinks);
  if (options.slopes) visit("slopes", *options.slopes);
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
  for_each_head_option(options, [](const char* name, const View& view) {
    check_input({attention_op, name}, view);
    check_floats({attention_op, name}, view);
  });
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

void check_batch_memory(std::span<const AttentionSequence> batch, const AttentionOptions& options) {
  const Outputs outputs(attention_op, [batch](const auto& visit) {
    for (const AttentionSequence& sequence : batch) visit("out", sequence.out);
  });
  for (const AttentionSequence& sequence : batch) {
    for_each_input(sequence, [&](const char* name, const View& view) {
      check_input(input_argument(name), view);
      outputs.check_unwritten(name, view);
    });
  }
  for_each_head_option(options, [&](const char* name, const View& view) {
    check_same_shape({attention_op, name}, view.shape, {batch[0].query.shape.matrices});
    outputs.check_unwritten(name, view);
  });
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
