// What the 910B's instructions do. Their fields are as the device library fills them in, and their
// meanings are inferred from its use of them: right results support those, and no chip has.
#pragma once

#include <functional>

#include "ascend/host/elements.hpp"
#include "ascend/host/memories.hpp"

namespace tilefold::ascend::detail {

constexpr Index field(Word word, int first_bit, int bits) {
  return static_cast<Index>(word >> first_bit & ((Word{1} << bits) - 1));
}

/// The bit of CTRL that makes the mask a count of elements.
inline constexpr int count_mode_bit = 56;
/// The one that makes conversions to integers wrap around rather than saturate.
inline constexpr int wrapping_bit = 59;

/// One core's special registers.
struct Registers {
  // The scalar unit sets these, and an instruction takes their values when it is issued.
  Word control = 0;
  std::array<Word, 2> mask = {~Word{0}, ~Word{0}};
  Word pad_value = 0;
  Word matrices = 1;                  ///< Of FIXPIPE, with their strides.
  std::array<Word, 2> features = {};  ///< The feature maps of 3D loads.
  std::array<Word, 64> addresses = {};

  // Other pipes set these as they run.
  std::array<Word, 256> biases = {};  ///< The bias table, whose accesses the checker does not see.
  std::array<Word, 2> comparison = {};
  Word accumulator = 0;
  Word extreme = 0;  ///< Of the last reduction: the value, and its index in the upper half.
  Word gathered = 0;
};

/// An instruction as it is issued. `effect` happens when its pipe reaches it.
struct Work {
  Op op;
  Pipe pipe;
  std::function<void(Memories&)> effect;
  double amount = 0;  ///< As `Instruction::work`.
  bool unit_flag = false;
  bool atomic = false;
  /// Of a multiplication.
  double multiply_adds = 0;
  Format format = Format::int8;
  /// Of a set or a wait, which only a function of the 950's library issues as Work.
  Pipe peer = Pipe::scalar;
  int event = 0;
};

inline constexpr Index repeat_bytes = 8 * block_bytes;

/// Each repeat costs as much as one of float32.
inline Work vector_work(Index repeats, std::function<void(Memories&)> effect) {
  return {Op::compute, Pipe::vector, std::move(effect),
          double(repeats * repeat_bytes) / sizeof(float)};
}

/// Throws Error for a mode that is not known, or an operand that the hardware would refuse.
using Decoder = std::function<Work(const Word* arguments, Registers& registers)>;
/// A name such as "VADD.f32", cut at its dots.
using Mnemonic = std::span<const std::string>;

/// Each is empty for an instruction that is not its own.
Decoder transfer_decoder(Mnemonic name);
Decoder cube_decoder(Mnemonic name);
Decoder vector_decoder(Mnemonic name);

/// The instructions of one call to the 950's device library. Empty for an unknown function.
using LibraryCall = std::function<std::vector<Work>(const Word* arguments)>;
LibraryCall library_call(std::string_view name);

inline Word aligned(Word address, Index unit = block_bytes) {
  if (address % unit != 0) fail("the address ", Index(address), " is not a multiple of ", unit);
  return address;
}

/// A store to global memory. CTRL can make it add to what is there, or keep the larger or smaller.
class GlobalStore {
 public:
  explicit GlobalStore(const Registers& registers) : control_(registers.control) {}

  bool is_atomic() const { return field(control_, 6, 3) != 0; }
  void operator()(Memories& memories, Word address, std::span<const std::byte> bytes) const;

 private:
  Word control_;
};

}  // namespace tilefold::ascend::detail
