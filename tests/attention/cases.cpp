#include "tests/attention/cases.hpp"

#include <cmath>
#include <limits>
#include <vector>

#include "reference/attention.hpp"
#include "reference/codecs.hpp"
#include "reference/elements.hpp"

namespace tilefold::test {
namespace {

using std::int64_t;

constexpr double infinity = std::numeric_limits<double>::infinity();

Format any_float(Random& random) {
  return random.pick({Format::float32, Format::bfloat16, Format::float16});
}

Layout any_layout(Random& random) {
  return random.one_in(2) ? Layout::padded : random.pick(all_layouts);
}

Array random_floats(Random& random, const Shape& shape) {
  const Format format = any_float(random);
  const Texture texture = random.pick({Texture::normal, Texture::student, Texture::zero_blocks});
  const Tensor values = random_tensor(random, format, shape, texture);
  return Array(values, any_layout(random));
}

Array random_cache(Random& random, const Shape& shape) {
  using enum Format;
  if (shape.columns % 32 != 0 || random.one_in(2)) return random_floats(random, shape);
  const Format format = random.pick({q8_0, q4_0, q4_1, q5_0, q5_1, iq4_nl});
  const Tensor blocks = random_tensor(random, format, shape, Texture::close_scales);
  return Array(blocks, random.pick({Layout::contiguous, Layout::padded, Layout::unaligned,
                                    Layout::upside_down}));
}

/// Calls `set(row, key, visible)` with padding on both sides, a hole, and scattered hidden keys.
template <typename Set>
void draw_pattern(Random& random, const Shape& shape, const Set& set) {
  const int64_t keys = shape.columns;
  const int64_t first = random.one_in(2) ? random.between(0, keys / 2) : 0;
  const int64_t end = random.one_in(2) ? random.between(first, keys) : keys;
  const bool holes = random.one_in(2);
  const bool scattered = random.one_in(3);
  for (int64_t row = 0; row < reference::row_count(shape); ++row) {
    const int64_t hole = holes ? random.between(0, keys) : keys;
    const int64_t hole_end = hole + random.between(0, 150);
    const bool blind = random.one_in(16);
    for (int64_t key = 0; key < keys; ++key) {
      const bool hidden = blind || key < first || key >= end || (key >= hole && key < hole_end) ||
                          (scattered && (key % 7 == 3 || random.one_in(3)));
      set(row, key, !hidden);
    }
  }
}

}  // namespace

std::vector<std::uint32_t> codes_of(const View& view) {
  std::vector<std::uint32_t> codes;
  for (int64_t row = 0; row < reference::row_count(view.shape); ++row) {
    for (int64_t i = 0; i < view.shape.columns; ++i) {
      codes.push_back(reference::code_at(view, row, i));
    }
  }
  return codes;
}

AttentionCase::AttentionCase(Random& random, const AttentionSizes& sizes)
    : query(random_floats(random, {sizes.key_heads * sizes.group, sizes.queries, sizes.width})),
      key(random_cache(random, {sizes.key_heads, sizes.keys, sizes.width})),
      value(random_cache(random, {sizes.key_heads, sizes.keys, sizes.value_width})),
      out(Format::float32, {}) {
  const int64_t heads = sizes.key_heads * sizes.group;
  const Format format = random.one_in(2) ? Format::float32 : any_float(random);
  out = Array(format, {heads, sizes.queries, sizes.value_width}, 0, any_layout(random));
  if (random.one_in(3)) {
    const int64_t rows = random.between(1, 2 * sizes.keys + 1);
    key = random_cache(random, {sizes.key_heads, rows, sizes.width});
    value = random_cache(random, {sizes.key_heads, rows, sizes.value_width});
    for (std::int32_t& row : cache_rows.emplace(sizes.keys)) row = int(random.between(0, rows - 1));
  }
  if (random.one_in(2)) options.scale = random.pick({0.01F, 0.3F, 5.0F, -0.25F});
  options.causal = random.one_in(2);
  if (options.causal && random.one_in(2)) options.window = random.between(1, sizes.keys + 1);
  if (random.one_in(4)) options.soft_cap = random.pick({0.5F, 30.0F});
  if (random.one_in(3)) options.sinks = sinks.emplace(random_floats(random, {heads}));
  if (random.one_in(4)) options.slopes = slopes.emplace(random_floats(random, {heads}));

  const auto mask_shape = [&] {
    return Shape{random.one_in(3) ? heads : 1, sizes.queries, sizes.keys};
  };
  if (random.one_in(2)) {
    const Shape shape = mask_shape();
    const MutableView view = mask.emplace(Format::int8, shape, 0, any_layout(random));
    draw_pattern(random, shape, [&](int64_t row, int64_t column, bool visible) {
      reference::set_code(view, row, column, visible ? random.pick({1, 1, 128, 255}) : 0);
    });
  }
  if (random.one_in(2)) {
    const Shape shape = mask_shape();
    const Format its_format = any_float(random);
    const MutableView view = bias.emplace(its_format, shape, 0, any_layout(random));
    const double hiding = random.one_in(2) ? -infinity : -reference::largest(its_format);
    const double spread = random.pick({0, 0, 1, 40});
    draw_pattern(random, shape, [&](int64_t row, int64_t column, bool visible) {
      const double shown = spread == 0 ? 0 : spread * random.normal();
      reference::set_element(view, row, column, visible ? shown : hiding);
    });
  }
  if (random.one_in(2)) spoil_unseen_keys(random);
}

void AttentionCase::spoil_unseen_keys(Random& random) {
  const AttentionSequence all = sequence();
  std::vector<bool> seen(all.key.shape.rows);
  for (int64_t head = 0; head < all.query.shape.matrices; ++head) {
    for (int64_t row = 0; row < all.query.shape.rows; ++row) {
      for (const auto& each : reference::visible_keys(all, options, head, row)) {
        seen[each.index] = true;
      }
    }
  }
  for (const MutableView& view : {key.view(), value.view()}) {
    for (int64_t row = 0; row < reference::row_count(view.shape); ++row) {
      if (seen[row % view.shape.rows]) continue;
      if (is_blocks(view.format)) {
        // The high byte of the first scale.
        reference::set_code(view, row, 1, random.pick({0x7c, 0xfe, 0x7b}));
        continue;
      }
      const double junk = random.pick({infinity, -infinity, std::nan(""), 6e4});
      reference::set_element(view, row, random.between(0, view.shape.columns - 1), junk);
    }
  }
}

AttentionSequence AttentionCase::sequence() const {
  AttentionSequence result = {query, key, value, out};
  if (mask) {
    result.mask = {mask->view().data, mask->view().strides};
    if (mask->view().shape.matrices == 1) result.mask.strides.matrix = 0;
  }
  if (bias) result.bias = *bias;
  if (cache_rows) result.cache_rows = *cache_rows;
  return result;
}

std::string AttentionCase::compare_alone(int64_t head, int64_t row) const {
  const AttentionSequence all = sequence();
  auto seen = reference::visible_keys(all, options, head, row);
  const int64_t count = std::ssize(seen);
  Random random(head + row);
  for (int64_t i = 1; i < count; ++i) std::swap(seen[i], seen[random.between(0, i)]);
  const auto gather = [&](const View& view) {
    const View matrix = view.matrix(head / (all.query.shape.matrices / view.shape.matrices));
    Tensor rows(Format::float32, {count, view.shape.columns});
    auto* next = static_cast<float*>(rows.view().data);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t k = 0, index = seen[i].index; k < view.shape.columns; ++k) {
        *next++ = float(reference::value_at(matrix, index, k));
      }
    }
    return rows;
  };
  const Tensor keys = gather(all.key);
  const Tensor values = gather(all.value);
  std::vector<float> biases;
  biases.reserve(seen.size());
  for (const auto& each : seen) biases.push_back(float(each.bias));
  Tensor alone(all.out.format, {1, all.out.shape.columns});
  AttentionOptions own = {.scale = options.scale, .soft_cap = options.soft_cap};
  if (options.sinks) own.sinks = options.sinks->columns(head, 1);
  if (options.slopes) own.slopes = options.slopes->columns(head, 1);
  attention({all.query.matrix(head).rows(row, 1),
             keys,
             values,
             alone,
             {},
             View(biases.data(), {1, count})},
            own, {.threads = 1, .isa = Isa::portable});

  for (int64_t i = 0; i < all.out.shape.columns; ++i) {
    const View got = all.out.matrix(head);
    if (reference::code_at(got, row, i) == reference::code_at(alone, 0, i)) continue;
    return "head " + std::to_string(head) + ", query " + std::to_string(row) + ", column " +
           std::to_string(i) + " has other bits alone";
  }
  return "";
}

}  // namespace tilefold::test
