// Takes the input as the bytes of weights in any of ggml's types or floats, as a mapped file gives
// them, and multiplies them where they lie, against a guard page. Any bytes are valid weights, so
// nothing may be refused, and every result must agree with the reference.
#include "fuzz/fuzz.hpp"
#include "reference/matmul.hpp"
#include "reference/quantize.hpp"
#include "tests/support/array.hpp"
#include "tests/support/data.hpp"
#include "tests/support/executors.hpp"
#include "tilefold/tilefold.hpp"

namespace tilefold::fuzz {
namespace {

Format borrowable_format(Choices& choose) {
  std::vector<Format> all;
  for (const Format format : formats()) {
    if (is_blocks(format) || is_float(format)) all.push_back(format);
  }
  return all[choose.below(std::ssize(all))];
}

/// Ordinary weights, among which `bytes` are written in runs. Bytes alone would put an Inf or a NaN
/// in most rows, and those would hide every other fault.
Tensor weights_with(Bytes bytes, test::Random& random, Format format, const Shape& shape) {
  Tensor weights = test::random_tensor(random, format, shape, test::Texture::close_scales);
  const std::int64_t size = shape.matrices * weights.view().strides.matrix * element_size(format);
  std::int64_t at = 0;
  for (const std::byte byte : bytes) {
    if (size == 0) break;
    at = random.one_in(16) ? random.between(0, size - 1) : (at + 1) % size;
    static_cast<std::byte*>(weights.view().data)[at] = byte;
  }
  return weights;
}

}  // namespace

void borrowed(Bytes input) {
  using test::Layout;
  Choices choose(input);
  test::Random random(choose.seed());
  const Format format = borrowable_format(choose);
  const std::int64_t block = traits(format).block_values;
  const std::int64_t k = (choose.below(200) * 3 + block - 1) / block * block;
  const std::int64_t n = choose.below(70);
  const std::int64_t m = choose.below(choose.one_in(4) ? 36 : 6);
  const std::int64_t experts = 1 + choose.below(2);
  const Layout layout =
      choose.among({Layout::contiguous, Layout::padded, Layout::unaligned, Layout::upside_down});
  const test::Texture texture = choose.up_to(test::Texture::hostile);
  const MatmulOptions options = {choose.one_in(4) ? choose.up_to(InputFormat::mxfp8_e5m2)
                                                  : InputFormat::precise};
  test::TestExecutor executor(int(1 + choose.below(4)), test::Order::reversed);
  const Context context = {.executor = &executor, .isa = choose.isa()};
  const std::int64_t expert = choose.below(experts);
  const bool indexed = choose.one_in(2);

  const test::Array w(weights_with(choose.rest(), random, format, {experts, n, k}), layout);
  const View matrix = w.view().matrix(expert);
  const Tensor a = test::random_tensor(random, Format::float32, {m, k}, texture);
  const test::Array out(Format::float32, {m, n});
  const auto run = [&] {
    if (indexed) {
      const std::vector<std::int32_t> ids(m, std::int32_t(expert));
      indexed_matmul(a, borrow(w), ids, out, options, context);
    } else {
      matmul(a, borrow(matrix), out, options, context);
    }
    if (!is_blocks(format)) return;
    require_match(
        reference::mismatch(reference::dequantize(matrix).view(), dequantize(matrix, context)));
  };
  require(succeeds(run), "that any bytes are weights");
  require_match(reference::mismatch(reference::matmul(a, matrix, options), out));
}

}  // namespace tilefold::fuzz
