// What the machine can do at best, and so the least time in which a piece of work can be done.
// The probes share no code with the library's kernels: see probes.hpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "bench/probes.hpp"
#include "bench/timing.hpp"
#include "support/pages.hpp"
#include "tilefold/runtime.hpp"

namespace tilefold::bench {

/// Rates per second, of all the threads together. A multiply-add is two operations.
struct Ceilings {
  double int8 = 0;
  double bfloat16 = 0;   ///< The float32 peak on an instruction set without bfloat16 products.
  double bandwidth = 0;  ///< Bytes read from memory.
  /// Integer products with 16-bit sums, which small operands such as MXFP4's allow. It is 0 on an
  /// instruction set where they are no faster.
  double narrow = 0;
};

enum class Peak : std::uint8_t { int8, bfloat16 };

/// What a call has to do, however it is written.
struct Work {
  double operations = 0;
  double bytes = 0;
  Peak peak = Peak::int8;
  bool fits_narrow = false;  ///< Whether a kernel could run it at the narrow peak.
};

double peak_rate(Peak peak, const Ceilings& ceilings);

/// max(operations / peak rate, bytes / bandwidth).
double floor_seconds(const Work& work, const Ceilings& ceilings);
/// The same with the narrow peak, where there is one and the work fits it.
std::optional<double> narrow_floor_seconds(const Work& work, const Ceilings& ceilings);
bool is_memory_bound(const Work& work, const Ceilings& ceilings);

/// A size well beyond what the caches of `threads` cores hold.
std::size_t beyond_cache_bytes(int threads);

/// Timings, and the ceilings that were measured between them.
struct Measurement {
  std::vector<Timing> timings;
  Ceilings ceilings;
};

/// The probes for the instruction set and the OpenMP threads of a Context. They hold
/// `beyond_cache_bytes` of memory, so make them once.
class Probes {
 public:
  explicit Probes(const Context& context = {});

  /// Runs `race` with the probes taking turns among the contenders.
  Measurement race(std::vector<Contender> contenders, double seconds,
                   std::size_t probe_samples = 8);

  /// The ceilings alone, in about 50 ms.
  Ceilings measure() { return race({}, 0, 24).ceilings; }

 private:
  void read_next_slice(Reading way);

  Isa isa_;
  int threads_;
  std::size_t slices_;  // per thread
  std::size_t next_slice_ = 0;
  detail::Pages memory_;
};

}  // namespace tilefold::bench
