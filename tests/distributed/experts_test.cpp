#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "distributed/communicator.hpp"
#include "reference/experts.hpp"
#include "support/arithmetic.hpp"
#include "tests/distributed/world.hpp"

namespace tilefold::test {
namespace {

using detail::Range;
using std::int64_t;

struct Spec {
  Format weights = Format::mxfp4;
  InputFormat input = InputFormat::precise;
  int64_t experts = 11;
  int64_t hidden = 71;
  int64_t group = 0;
  /// This rank's experts. By default they are shared out evenly.
  std::optional<Range> own = {};
  bool weigh_inputs = false;
  int64_t inner = 45;
};

/// This rank's tokens, which differ from those of the other ranks.
struct Batch {
  Batch(const Spec& spec, int64_t tokens, int64_t its_top_k, Format format = Format::float32)
      : top_k(its_top_k) {
    Random random(rank() * 100 + tokens);
    x = random_tensor(random, format, {tokens, spec.hidden}, Texture::hostile);
    for (int64_t slot = 0; slot < tokens * top_k; ++slot) {
      ids.push_back(std::int32_t(random.between(-1, spec.experts)));  // both ends skip the slot
      weights.push_back(random.normal());
    }
  }

  Routing routing() const { return {ids, weights, top_k}; }

  int64_t top_k;
  Tensor x;
  std::vector<std::int32_t> ids;
  std::vector<float> weights;
};

/// One layer twice: whole, and spread over the ranks.
class Layers {
  Spec spec_;
  Tensor gate_up_ =
      draw(spec_.weights, {spec_.experts, 2 * spec_.inner, spec_.hidden}, spec_.group);
  Tensor down_ = draw(spec_.weights, {spec_.experts, spec_.hidden, spec_.inner}, spec_.group);
  Tensor gate_up_bias_ = draw(Format::float32, {spec_.experts, 2 * spec_.inner});
  Tensor down_bias_ = draw(Format::float32, {spec_.experts, spec_.hidden});

  /// Drawing takes longer than testing, so each tensor is kept.
  static const Tensor& draw(Format format, const Shape& shape, int64_t group = 0) {
    Random random(shape.rows);
    static std::map<std::tuple<Format, std::string, int64_t>, Tensor> drawn;
    const auto [entry, is_new] = drawn.try_emplace({format, to_string(shape), group});
    if (is_new) entry->second = random_tensor(random, format, shape, Texture::rare_scales, group);
    return entry->second;
  }

  Experts part(Range range) const {
    const auto matrices = [range](const View& all) {
      View some = range.empty() ? all : all.matrix(range.begin);
      some.shape = {range.size(), all.shape.rows, all.shape.columns};
      return some;
    };
    return {pack(matrices(gate_up_), {Gated::halves}),
            pack(matrices(down_)),
            {.gate_up_bias = gate_up_bias_.view().rows(range.begin, range.size()),
             .down_bias = down_bias_.view().rows(range.begin, range.size()),
             .input_format = spec_.input,
             .weigh_inputs = spec_.weigh_inputs}};
  }

 public:
  explicit Layers(const Spec& spec, MPI_Comm comm = MPI_COMM_WORLD)
      : spec_(spec),
        whole(part({0, spec.experts})),
        spread(part(spec.own.value_or(Range{0, spec.experts}.share(rank(), ranks()))), comm) {}

  void check(const Batch& batch, Layout layout = Layout::contiguous,
             const Context& context = {}) const {
    Tensor expected(batch.x.format(), batch.x.shape());
    whole(batch.x, batch.routing(), expected);
    const Array out(expected.format(), expected.shape(), 0, layout);
    spread(Array(batch.x, layout), batch.routing(), out, context);
    expect_same_bits(expected, out);
  }

  reference::Expected by_reference(const Batch& batch) const {
    return reference::experts(batch.x, gate_up_, down_, batch.routing(), whole.options(),
                              Gated::halves);
  }

