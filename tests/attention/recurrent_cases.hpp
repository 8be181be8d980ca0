// Seeded calls of the recurrent layers, in guarded memory.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>

#include "tests/support/array.hpp"
#include "tests/support/data.hpp"
#include "tilefold/recurrent.hpp"

namespace tilefold::test {

/// Random operands, which live as long as this does.
class Operands {
 public:
  explicit Operands(std::uint64_t seed) : random(seed) {}

  Format any_format();
  MutableView poisoned(Format format, const Shape& shape);
  /// Normal values times `size`, or their magnitudes times a negative one.
  MutableView filled(const Shape& shape, double size = 1, std::optional<Format> format = {});
  std::optional<View> maybe(const Shape& shape);

  bool gaps_untouched() const;

  Random random;

 private:
  std::deque<Array> arrays_;
};

struct RecurrentSizes {
  std::int64_t tokens;
  std::int64_t groups;
  std::int64_t heads;
  std::int64_t rows;
  std::int64_t width;
};

/// A call without its state.
template <typename Sequence, typename Options>
struct RecurrentCase {
  void (*call)(std::span<const Sequence>, const Options&, const Context&);
  Sequence sequence;
  Options options;
  std::int64_t tokens;
  Shape state;

  /// Holds each token, in a call of its own, to the reference. Then holds a batch of the whole
  /// sequence and of its first token to those bits, on every instruction set. Describes the first
  /// fault, or returns "".
  std::string check(Operands& make) const;
};

using DeltaCase = RecurrentCase<DeltaSequence, DeltaOptions>;
using ScanCase = RecurrentCase<ScanSequence, ScanOptions>;
using ConvolutionCase = RecurrentCase<ConvolutionSequence, ConvolutionOptions>;

/// Four consecutive values of `variant` give every kind of gate, or of step.
DeltaCase delta_case(Operands& make, const RecurrentSizes& sizes, std::int64_t variant);
ScanCase scan_case(Operands& make, const RecurrentSizes& sizes, std::int64_t variant);
ConvolutionCase convolution_case(Operands& make, std::int64_t tokens, std::int64_t channels,
                                 std::int64_t taps);

}  // namespace tilefold::test
