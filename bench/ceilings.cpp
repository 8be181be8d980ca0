#include "bench/ceilings.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <new>

#include "bench/probes.hpp"

namespace tilefold::bench {
namespace {

constexpr std::size_t mebibyte = std::size_t{1} << 20;
constexpr std::size_t huge_page = 2 * mebibyte;
/// What one thread reads, and the steps that it computes, in one sample of about half a
/// millisecond.
constexpr std::size_t slice_bytes = 16 * mebibyte;
constexpr std::int64_t probe_steps = 200'000;

template <typename Task>
void on_each_thread(int threads, const Task& task) {
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int thread = 0; thread < threads; ++thread) task(static_cast<std::size_t>(thread));
}

std::byte* allocate_huge_pages(std::size_t bytes) {
  void* memory = std::aligned_alloc(huge_page, bytes);
  if (memory == nullptr) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return static_cast<std::byte*>(memory);
}

}  // namespace

double peak_rate(Peak peak, const Ceilings& ceilings) {
  return peak == Peak::int8 ? ceilings.int8 : ceilings.bfloat16;
}

double floor_seconds(const Work& work, const Ceilings& ceilings) {
  return std::max(work.operations / peak_rate(work.peak, ceilings),
                  work.bytes / ceilings.bandwidth);
}

bool is_memory_bound(const Work& work, const Ceilings& ceilings) {
  return work.bytes / ceilings.bandwidth > work.operations / peak_rate(work.peak, ceilings);
}

std::size_t beyond_cache_bytes(int threads) {
  // Not sysconf, which on a chiplet processor adds up caches that these cores cannot use.
  std::size_t last_level_kibibytes = 0;
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index3/size") >> last_level_kibibytes;
  return std::max({384 * mebibyte, 32 * mebibyte * static_cast<std::size_t>(threads),
                   3 * last_level_kibibytes * 1024});
}

Probes::Probes(const Context& context)
    : isa_(context.isa ? *context.isa : isa()),
      threads_(context.threads > 0 ? context.threads : threads()),
      slices_(beyond_cache_bytes(threads_) / slice_bytes / threads_),
      memory_(allocate_huge_pages(slice_bytes * slices_ * threads_)) {
  const std::size_t share = slice_bytes * slices_;
  on_each_thread(threads_, [&](std::size_t thread) {
    std::memset(memory_.get() + thread * share, 0x5A, share);
  });
}

void Probes::read_next_slice() {
  const auto read = probes_for(isa_).read;
  on_each_thread(threads_, [&](std::size_t thread) {
    read(memory_.get() + (thread * slices_ + next_slice_) * slice_bytes, slice_bytes);
  });
  next_slice_ = (next_slice_ + 1) % slices_;
}

Measurement Probes::race(std::vector<Contender> contenders, double seconds) {
  return race(std::move(contenders), seconds, 8);
}

Ceilings Probes::measure() { return race({}, 0, 24).ceilings; }

Measurement Probes::race(std::vector<Contender> contenders, double seconds,
                         std::size_t probe_samples) {
  const ProbeSet probes = probes_for(isa_);
  const std::size_t count = contenders.size();
  for (const ArithmeticProbe& probe : {probes.int8, probes.bfloat16}) {
    const auto call = [this, probe] {
      on_each_thread(threads_, [probe](std::size_t) { probe.run(probe_steps); });
    };
    contenders.push_back({call, probe_samples, true});
  }
  contenders.push_back({[this] { read_next_slice(); }, probe_samples, true});

  std::vector<Timing> timings = bench::race(contenders, seconds);
  const auto rate = [&](std::size_t probe, double per_thread) {
    return per_thread * threads_ / timings[count + probe].seconds;
  };
  const Ceilings ceilings{rate(0, probes.int8.operations_per_step * probe_steps),
                          rate(1, probes.bfloat16.operations_per_step * probe_steps),
                          rate(2, slice_bytes)};
  timings.resize(count);
  return {timings, ceilings};
}

}  // namespace tilefold::bench
