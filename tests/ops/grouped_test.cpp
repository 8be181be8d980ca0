#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

using List = std::vector<std::int64_t>;

TEST(GroupsAlongM, EveryPairing) {
  std::uint64_t seed = 0;
  for (const Pairing& pairing : all_pairings()) {
    check({.pairing = pairing,
           .m = 20,
           .n = 34,
           .k = 70,
           .split = Split::along_m,
           .list = {3, 0, 14, 1},
           .bias = Format::float32,
           .bias_per_group = ++seed % 2 == 0,
           .seed = seed});
  }
}

TEST(GroupsAlongM, EmptyAndUnevenGroups) {
  for (const Pairing& pairing : main_pairings()) {
    for (const List& counts : {List{0, 5, 0}, {0, 0, 0}, {1, 1, 1, 1, 1, 1, 1}, {1, 230, 0, 13}}) {
      const std::int64_t m = std::accumulate(counts.begin(), counts.end(), std::int64_t{0});
      check(
          {.pairing = pairing, .m = m, .n = 34, .k = 40, .split = Split::along_m, .list = counts});
    }
  }
}

TEST(GroupsAlongM, RowsPastTheLastGroupAreZero) {
  for (const Pairing& pairing : main_pairings()) {
    for (const Operand& out : all_operands()) {
      const Trial trial({.pairing = pairing,
                         .m = 10,
                         .n = 34,
                         .k = 40,
                         .split = Split::along_m,
                         .list = {3, 4},
                         .bias = Format::float32,
                         .residual = Format::float32,
                         .out = out});
      EXPECT_TRUE(same(Tensor(out.format, {3, 34}, out.group), trial.check().view().rows(7, 3)))
          << trial.describe();
    }
  }
  check({.m = 300, .split = Split::along_m, .list = {0, 0}, .out = {Format::int32}});
}

TEST(GroupsAlongM, CountsEndsAndPairsAgree) {
  Trial trial({.pairing = precise_mxfp4, .m = 73, .split = Split::along_m, .list = {3, 0, 70}});
  const Array by_counts = trial.check();
  trial.spec.list_kind = Groups::Kind::ends;
  trial.spec.list = {3, 3, 73};
  EXPECT_TRUE(same(by_counts, trial.run()));
  trial.spec.list_kind = Groups::Kind::pairs;
  trial.spec.list = {0, 3, 2, 70};
  EXPECT_TRUE(same(by_counts, trial.run()));
}

TEST(GroupsAlongM, PairsMayReorderRepeatAndLeaveOut) {
  List many;
  for (std::int64_t i = 0; i < 40; ++i) many.insert(many.end(), {i * 2 % 3, 1});
  for (const Pairing& pairing : main_pairings()) {
    for (const List& pairs : {List{2, 5, 0, 14, 2, 1, 2, 0, 2, 13}, List{}, many}) {
      check({.pairing = pairing,
             .m = 40,
             .n = 34,
             .k = 40,
             .split = Split::along_m,
             .list_kind = Groups::Kind::pairs,
             .list = pairs,
             .experts = 3,
             .bias = Format::bfloat16,
             .bias_per_group = true,
             .out = {Format::int8}});
    }
  }
}

TEST(GroupsAlongM, TheMostGroups) {
  List counts(max_groups);
  counts.front() = counts[40000] = counts.back() = 2;
  check({.m = 7, .n = 1, .k = 2, .split = Split::along_m, .list = counts});
}

TEST(GroupsAlongK, EveryPairingWithSlicesAtOddPlaces) {
  std::uint64_t seed = 0;
  for (const Pairing& pairing : all_pairings()) {
    check({.pairing = pairing,
           .n = 34,
           .k = 301,
           .texture = ++seed % 3 == 0 ? Texture::hostile : Texture::mixed,
           .split = Split::along_k,
           .list = {1, 0, 2, 30, 31, 64, 7, 150},
           .seed = seed});
  }
}

TEST(GroupsAlongK, SlicesAcrossChunksOfK) {
  for (const Pairing& pairing : main_pairings()) {
    for (const Texture texture : {Texture::student, Texture::mixed}) {
      check({.pairing = pairing,
             .m = 14,
             .n = 33,
             .k = 2900,
             .texture = texture,
             .split = Split::along_k,
             .list_kind = Groups::Kind::ends,
             .list = {513, 513, 2701, 2900}});
    }
  }
}

TEST(GroupsAlongK, EachSliceHasItsOwnEpilogue) {
  Random random(1);
  for (const Pairing& pairing : main_pairings()) {
    for (const Layout layout : all_layouts) {
      check({.pairing = pairing,
             .n = 38,
             .split = Split::along_k,
             .list = {0, 45, 55, 0},
             .gated = random.pick(gated_layouts),
             .bias = Format::float32,
             .bias_per_group = random.one_in(2),
             .activation = random.pick(activation_kinds),
             .residual = Format::bfloat16,
             .out = random.pick(all_operands()),
             .layout = random.pick(all_layouts),
             .out_layout = layout});
    }
  }
}

TEST(GroupsAlongK, RawSumsAndEmptyShapes) {
  check({.split = Split::along_k, .list = {33, 0, 67}, .out = {Format::int32}});
  check({.split = Split::along_k, .list = {}});
  check({.m = 0, .split = Split::along_k, .list = {50, 50}});
  check({.k = 0, .split = Split::along_k, .list = {0, 0}});
  check({.m = 230, .n = 33, .split = Split::along_k, .list = {9, 91}, .out = {Format::int8}});
}

// On a NUMA machine, the worker that first touches a page decides where it lies.
TEST(Grouped, EachWorkerReadsThePanelsThatItPlaced) {
  constexpr std::int64_t experts = 10;
  constexpr std::int64_t panels = 12;
  const Tensor w(Format::q4_k, {experts, panels * 32, 1024});
  const Tensor a(Format::float32, {2 * experts, 1024});
  Tensor out(Format::float32, {2 * experts, panels * 32});
  for (const int workers : {2, 4, 7, 24}) {
    std::vector<int> placed(experts * panels, -1);
    std::vector<int> read(placed.size(), -2);
    TestExecutor executor(workers, Order::reversed);
    Context context = {.executor = &executor, .tuning = {.work_stealing = false}};
    context.trace = [&](const TraceEvent& event) {
      if (std::string(event.phase) == "place") {
        std::fill_n(&placed[event.first_row], event.rows, event.worker);
      } else if (std::string(event.phase) == "multiply") {
        std::fill_n(&read[event.group * panels + event.first_column / 32], event.columns / 32,
                    event.worker);
      }
    };
    const PackedWeights packed = pack(
        experts, [&](std::int64_t i) { return w.view().matrix(i); }, {}, context);
    grouped_matmul(a, packed, Groups::counts(std::vector<std::int64_t>(experts, 2)), out, {},
                   context);
    const auto differing = std::inner_product(placed.begin(), placed.end(), read.begin(), 0,
                                              std::plus(), std::not_equal_to());
    EXPECT_LT(differing, workers) << "at most a panel where two runs meet";
  }
}

}  // namespace
}  // namespace tilefold::test
