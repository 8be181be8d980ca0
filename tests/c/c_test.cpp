// Each function of the C interface gives the bits of its C++ operator.
#include <thread>

#include "tests/ops/common.hpp"
#include "tilefold/tilefold.h"

namespace tilefold::test {
namespace {

constexpr std::int64_t experts = 3;
constexpr std::int64_t m = 6;
constexpr std::int64_t n = 70;
constexpr std::int64_t k = 96;

tilefold_input input(const View& view) {
  return {traits(view.format).name,
          view.shape.rank == 3 ? view.shape.matrices : 0,
          view.shape.rows,
          view.shape.columns,
          view.data,
          view.strides.row,
          view.scales,
          view.group,
          view.extras};
}

tilefold_output output(const MutableView& view) {
  return {traits(view.format).name, view.shape.rows, view.shape.columns, view.data,
          view.strides.row,         view.scales,     view.group};
}

using Handle = std::unique_ptr<tilefold_weights, decltype(&tilefold_free_weights)>;

Handle packed(const View& weights, const char* gated = nullptr) {
  const tilefold_input view = input(weights);
  tilefold_weights* result = nullptr;
  EXPECT_EQ(tilefold_pack(&view, gated, 2, &result), TILEFOLD_OK) << tilefold_last_error();
  return {result, tilefold_free_weights};
}

class C : public ::testing::Test {
 protected:
  Tensor floats(const Shape& shape) {
    return random_tensor(random, Format::float32, shape, Texture::normal);
  }

