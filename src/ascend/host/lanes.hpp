// How a vector instruction walks its operands: in repeats of eight blocks, under a mask.
#pragma once

#include <bitset>

#include "ascend/host/instruction.hpp"

namespace tilefold::ascend::detail {

inline constexpr Index most_lanes = 128;

using Lanes = std::array<Word, most_lanes>;
using LaneMask = std::bitset<most_lanes>;

class Repeats {
 public:
  /// `widest` is the size of the instruction's largest element.
  Repeats(const Registers& registers, Word configuration, Index widest)
      : lanes_(repeat_bytes / widest),
        counted_(field(registers.control, count_mode_bit, 1) != 0),
        mask_(registers.mask),
        count_(counted_ ? divide_up(field(mask_[0], 0, 32), lanes_) : field(configuration, 56, 8)) {
  }

  Index count() const { return count_; }
  Index lanes() const { return lanes_; }
  LaneMask first(Index lanes) const {
    return ~LaneMask() >> (most_lanes - std::min(lanes, lanes_));
  }
  LaneMask active(Index repeat) const {
    if (counted_) return first(field(mask_[0], 0, 32) - repeat * lanes_);
    return (LaneMask(mask_[1]) << 64 | LaneMask(mask_[0])) & first(lanes_);
  }

  Work work(std::function<void(Memories&)> effect) const {
    return vector_work(count_, std::move(effect));
  }

 private:
  Index lanes_;
  bool counted_;
  std::array<Word, 2> mask_;
  Index count_;
};

/// In UB. The strides are in blocks.
struct Operand {
  Element element;
  Word address;
  Index block_stride;
  Index repeat_stride;

  /// Of an instruction with two sources. `which` is 0 for the result.
  static Operand of_three(Element element, Word address, Word configuration, int which) {
    return {element, aligned(address), field(configuration, 8 * which, 8),
            field(configuration, 24 + 8 * which, 8)};
  }
  /// Of an instruction with one source.
  static Operand result(Element element, Word address, Word configuration) {
    return {element, aligned(address), field(configuration, 0, 16),
            field(configuration, 32, 8) | field(configuration, 52, 4) << 8};
  }
  static Operand source(Element element, Word address, Word configuration) {
    return {element, aligned(address), field(configuration, 16, 16), field(configuration, 40, 12)};
  }

  /// Visits each run of active lanes within a block.
  template <typename Visit>
  void for_runs(Index repeat, const LaneMask& mask, const Visit& visit) const {
    const Index side = block_bytes / element.bytes;
    for (Index lane = 0; lane < most_lanes; ++lane) {
      if (!mask[lane]) continue;
      const Index first = lane;
      while ((lane + 1) % side != 0 && mask[lane + 1]) ++lane;
      const Index block = repeat * repeat_stride + first / side * block_stride;
      visit(first, lane + 1 - first, address + block * block_bytes + first % side * element.bytes);
    }
  }

  Lanes load(Memories& memories, Index repeat, const LaneMask& mask) const {
    Lanes lanes = {};
    for_runs(repeat, mask, [&](Index first, Index count, Word at) {
      const std::byte* from = memories.read(Memory::ub, at, count * element.bytes);
      for (Index i = 0; i < count; ++i) lanes[first + i] = element.load(from + i * element.bytes);
    });
    return lanes;
  }

  void store(Memories& memories, Index repeat, const LaneMask& mask, const Lanes& lanes) const {
    for_runs(repeat, mask, [&](Index first, Index count, Word at) {
      std::byte* to = memories.write(Memory::ub, at, count * element.bytes);
      for (Index i = 0; i < count; ++i) element.store(to + i * element.bytes, lanes[first + i]);
    });
  }
};

/// The instructions whose results depend on more than their own lane.
Decoder across_lanes_decoder(Mnemonic name);

}  // namespace tilefold::ascend::detail
