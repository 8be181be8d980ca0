#include "cli/run/speed.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "plan/hardware.hpp"

namespace tilefold::cli {
namespace {

/// The share of the weights that the caches could keep from one call to the next, at most.
double cached_share(std::span<const Pass> passes) {
  const detail::Caches& caches = detail::host_caches();
  double weights = 0;
  for (const Pass& pass : passes) weights += static_cast<double>(pass.ranks.packed_bytes());
  return std::min(1.0, static_cast<double>(caches.l3 + threads() * caches.l2) / weights);
}

void find_floor(std::span<const Pass> passes, const bench::Ceilings& ceilings, Speed& speed) {
  Floor floor{.bytes_per_second = ceilings.bandwidth};
  double computing = 0;
  double bytes = 0;
  for (const Pass& pass : passes) {
    const bench::Work work = bench::experts_work(pass.part.experts, pass.routes.routing());
    const double peak =
        std::max(bench::peak_rate(work.peak, ceilings), work.fits_narrow ? ceilings.narrow : 0);
    floor.operations += work.operations;
    computing += work.operations / peak;
    bytes += work.bytes;
  }
  floor.operations_per_second = floor.operations / computing;
  const double cached = cached_share(passes);
  const double reading = bytes * (1 - cached) / ceilings.bandwidth;
  floor.memory_bound = reading > computing;
  floor.seconds = std::max(reading, computing);
  if (cached > 0.1 && bytes / ceilings.bandwidth > computing) {
    speed.notes.push_back("the caches can hold " + percent(cached) +
                          " of the weights, and the floor takes that share to cost no reading");
  }
  if (floor.seconds > speed.timing.seconds) {
    floor.seconds = speed.timing.seconds;
    speed.notes.emplace_back(
        "the layer ran faster than the machine's measured limits allow, so those were measured too "
        "low, and the floor shown is the layer's own time");
  }
  speed.floor = floor;
}

}  // namespace

// Each call renames the experts, so that with few tokens the weights still come from memory.
Speed measure(std::span<const Pass> passes, const View& x, double seconds) {
  std::vector<std::vector<bench::Routes>> rotations;
  for (const Pass& pass : passes) {
    rotations.push_back(bench::rotations(pass.routes, pass.part.info.expert_count));
  }
  Tensor out(Format::float32, x.shape);
  std::size_t turn = 0;
  const auto call = [&] {
    for (std::size_t i = 0; i < passes.size(); ++i) {
      passes[i].ranks.run(x, rotations[i][turn % rotations[i].size()].routing(), out);
    }
    ++turn;
  };
  if (passes.front().ranks.count() > 1) {
    return {bench::race(std::vector<bench::Contender>{{call}}, seconds).front()};
  }
  const bench::Measurement measured = bench::Probes().race({{call}}, seconds);
  Speed speed{measured.timings.front()};
  find_floor(passes, measured.ceilings, speed);
  return speed;
}

void print_speed(const Speed& speed, std::int64_t tokens) {
  const double seconds = speed.timing.seconds;
  const auto giga = [](double rate) { return fixed(rate / 1e9, 0); };
  const std::string rate =
      speed.floor ? ", " + giga(speed.floor->operations / seconds) + " Gop/s" : "";
  print_field("time", fixed(seconds * 1e3, 3) +
                          " ms: " + fixed(static_cast<double>(tokens) / seconds, 0) + " tokens/s" +
                          rate + " (best tenth of " + std::to_string(speed.timing.samples) +
                          " calls; the median is " + percent(speed.timing.spread) + " slower)");
  if (!speed.floor) return;
  const Floor& floor = *speed.floor;
  const std::string ceiling = floor.memory_bound
                                  ? "memory at " + giga(floor.bytes_per_second) + " GB/s"
                                  : "a peak of " + giga(floor.operations_per_second) + " Gop/s";
  print_field("floor", fixed(floor.seconds * 1e3, 3) + " ms, set by " + ceiling);
  print_field("speed", percent(floor.seconds / seconds) + " of the floor");
}

Json to_json(const Speed& speed) {
  Json document = {{"seconds", speed.timing.seconds},
                   {"spread", speed.timing.spread},
                   {"calls", speed.timing.samples}};
  if (!speed.floor) return document;
  const Floor& floor = *speed.floor;
  document.update({{"floor_seconds", floor.seconds},
                   {"share_of_floor", floor.seconds / speed.timing.seconds},
                   {"bound", floor.memory_bound ? "memory" : "compute"},
                   {"peak_ops_per_second", floor.operations_per_second},
                   {"bytes_per_second", floor.bytes_per_second}});
  return document;
}

}  // namespace tilefold::cli
