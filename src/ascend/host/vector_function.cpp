#include "ascend/host/vector_function.hpp"

#include <bit>
#include <cstring>
#include <map>
#include <utility>

#include "formats/codec.hpp"

namespace tilefold::ascend::detail {
namespace {

constexpr Index word_lanes = repeat_bytes / 4;
using Register = std::array<std::uint32_t, word_lanes>;

// How a load or a store spreads its elements.
constexpr Word load_whole = 0;
constexpr Word load_broadcast_32 = 3;
constexpr Word store_whole_16 = 1;
constexpr Word store_whole_32 = 2;
constexpr Word store_packed_32 = 7;

/// The bytes that a mask's pattern covers, with lanes of `size` bytes. The first pattern is all.
Word masked_by_pattern(Word pattern, Index size) {
  constexpr std::array<Index, 10> lanes = {repeat_bytes, 1, 2, 3, 4, 8, 16, 32, 64, 128};
  if (pattern >= lanes.size()) fail("the runner does not know the pattern ", pattern);
  return std::min(lanes.at(pattern) * size, repeat_bytes);
}

/// The bytes of the x[0]th register that are among the first x[1] elements.
Word masked_by_count(const Word* x, Index size) {
  return std::clamp<Index>(Index(x[1]) * size - Index(x[0]) * repeat_bytes, 0, repeat_bytes);
}

void require_default(std::initializer_list<Word> modes) {
  if (std::ranges::any_of(modes, std::identity())) fail("the runner does not know this mode");
}

}  // namespace

VectorFunction::Intrinsic VectorFunction::intrinsic(std::string_view name) {
  using F = VectorFunction&;
  using X = const Word*;
  // The address, an offset, the spread, and whether to advance the address.
  constexpr Intrinsic load = [](F f, X x) {
    require_default({x[1], x[3], x[2] == load_broadcast_32 ? 0 : x[2]});
    return x[2] == load_whole ? f.note({Action::load, 0, 0, aligned(x[0])})
                              : f.note({Action::load_one, repeat_bytes, 0, aligned(x[0], 4)});
  };
  // The register, the same four, and a mask.
  constexpr Intrinsic store = [](F f, X x) {
    const bool is_whole = x[3] == store_whole_16 || x[3] == store_whole_32;
    require_default({x[2], x[4], is_whole ? 0 : x[3] - store_packed_32});
    return f.note(
        {is_whole ? Action::store : Action::store_low_halves, Index(x[5]), x[0], aligned(x[1])});
  };
  static const std::map<std::string_view, Intrinsic> all = {
      {"pge.b16", [](F, X x) { return masked_by_pattern(x[0], 2); }},
      {"pge.b32", [](F, X x) { return masked_by_pattern(x[0], 4); }},
      {"pltm.b16.v300", [](F, X x) { return masked_by_count(x, 2); }},
      {"pltm.b32.v300", [](F, X x) { return masked_by_count(x, 4); }},
      {"vldsx1.v128bf16", load},
      {"vldsx1.v128f16", load},
      {"vldsx1.v64f32", load},
      {"vldsx1.v64s32", load},
      {"vstsx1.v64f32", store},
      {"vstsx1.v128bf16", store},
      {"vstsx1.v128f16", store},
      {"vdups.z",
       [](F f, X x) {
         return f.note({Action::fill, Index(x[1]), x[0], 0});
       }},
      {"vadd.s.x",
       [](F f, X x) {
         return f.note({Action::add, Index(x[2]), x[0], x[1]});
       }},
      {"vmul.s.x",
       [](F f, X x) {
         return f.note({Action::multiply, Index(x[2]), x[0], x[1]});
       }},
      // After the mask: rounding to even, no saturation, and the low half of each lane.
      {"vcvtif.s322f32.x",
       [](F f, X x) {
         require_default({x[2]});
         return f.note({Action::from_int32, Index(x[1]), x[0], 0});
       }},
      {"vcvtff.f322bf16.x",
       [](F f, X x) {
         require_default({x[2], x[3], x[4]});
         return f.note({Action::to_bfloat16, Index(x[1]), x[0], 0});
       }},
      {"vcvtff.f322f16.x", [](F f, X x) {
         require_default({x[2], x[3], x[4]});
         return f.note({Action::to_float16, Index(x[1]), x[0], 0});
       }}};
  const auto found = all.find(name);
  return found == all.end() ? nullptr : found->second;
}

Word VectorFunction::note(const Step& step) {
  // A load has no mask, and may pass the end of its row. Only the lanes that get used count as
  // read.
  const auto use = [&](Word number) {
    Step& source = steps_.at(number);
    if (source.action == Action::load) source.bytes = std::max(source.bytes, step.bytes);
  };
  if (step.action >= Action::store && step.action != Action::fill) use(step.left);
  if (step.action == Action::add || step.action == Action::multiply) use(step.right);
  steps_.push_back(step);
  return steps_.size() - 1;
}

Work VectorFunction::finish() {
  // Loads and stores run beside the arithmetic, so the more numerous of the two sets the time.
  const auto count = [&](Action first, Action last) {
    return std::ranges::count_if(
        steps_, [&](const Step& it) { return it.action >= first && it.action <= last; });
  };
  const Index repeats = std::max(count(Action::store, Action::store_low_halves),
                                 count(Action::fill, Action::to_float16));
  return vector_work(
      repeats, [steps = std::exchange(steps_, {})](Memories& memories) { run(steps, memories); });
}

void VectorFunction::run(std::span<const Step> steps, Memories& memories) {
  std::vector<Register> registers(steps.size());
  for (std::size_t place = 0; place < steps.size(); ++place) {
    const Index bytes = steps[place].bytes;
    const Word a = steps[place].left;
    const Word b = steps[place].right;
    Register& out = registers[place];
    const auto compute = [&, lanes = bytes / 4](const auto& lane) {
      for (Index i = 0; i < lanes; ++i) out[i] = lane(i);
    };
    const auto real = [&](Word number, Index lane) {
      return std::bit_cast<float>(registers[number][lane]);
    };
    const auto bits = [](float value) { return std::bit_cast<std::uint32_t>(value); };
    switch (steps[place].action) {
      case Action::load:
        std::memcpy(out.data(), memories.read(Memory::ub, b, bytes), bytes);
        break;
      case Action::load_one:
        std::memcpy(out.data(), memories.read(Memory::ub, b, 4), 4);
        out.fill(std::uint32_t{out[0]});
        break;
      case Action::store:
        std::memcpy(memories.write(Memory::ub, b, bytes), registers[a].data(), bytes);
        break;
      case Action::store_low_halves: {
        std::byte* to = memories.write(Memory::ub, b, bytes / 2);
        for (Index i = 0; i < bytes / 4; ++i) std::memcpy(to + 2 * i, &registers[a][i], 2);
        break;
      }
      case Action::fill:
        compute([&](Index) { return std::uint32_t(a); });
        break;
      case Action::add:
        compute([&](Index i) { return bits(real(a, i) + real(b, i)); });
        break;
      case Action::multiply:
        compute([&](Index i) { return bits(real(a, i) * real(b, i)); });
        break;
      case Action::from_int32:
        compute([&](Index i) { return bits(float(std::int32_t(registers[a][i]))); });
        break;
      case Action::to_bfloat16:
        compute([&](Index i) { return tilefold::detail::to_bfloat16(real(a, i)); });
        break;
      case Action::to_float16:
        compute([&](Index i) { return tilefold::detail::to_float16(real(a, i)); });
        break;
    }
  }
}

}  // namespace tilefold::ascend::detail
