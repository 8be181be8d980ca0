// The 950's vector unit works on registers of 256 bytes, in functions that pipe V runs whole. Their
// control flow depends on scalars only. So the host runs a function when the scalar unit calls it,
// and notes what it asks of the registers. That happens later, when V reaches the call.
//
// The intrinsics' meanings are inferred from their names, their types and the compiler's use of
// them.
#pragma once

#include "ascend/host/instruction.hpp"

namespace tilefold::ascend::detail {

class VectorFunction {
 public:
  /// Returns its result: the number of a register, or for a mask, the bytes that it covers.
  using Intrinsic = Word (*)(VectorFunction& function, const Word* arguments);

  /// Takes a name such as "vadd.s.x". Null if it is not known.
  static Intrinsic intrinsic(std::string_view name);

  /// All that was noted, as one instruction.
  Work finish();

 private:
  enum class Action : std::uint8_t {
    load,
    load_one,  ///< One float, into every lane.
    store,
    store_low_halves,
    fill,
    add,
    multiply,
    from_int32,
    to_bfloat16,
    to_float16,
  };

  /// Works on the first `bytes` of its registers. Its own place is the number of its result.
  struct Step {
    Action action;
    Index bytes;
    /// A register, or the bits to fill with.
    Word left;
    /// A register, or an address.
    Word right;
  };

  Word note(const Step& step);
  static void run(std::span<const Step> steps, Memories& memories);

  std::vector<Step> steps_;
};

}  // namespace tilefold::ascend::detail
