#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

struct IndexedCase {
  Pairing pairing = precise_mxfp4;
  std::int64_t tokens = 7;
  std::int64_t top_k = 3;
  std::int64_t n = 70;
  ActivationKind activation = ActivationKind::none;
  Format out = Format::float32;
  Layout layout = Layout::contiguous;
};

/// Compares each slot with a `grouped_matmul` of its row alone.
void check_indexed(const IndexedCase& spec) {
  constexpr std::int64_t experts = 5;
  constexpr std::int64_t k = 96;
  Random random(spec.tokens);
  const Operand& a_type = spec.pairing.a;
  const Operand& w_type = spec.pairing.w;
  const Array a(
      random_tensor(random, a_type.format, {spec.tokens, k}, Texture::mixed, a_type.group),
      spec.layout);
  const PackedWeights w = pack(
      random_tensor(random, w_type.format, {experts, spec.n, k}, Texture::mixed, w_type.group));
  const Tensor bias = random_tensor(random, Format::float32, {experts, spec.n}, Texture::normal);
  const MatmulOptions options = {
      .input_format = spec.pairing.input, .bias = bias.view(), .activation = spec.activation};
  std::vector<std::int32_t> ids(spec.tokens * spec.top_k);
  for (std::int32_t& id : ids) id = std::int32_t(random.between(-1, experts));
  const Shape shape = {std::ssize(ids), is_gated(spec.activation) ? spec.n / 2 : spec.n};

  on_every_isa([&](Context context) {
    Tensor expected(spec.out, shape);
    for (std::int64_t slot = 0; slot < shape.rows; ++slot) {
      if (ids[slot] == -1 || ids[slot] == experts) continue;
      const std::array<std::int64_t, 2> pair = {ids[slot], 1};
      grouped_matmul(a.view().rows(slot / spec.top_k, 1), w, Groups::pairs(pair),
                     expected.view().rows(slot, 1), options, context);
    }
    const Array out(spec.out, shape, 0, spec.layout);
    context.threads = 3;
    std::vector<std::byte> workspace(indexed_workspace_size(a, w, out, options, context), poison);
    context.workspace = workspace;
    indexed_matmul(a, w, ids, out, options, context);
    EXPECT_TRUE(same(expected, out)) << to_string(a_type.format) << " " << to_string(w_type.format);
    EXPECT_TRUE(out.gaps_untouched());
  });
}

TEST(IndexedMatmul, EqualsGroupedMatmulInEveryWayOfSumming) {
  for (const Pairing& pairing : main_pairings()) check_indexed({.pairing = pairing});
}

TEST(IndexedMatmul, RowsServeAnyNumberOfSlots) {
  for (const std::int64_t tokens : {0, 1, 90}) {
    for (const std::int64_t top_k : {0, 1, 4}) check_indexed({.tokens = tokens, .top_k = top_k});
  }
}

TEST(IndexedMatmul, EveryOutputTypeAndLayout) {
  for (const Format out : float_formats) {
    for (const Layout layout : all_layouts)
      check_indexed({.activation = ActivationKind::swiglu, .out = out, .layout = layout});
  }
}

TEST(IndexedMatmul, RefusesBadInputAndWritesNothing) {
  const Tensor a(Format::float32, {2, 32});
  const PackedWeights w = pack(Tensor(Format::mxfp4, {3, 8, 32}));
  const auto refuses = [&](const std::vector<std::int32_t>& ids, const Array& out,
                           const std::string& cause, const MatmulOptions& options = {}) {
    try {
      indexed_matmul(a, w, ids, out, options);
      ADD_FAILURE() << "accepted, though " << cause;
    } catch (const Error& error) {
      EXPECT_NE(std::string(error.what()).find(cause), std::string::npos) << error.what();
    }
    EXPECT_TRUE(out.untouched());
  };
  const Array out(Format::float32, {4, 8});
  const Tensor residual(Format::float32, {4, 8});
  refuses({0, 1, 4, 2}, out, "token 1 has the expert id 4");
  refuses({0, 1, 2}, out, "there are 3 ids");
  refuses({0, 1, 2}, Array(Format::float32, {3, 8}), "no multiple of the 2");
  refuses({0, 1, 2, 0}, Array(Format::float32, {4, 9}), "out");
  refuses({0, 1, 2, 0}, Array(Format::int8, {4, 8}), "out");
  refuses({0, 1, 2, 0}, out, "no residual", {.residual = residual.view()});
}

}  // namespace
}  // namespace tilefold::test
