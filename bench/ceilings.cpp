#include "bench/ceilings.hpp"

#include <algorithm>
#include <cstring>
#include <fstream>

namespace tilefold::bench {
namespace {

constexpr std::size_t mebibyte = std::size_t{1} << 20;
/// What one thread reads in one sample, which lasts about a millisecond.
constexpr std::size_t slice_bytes = 16 * mebibyte;
/// What it computes in one, which lasts from a tenth of that to a few times as long.
constexpr double probe_operations = 1e8;

template <typename Task>
void on_each_thread(int threads, const Task& task) {
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int thread = 0; thread < threads; ++thread) task(static_cast<std::size_t>(thread));
}

}  // namespace

double peak_rate(Peak peak, const Ceilings& ceilings) {
  return peak == Peak::int8 ? ceilings.int8 : ceilings.bfloat16;
}

double floor_seconds(const Work& work, const Ceilings& ceilings) {
  return std::max(work.operations / peak_rate(work.peak, ceilings),
                  work.bytes / ceilings.bandwidth);
}

std::optional<double> narrow_floor_seconds(const Work& work, const Ceilings& ceilings) {
  if (!work.fits_narrow || ceilings.narrow == 0) return {};
  return std::max(work.operations / ceilings.narrow, work.bytes / ceilings.bandwidth);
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
      memory_(slice_bytes * slices_ * threads_) {
  const std::size_t share = slice_bytes * slices_;
  on_each_thread(threads_, [&](std::size_t thread) {
    std::memset(memory_.data() + thread * share, 0x5A, share);
  });
}

void Probes::read_next_slice(Reading way) {
  const auto read = probes_for(isa_).read;
  on_each_thread(threads_, [&](std::size_t thread) {
    read(way, memory_.data() + (thread * slices_ + next_slice_) * slice_bytes, slice_bytes);
  });
  next_slice_ = (next_slice_ + 1) % slices_;
}

Measurement Probes::race(std::vector<Contender> contenders, double seconds,
                         std::size_t probe_samples) {
  const ProbeSet probes = probes_for(isa_);
  const std::size_t count = contenders.size();
  std::vector<double Ceilings::*> rates;
  const auto add = [&](double Ceilings::*rate, std::function<void()> call) {
    rates.push_back(rate);
    contenders.push_back({std::move(call), probe_samples, true});
  };
  const auto add_arithmetic = [&](double Ceilings::*rate, const ArithmeticProbe& probe) {
    if (probe.run == nullptr) return;
    const auto steps = static_cast<std::int64_t>(probe_operations / probe.operations_per_step);
    add(rate, [=, this] { on_each_thread(threads_, [&](std::size_t) { probe.run(steps); }); });
  };
  add_arithmetic(&Ceilings::int8, probes.int8);
  add_arithmetic(&Ceilings::int8, probes.other_int8);
  add_arithmetic(&Ceilings::bfloat16, probes.bfloat16);
  add_arithmetic(&Ceilings::narrow, probes.narrow);
  for (const Reading way :
       {Reading::plain, Reading::prefetched, Reading::eight, Reading::sixteen}) {
    add(&Ceilings::bandwidth, [this, way] { read_next_slice(way); });
  }

  std::vector<Timing> timings = bench::race(contenders, seconds);
  Ceilings ceilings;
  for (std::size_t i = 0; i < rates.size(); ++i) {
    const double amount = rates[i] == &Ceilings::bandwidth ? slice_bytes : probe_operations;
    double& rate = ceilings.*rates[i];
    rate = std::max(rate, amount * threads_ / timings[count + i].seconds);
  }
  timings.resize(count);
  return {timings, ceilings};
}

}  // namespace tilefold::bench