  Random random{1};
  const Array x{floats({m, k}), Layout::padded};
  const tilefold_input a = input(x);
  const Tensor w = random_tensor(random, Format::int8, {experts, n, k}, Texture::normal, 32);
};

TEST_F(C, MatmulWithEveryOption) {
  const Tensor bias = floats({1, n});
  const Tensor residual = floats({m, n / 2});
  const tilefold_input c_bias = input(bias);
  const tilefold_input c_residual = input(residual);
  const tilefold_matmul_options options = {
      "per_token", &c_bias, {"swiglu_clamped", 1.5F, 2, 0}, &c_residual, 3};
  for (const Format format : {Format::bfloat16, Format::mxfp4}) {
    Tensor expected(format, {m, n / 2});
    matmul(x, pack(w.view().matrix(1), {Gated::interleaved}), expected,
           {.input_format = InputFormat::per_token,
            .bias = bias.view(),
            .activation = {ActivationKind::swiglu_clamped, 1.5F, 2, 0},
            .residual = residual.view()});
    const Array got(format, expected.shape());
    const tilefold_output out = output(got);
    ASSERT_EQ(tilefold_matmul(&a, packed(w.view().matrix(1), "interleaved").get(), &out, &options),
              TILEFOLD_OK);
    EXPECT_TRUE(same(expected, got));
  }
}

TEST_F(C, GroupedMatmul) {
  const std::array<std::int64_t, experts> counts = {2, 0, 3};
  Tensor expected(Format::float32, {m, n});
  grouped_matmul(x, pack(w), Groups::counts(counts), expected);
  const Array got(Format::float32, expected.shape(), 0, Layout::padded);
  const tilefold_output out = output(got);
  ASSERT_EQ(tilefold_grouped_matmul(&a, packed(w).get(), counts.data(), experts, &out, nullptr),
            TILEFOLD_OK);
  EXPECT_TRUE(same(expected, got));
  EXPECT_TRUE(got.gaps_untouched());
}

TEST_F(C, WeightsWithZeroPointsOrGlobalScales) {
  const std::array<std::int64_t, experts> counts = {2, 1, 3};
  const Tensor rows = floats({m, 128});
  const tilefold_input c_rows = input(rows);
  for (const Format format :
       {Format::nvfp4, Format::ggml_nvfp4, Format::int4, Format::uint4, Format::fp8_e4m3}) {
    const Tensor its = random_tensor(random, format, {experts, n, 128}, Texture::normal,
                                     is_grouped(format) ? 64 : 0);
    Tensor expected(Format::float32, {m, n});
    grouped_matmul(rows, pack(its), Groups::counts(counts), expected);
    const Array got(Format::float32, expected.shape());
    const tilefold_output out = output(got);
    ASSERT_EQ(
        tilefold_grouped_matmul(&c_rows, packed(its).get(), counts.data(), experts, &out, nullptr),
        TILEFOLD_OK);
    EXPECT_TRUE(same(expected, got)) << to_string(format);
  }
}

TEST_F(C, BorrowedWeightsStayInTheCallersMemory) {
  Tensor its = random_tensor(random, Format::iq3_s, {n, 256}, Texture::normal);
  const tilefold_input c_weights = input(its);
  tilefold_weights* borrowed = nullptr;
  ASSERT_EQ(tilefold_borrow(&c_weights, nullptr, &borrowed), TILEFOLD_OK);
  std::fill_n(static_cast<std::byte*>(its.view().data), 110, std::byte{});
  const Tensor rows = floats({m, 256});
  Tensor expected(Format::float32, {m, n});
  matmul(rows, pack(its), expected);
  const tilefold_input c_rows = input(rows);
  const Array got(Format::float32, expected.shape());
  const tilefold_output out = output(got);
  EXPECT_EQ(tilefold_matmul(&c_rows, borrowed, &out, nullptr), TILEFOLD_OK);
  EXPECT_TRUE(same(expected, got));
  tilefold_free_weights(borrowed);
}

TEST_F(C, IndexedMatmul) {
  const std::array<std::int32_t, 2 * m> ids = {2, 0, 1, -1, 0, 0, 2, 1, 1, 2, 0, 1};
  Tensor expected(Format::float32, {2 * m, n});
  indexed_matmul(x, pack(w), ids, expected);
  const Array got(Format::float32, expected.shape());
  const tilefold_output out = output(got);
  ASSERT_EQ(tilefold_indexed_matmul(&a, packed(w).get(), ids.data(), &out, nullptr), TILEFOLD_OK);
  EXPECT_TRUE(same(expected, got));
}

TEST_F(C, ExpertsOutliveTheirWeightsAndBiases) {
  const std::array<std::int32_t, m> ids = {2, 0, 1, -1, 0, 0};
  const std::array<float, m> weights = {1, 0.5F, 2, 1, -1, 0.25F};
  Tensor expected(Format::float32, {m, k});
  tilefold_experts* layer = nullptr;
  {
    const Tensor down = random_tensor(random, Format::mxfp4, {experts, k, n / 2}, Texture::normal);
    const Tensor first_bias = floats({experts, n});
    const Tensor second_bias = floats({experts, k});
    Experts(pack(w, {Gated::halves}), pack(down),
            {ActivationKind::swiglu_clamped, first_bias.view(), second_bias.view()})(
        x, {ids, weights, 1}, expected);
    const tilefold_input first = input(first_bias);
    const tilefold_input second = input(second_bias);
    const tilefold_experts_options options = {
        nullptr, {"swiglu_clamped", 0, 0, 0}, &first, &second};
    ASSERT_EQ(
        tilefold_make_experts(packed(w, "halves").get(), packed(down).get(), &options, &layer),
        TILEFOLD_OK);
  }
  const Array got(Format::float32, expected.shape());
  const tilefold_output out = output(got);
  EXPECT_EQ(tilefold_run_experts(layer, &a, ids.data(), weights.data(), 1, &out, 2), TILEFOLD_OK);
  EXPECT_TRUE(same(expected, got));
  tilefold_free_experts(layer);
}

TEST_F(C, BadInputIsAStatusAndAMessageForThatThread) {
  const Array got(Format::float32, {m, n});
  const tilefold_output out = output(got);
  const Handle stack = packed(w);
  const auto expect_refused = [](tilefold_status status, const std::string& cause) {
    EXPECT_EQ(status, TILEFOLD_BAD_INPUT);
    EXPECT_NE(std::string(tilefold_last_error()).find(cause), std::string::npos)
        << tilefold_last_error();
  };
  expect_refused(tilefold_matmul(nullptr, stack.get(), &out, nullptr), "a is null");
  expect_refused(tilefold_matmul(&a, nullptr, &out, nullptr), "w is null");
  expect_refused(tilefold_matmul(&a, stack.get(), &out, nullptr), "w must be one matrix");
  expect_refused(tilefold_indexed_matmul(&a, stack.get(), nullptr, &out, nullptr), "ids is null");
  expect_refused(tilefold_indexed_matmul(&a, stack.get(), nullptr, nullptr, nullptr),
                 "out is null");
  expect_refused(tilefold_grouped_matmul(&a, stack.get(), nullptr, -1, &out, nullptr),
                 "counts cannot be");
  expect_refused(tilefold_pack(&a, nullptr, 0, nullptr), "result is null");
  tilefold_input unknown = a;
  unknown.format = "q9";
  tilefold_weights* result = stack.get();
  expect_refused(tilefold_pack(&unknown, nullptr, 0, &result), "q9");
  EXPECT_EQ(result, nullptr);
  EXPECT_TRUE(got.untouched());
  std::thread([] { EXPECT_STREQ(tilefold_last_error(), ""); }).join();
}

TEST_F(C, Version) { EXPECT_EQ(tilefold_version(), version()); }

}  // namespace
}  // namespace tilefold::test