  Experts whole;
  distributed::Experts spread;
};

TEST(SpreadExperts, EqualOneProcessInEveryFormat) {
  for (const Format weights :
       {Format::int8, Format::mxfp4, Format::mxfp8_e4m3, Format::bfloat16, Format::float16}) {
    for (int input = 0; input <= int(InputFormat::mxfp8_e5m2); ++input) {
      const Spec spec{weights, InputFormat(input)};
      SCOPED_TRACE(testing::Message() << to_string(spec.input) << " by " << to_string(weights));
      Layers(spec).check(Batch(spec, 9 + rank(), 3, Format(input % 3)));
    }
  }
  const Spec grouped{.weights = Format::int8, .group = 16};
  Layers(grouped).check(Batch(grouped, 9, 3));
}

TEST(SpreadExperts, TakeGgmlsTypes) {
  for (const Format weights : {Format::q8_0, Format::q5_1, Format::q4_k}) {
    for (const InputFormat input :
         {InputFormat::precise, InputFormat::per_token, InputFormat::mxfp4}) {
      const int64_t block = traits(weights).block_values;
      const Spec spec{
          .weights = weights, .input = input, .experts = 3, .hidden = block, .inner = block};
      Layers(spec).check(Batch(spec, 5, 2));
    }
  }
}

TEST(SpreadExperts, WeighTheirInputs) {
  const Spec spec{.weigh_inputs = true};
  Layers(spec).check(Batch(spec, 7 * rank(), 1 + rank() % 3));
}

TEST(SpreadExperts, AgreeWithTheReferenceInPlace) {
  const Layers layers({});
  Batch batch({}, 4, 2);
  const reference::Expected expected = layers.by_reference(batch);
  layers.spread(batch.x, batch.routing(), batch.x);
  EXPECT_EQ(reference::mismatch(expected, batch.x), std::nullopt);
}

TEST(SpreadExperts, TakeAnyLayoutThreadsAndTopK) {
  const Layers layers({});
  for (const Layout layout : all_layouts) {
    layers.check(Batch({}, 30, 1 + rank() % 3), layout, {.threads = 1 + rank() % 2});
  }
}

TEST(SpreadExperts, RanksMayRunDifferentInstructionSets) {
  const std::vector<Isa> isas = supported_isas();
  for (const InputFormat input : {InputFormat::precise, InputFormat::mxfp4}) {
    const Spec spec{.input = input};
    Layers(spec).check(Batch(spec, 9, 3), Layout::contiguous, {.isa = isas[rank() % isas.size()]});
  }
}

TEST(SpreadExperts, RanksMayHaveNoTokens) {
  const Layers layers({});
  layers.check(Batch({}, rank() == 0 ? 0 : 6, 2));
  layers.check(Batch({}, on_last_rank() ? 1 : 0, 2));
  layers.check(Batch({}, 0, 2));
}

TEST(SpreadExperts, EveryTokenMayGoToOneExpertOrToNone) {
  const Layers layers({});
  Batch batch({}, 300, 2);
  for (const std::int32_t id : {0, 10, -1, 11}) {
    std::ranges::fill(batch.ids, id);
    layers.check(batch);
  }
}

TEST(SpreadExperts, RanksMayHoldAnyShareOfTheExperts) {
  const Spec few{.experts = 3};
  Layers(few).check(Batch(few, 8, 2));
  const Layers lopsided({.own = on_last_rank() ? Range{0, 11} : Range{}});
  lopsided.check(Batch({}, 8, 2));
  EXPECT_EQ(lopsided.spread.expert_count(), 11);
  EXPECT_EQ(lopsided.spread.first_expert(), 0);
}

TEST(SpreadExperts, NeverReadWhatTheBuffersHeldAndSplitLongMessages) {
  const FreshWorld world;
  detail::Communicator& communicator = detail::Communicator::of(world, "test");
  communicator.message_limit = 301;
  std::ranges::fill(communicator.buffers(1 << 22), std::byte{0xFF});
  Layers({}, world).check(Batch({}, 20, 3));
}

TEST(SpreadExperts, StartOnTheirOwnTokensWhileTheOthersTravel) {
  if (ranks() == 1) GTEST_SKIP() << "nothing travels";
  const Layers layers({});
  // The last rank holds its tokens back until rank 0 has multiplied its own, which go to expert 0.
  // First they are for the same expert, and then for another.
  for (const std::int32_t wanted : {0, 1}) {
    Batch batch({}, 5, 1);
    std::ranges::fill(batch.ids, rank() == 0 ? 0 : wanted);
    bool signalled = false;
    const Context context{.trace = [&](const TraceEvent& event) {
      const std::string_view phase = event.phase;
      if (rank() == 0 && phase == "multiply" && !std::exchange(signalled, true)) {
        MPI_Send(nullptr, 0, MPI_BYTE, ranks() - 1, 0, MPI_COMM_WORLD);
      } else if (on_last_rank() && phase == "encode" && !std::exchange(signalled, true)) {
        MPI_Recv(nullptr, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      }
    }};
    layers.check(batch, Layout::contiguous, context);
    EXPECT_EQ(signalled, rank() == 0 || on_last_rank());
  }
}

TEST(SpreadExpertsErrors, OneBadArgumentStopsEveryRank) {
  const Layers layers({});
  const auto expect_refusal = [&](const std::function<void(Batch&)>& spoil, const char* word) {
    Batch batch({}, 4, 2);
    const Array out(Format::float32, batch.x.shape());
    if (on_last_rank()) spoil(batch);
    expect_shared_error([&] { layers.spread(batch.x, batch.routing(), out); },
                        {"Experts", word, "rank " + std::to_string(ranks() - 1)});
    EXPECT_TRUE(out.untouched());
  };
  expect_refusal([](Batch& batch) { batch.ids[5] = 12; }, "12");
  expect_refusal([](Batch& batch) { batch.ids[5] = -2; }, "-2");
  expect_refusal([](Batch& batch) { batch.weights.pop_back(); }, "weights");
  expect_refusal([](Batch& batch) { batch.x = Tensor(Format::float32, {4, 70}); }, "[4, 70]");
  layers.check(Batch({}, 4, 2));
}

TEST(SpreadExpertsErrors, RanksMustHoldPartsOfOneLayer) {
  if (ranks() == 1) GTEST_SKIP() << "one rank agrees with itself";
  for (const Spec& odd :
       {Spec{.weights = Format::int8}, Spec{.input = InputFormat::per_token}, Spec{.hidden = 64}}) {
    expect_shared_error([&] { const Layers layers(on_last_rank() ? odd : Spec{}); }, {"disagree"});
  }
  const Layers even({});
  const Layers lopsided({.own = on_last_rank() ? Range{0, 11} : Range{}});
  expect_shared_error([&] { (on_last_rank() ? lopsided : even).check(Batch({}, 2, 2)); },
                      {"disagree"});
}

TEST(SpreadExpertsErrors, AFailureHalfwayReachesEveryRank) {
  const Layers layers({});
  const Batch batch({}, 40, 3);
  const Context context{.trace = [](const TraceEvent& event) {
    if (on_last_rank() && std::string_view(event.phase) == "multiply") throw Error("gave up");
  }};
  const Array out(Format::float32, batch.x.shape());
  expect_shared_error([&] { layers.spread(batch.x, batch.routing(), out, context); }, {"gave up"});
  EXPECT_TRUE(out.untouched());
  layers.check(batch);
}

TEST(SpreadExpertsErrors, AMissingFileStopsEveryRank) {
  expect_shared_error([] { distributed::load_experts("no such model", 0, MPI_COMM_WORLD); },
                      {"no such model"});
}

}  // namespace
}  // namespace tilefold::test
