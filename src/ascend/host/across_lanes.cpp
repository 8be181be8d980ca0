// The vector instructions that reduce, broadcast, gather and transpose.
#include <cmath>
#include <cstring>

#include "ascend/host/lanes.hpp"

namespace tilefold::ascend::detail {
namespace {

enum class Reduction : std::uint8_t { sum, maximum, minimum };

/// A value and the lane that it came from, or no lane.
struct Pick {
  Word bits = 0;
  Index lane = -1;
};

/// The first of equal extremes wins.
Pick combine(Reduction reduction, Element element, Pick left, Pick right) {
  if (left.lane < 0 || right.lane < 0) return left.lane < 0 ? right : left;
  const double a = element.decode(left.bits);
  const double b = element.decode(right.bits);
  if (reduction == Reduction::sum) return {element.encode(a + b), left.lane};
  return std::isnan(a) || (reduction == Reduction::maximum ? a >= b : a <= b) ? left : right;
}

/// Pairwise.
Pick reduce(Reduction reduction, Element element, const Lanes& lanes, const LaneMask& mask,
            Index first, Index count) {
  if (count == 1) return mask[first] ? Pick{lanes[first], first} : Pick{};
  return combine(reduction, element, reduce(reduction, element, lanes, mask, first, count / 2),
                 reduce(reduction, element, lanes, mask, first + count / 2, count / 2));
}

/// Each `span` lanes give one result. A span of 0 is the whole repeat, which has a further
/// argument: for a sum, whether it goes to the accumulator, and otherwise the order of value and
/// index.
Decoder reducing(Reduction reduction, Element element, Index span) {
  return [=](const Word* x, Registers& registers) {
    enum Order : std::uint8_t { value_index, index_value, value_only, index_only };
    const Word target = x[0];
    const Word configuration = x[2];
    const Repeats repeats(registers, configuration, element.bytes);
    const Operand source{element, aligned(x[1]), field(configuration, 16, 16),
                         field(configuration, 32, 16)};
    const bool accumulates = span == 0 && reduction == Reduction::sum && x[3] != 0;
    const Word order = span == 0 && reduction != Reduction::sum ? x[3] : Word{value_only};
    const Index width = span == 0 ? repeats.lanes() : span;
    const Index results = repeats.lanes() / width;
    const Index size = order == index_only ? 4 : element.bytes * (order == value_only ? 1 : 2);
    return repeats.work([=, &registers](Memories& memories) {
      Pick overall;
      for (Index r = 0; r < repeats.count(); ++r) {
        const LaneMask mask = repeats.active(r);
        const Lanes lanes = source.load(memories, r, mask);
        for (Index i = 0; i < results; ++i) {
          const auto [bits, lane] = reduce(reduction, element, lanes, mask, i * width, width);
          if (lane < 0) continue;
          overall = combine(reduction, element, overall, {bits, r * repeats.lanes() + lane});
          if (accumulates) continue;
          const Index shift = element.bytes * 8;
          const std::array<Word, 4> packed = {bits | Word(lane) << shift, lane | bits << shift,
                                              bits, Word(lane)};
          const Index place = r * field(configuration, 0, 16) * results + i;
          std::memcpy(memories.write(Memory::ub, target + place * size, size), &packed.at(order),
                      size);
        }
      }
      if (accumulates) registers.accumulator = overall.bits;
      if (span == 0 && reduction != Reduction::sum) {
        registers.extreme = overall.bits | Word(overall.lane) << 32;
      }
    });
  };
}

/// Each of eight values fills a block, whatever the mask.
Decoder broadcasting(Element element) {
  return [=](const Word* x, Registers& /*registers*/) {
    constexpr Index blocks = repeat_bytes / block_bytes;
    const Repeats repeats({}, x[2], element.bytes);
    const Operand result = Operand::result(element, x[0], x[2]);
    return repeats.work([=, source = aligned(x[1])](Memories& memories) {
      for (Index r = 0; r < repeats.count(); ++r) {
        const std::byte* values =
            memories.read(Memory::ub, source + r * blocks * element.bytes, blocks * element.bytes);
        Lanes lanes = {};
        for (Index i = 0; i < repeats.lanes(); ++i) {
          lanes[i] = element.load(values + i * blocks / repeats.lanes() * element.bytes);
        }
        result.store(memories, r, repeats.active(r), lanes);
      }
    });
  };
}

/// By offsets in bytes, from a base in the configuration.
Decoder gathering(Element element) {
  return [=](const Word* x, Registers& registers) {
    constexpr Element offset{Element::Kind::unsigned_integer, 4};
    const Repeats repeats(registers, x[2], element.bytes);
    const Operand result{element, aligned(x[0]), 1, field(x[2], 32, 8)};
    return repeats.work([=, offsets = x[1], base = field(x[2], 0, 32)](Memories& memories) {
      for (Index r = 0; r < repeats.count(); ++r) {
        const LaneMask mask = repeats.active(r);
        Lanes lanes = {};
        for (Index i = 0; i < repeats.lanes(); ++i) {
          if (!mask[i]) continue;
          const Word at = offset.load(memories.read(
              Memory::ub, offsets + (r * repeats.lanes() + i) * offset.bytes, offset.bytes));
          lanes[i] = element.load(memories.read(Memory::ub, base + at, element.bytes));
        }
        result.store(memories, r, mask, lanes);
      }
    });
  };
}

/// Packs the elements that a pattern picks: 1 and 2 every other, 3 to 6 every fourth, and 7 all.
Decoder compacting(Element element) {
  return [=](const Word* x, Registers& registers) {
    const Word target = aligned(x[0]);
    const Word source = aligned(x[1]);
    const Word configuration = x[3];
    const Index pattern = field(configuration, 16, 8);
    if (pattern < 1 || pattern > 7) fail("the runner does not know a pattern of one's own");
    const Index step = pattern == 7 ? 1 : pattern <= 2 ? 2 : 4;
    const Index first = pattern == 7 ? 0 : pattern <= 2 ? pattern - 1 : pattern - 3;
    const Index repeats = field(configuration, 0, 8) | field(configuration, 56, 8) << 8;
    const Index length = field(registers.control, count_mode_bit, 1) != 0
                             ? field(registers.mask[0], 0, 32)
                             : repeat_bytes / element.bytes;
    const auto effect = [=, &registers](Memories& memories) {
      const Index side = block_bytes / element.bytes;
      Index count = 0;
      for (Index r = 0; r < repeats; ++r) {
        for (Index i = first; i < length; i += step) {
          const Index block =
              r * field(configuration, 24, 16) + i / side * field(configuration, 8, 8);
          const Word bits = element.load(memories.read(
              Memory::ub, source + block * block_bytes + i % side * element.bytes, element.bytes));
          element.store(memories.write(Memory::ub, target + count++ * element.bytes, element.bytes),
                        bits);
        }
      }
      registers.gathered = count;
    };
    return vector_work(repeats * divide_up(length * element.bytes, repeat_bytes), effect);
  };
}

/// Sixteen blocks, whose addresses are in registers. Bytes go from one half of them to one half.
Decoder transposing(Element element) {
  return [=](const Word* x, Registers& registers) {
    const auto list = [&](Word number) {
      std::array<Word, fractal> blocks = {};
      for (Index i = 0; i < fractal; ++i)
        blocks[i] = aligned(registers.addresses.at(number * 8 + i));
      return blocks;
    };
    const auto targets = list(x[0]);
    const auto sources = list(x[1]);
    const Word configuration = x[2];
    const Index bytes = std::min(block_bytes, fractal * element.bytes);
    const Index target_half = element.bytes == 1 ? Index(x[3]) * bytes : 0;
    const Index source_half = element.bytes == 1 ? Index(x[4]) * bytes : 0;
    const Repeats repeats({}, configuration, 2);
    return repeats.work([=](Memories& memories) {
      // A single repeat takes its strides once.
      for (Index r = repeats.count() == 1 ? 1 : 0, n = 0; n < repeats.count(); ++r, ++n) {
        std::array<std::byte, fractal* block_bytes> columns = {};
        for (Index i = 0; i < fractal; ++i) {
          const std::byte* row = memories.read(
              Memory::ub, sources[i] + r * field(configuration, 16, 16) * block_bytes + source_half,
              bytes);
          for (Index at = 0; at < bytes; at += element.bytes) {
            std::memcpy(&columns[at * fractal + i * element.bytes], row + at, element.bytes);
          }
        }
        for (Index i = 0; i < fractal; ++i) {
          std::memcpy(
              memories.write(
                  Memory::ub,
                  targets[i] + r * field(configuration, 0, 16) * block_bytes + target_half, bytes),
              &columns[i * bytes], bytes);
        }
      }
    });
  };
}

Work set_comparison(const Word* x, Registers& registers) {
  return vector_work(1, [&registers, source = aligned(x[0])](Memories& memories) {
    constexpr Index bytes = sizeof registers.comparison;
    std::memcpy(registers.comparison.data(), memories.read(Memory::ub, source, bytes), bytes);
  });
}

}  // namespace

Decoder across_lanes_decoder(Mnemonic name) {
  if (name[0] == "SET" && name[1] == "CMPMASK") return set_comparison;
  const bool transposes = name[1] == "VNCHWCONV";
  const auto element = Element::named(transposes ? name.back() : name[1]);
  if (!element) return {};
  if (transposes) return transposing(*element);
  if (name[0] == "VBRCB") return broadcasting(*element);
  if (name[0] == "VGATHER") return gathering(*element);
  if (name[0] == "VREDUCEv2") return compacting(*element);
  if (name[0] == "VCPADD") return reducing(Reduction::sum, *element, 2);
  for (const auto& [suffix, reduction] : {std::pair{"ADD", Reduction::sum},
                                          {"MAX", Reduction::maximum},
                                          {"MIN", Reduction::minimum}}) {
    if (name[0] == concatenate("VC", suffix)) return reducing(reduction, *element, 0);
    if (name[0] == concatenate("VCG", suffix)) {
      return reducing(reduction, *element, block_bytes / element->bytes);
    }
  }
  return {};
}

}  // namespace tilefold::ascend::detail
