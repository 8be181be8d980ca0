// The bytes of an emulated chip. An instruction reaches them only through here, which checks each
// access and notes it, so what the checker learns of an instruction is what that really did.
#pragma once

#include <random>
#include <span>

#include "ascend/host/retarget.hpp"

namespace tilefold::ascend::detail {

/// The unit of addresses and strides on the chip.
inline constexpr Index block_bytes = 32;

class Memories {
 public:
  /// Adds the allocations to `recording`. `contents` has the bytes of each argument. An output or
  /// a workspace without any starts as noise, as every core's memories do.
  Memories(Recording& recording, std::span<const Argument> arguments,
           std::vector<std::string>& contents, std::uint64_t seed, bool multiplies);

  /// Whose memories the accesses that follow mean.
  void begin(int core);
  const std::byte* read(Memory memory, Word address, Index bytes) {
    return touch(memory, address, bytes, false);
  }
  std::byte* write(Memory memory, Word address, Index bytes) {
    return touch(memory, address, bytes, true);
  }
  /// For FIXPIPE: in UB of one of this cube core's vector cores.
  std::byte* write_to_vector_core(int which, Word address, Index bytes);
  /// Gives `instruction` what was touched since `begin`, as its operands.
  void end(Instruction& instruction);

  /// If not, an MMAD touches its operands but adds nothing.
  bool multiplies() const { return multiplies_; }
  bool is_input(Word address) const;

 private:
  struct Run {
    bool reads;
    int allocation;
    Index begin;
    Index end;

    friend auto operator<=>(const Run&, const Run&) = default;
  };

  std::byte* touch(Memory memory, Word address, Index bytes, bool writes);
  int local_allocation(Memory memory);
  void add_rectangles(const Run& run, std::size_t first_operand);

  Recording& recording_;
  std::mt19937_64 noise_;
  /// For each allocation.
  std::vector<std::string>& contents_;
  std::size_t arguments_;
  /// For each core and memory, the allocation, once it has been touched.
  std::vector<std::array<int, 8>> local_;
  bool multiplies_;
  int core_ = 0;
  std::vector<Run> runs_;
};

}  // namespace tilefold::ascend::detail
