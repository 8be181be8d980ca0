// The loops behind the ceilings, for one thread. An arithmetic probe issues the instruction set's
// densest exact multiply-add on registers alone, in enough independent chains to hide its latency.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tilefold/runtime.hpp"

namespace tilefold::bench {

struct ArithmeticProbe {
  void (*run)(std::int64_t steps) = nullptr;  ///< `steps` must be positive.
  double operations_per_step = 0;
};

/// Which way is the faster depends on the processor, by as much as a third.
enum class Reading : std::uint8_t {
  plain,       ///< Four streams, left to the hardware's prefetchers.
  prefetched,  ///< Two streams, with prefetch instructions.
  eight,       ///< Eight streams, with prefetch instructions.
  sixteen,     ///< Sixteen of those.
};

struct ProbeSet {
  ArithmeticProbe int8;
  ArithmeticProbe bfloat16;
  /// Reads all of `bytes`, a multiple of 256 KiB, from the start of a cache line.
  void (*read)(Reading way, const std::byte* memory, std::size_t bytes);
  /// Only where 16-bit sums are faster than 32-bit ones.
  ArithmeticProbe narrow = {};
  /// A second sequence, if there is one. The int8 peak is that of the faster.
  ArithmeticProbe other_int8 = {};
};

/// An instruction set with no probes of its own gets portable ones, on 128-bit vectors.
ProbeSet probes_for(Isa isa);

}  // namespace tilefold::bench
