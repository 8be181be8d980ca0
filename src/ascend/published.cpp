#include "ascend/published.hpp"

#include <algorithm>

#include "ascend/recording.hpp"

namespace tilefold::ascend::detail {
namespace {

std::vector<PublishedRun> list_runs() {
  using enum Quantity;
  const auto fp4 = [](Index m, Index k, Index n) { return MatmulShape{Format::mxfp4, m, n, k}; };
  const char* const chip = "ascend950";
  std::vector<PublishedRun> runs = {
      {chip, fp4(8448, 4096, 12288), 0, {{time_us, 1176.66}, {mte2_us, 526.0}, {cube_us, 542.0}}},
      {chip, fp4(8448, 4096, 12288), 1, {{time_us, 605.8}, {mte2_us, 577.1}, {cube_us, 508.4}}},
      {chip, fp4(256, 4096, 256), 4, {{load_cycles, 270}, {scale_load_cycles, 442}}, true},
      {chip, fp4(256, 4096, 256), 5, {{load_cycles, 233}, {scale_load_cycles, 384}}, true},
      {chip, fp4(128, 8192, 4096), 5, {{time_us, 39.53}, {mte2_us, 34.4}}},
      {chip, fp4(128, 8192, 4096), 6, {{time_us, 36.76}, {mte2_us, 31.27}}},
      {chip, fp4(128, 4096, 81920), 6, {{time_us, 183.87}, {mte2_us, 178.35}}},
      {chip, fp4(128, 4096, 81920), 7, {{time_us, 170.07}, {mte2_us, 164.25}}}};
  const auto add_w8a8 = [&](Index m, Index n, Index k, double streamed, double resident) {
    runs.push_back({"ascend910b1", {Format::int8, m, n, k}, 6, {{time_us, streamed}}});
    runs.push_back({"ascend910b1", {Format::int8, m, n, k}, 7, {{time_us, resident}}});
  };
  add_w8a8(512, 4096, 1024, 33.26, 31.73);
  add_w8a8(128, 16384, 1024, 38.68, 37.05);
  add_w8a8(1024, 4096, 1024, 42.66, 41.96);
  add_w8a8(512, 8192, 1024, 52.36, 44.05);
  add_w8a8(128, 16384, 2048, 53.77, 52.75);
  return runs;
}

/// On one core, whose MTE1 loads elements and then their scales, in turn.
double mean_load_us(const Simulation& simulation, bool with_scales) {
  double total = 0;
  int loads = 0;
  for (const Span& span : simulation.spans) {
    if (span.pipe != Pipe::mte1) continue;
    if (loads++ % 2 == 0 || with_scales) total += span.end_us - span.begin_us;
  }
  return 2 * total / loads;
}

}  // namespace

std::string_view to_string(Quantity quantity) {
  constexpr std::array names = {"time_us", "mte2_us", "cube_us", "load_cycles",
                                "scale_load_cycles"};
  return names.at(static_cast<std::size_t>(quantity));
}

std::span<const PublishedRun> published_runs() {
  static const std::vector<PublishedRun> runs = list_runs();
  return runs;
}

Program shape_only_matmul(const Chip& chip, const MatmulShape& shape, const Tiling& tiling) {
  return matmul_kernel(chip, {shape.format, {shape.m, shape.k}, nullptr},
                       {shape.format, {shape.n, shape.k}, nullptr},
                       {Format::bfloat16, {shape.m, shape.n}, nullptr}, tiling);
}

Program program_of(const PublishedRun& run, const Chip& chip) {
  Tiling tiling = plan_tiling(chip, run.shape, {run.step});
  if (run.one_tile) tiling.tail_balance = false;
  return shape_only_matmul(chip, run.shape, tiling);
}

std::vector<double> measure(const PublishedRun& run, const Program& program) {
  const Simulation simulation = simulate(program, {.timeline = run.one_tile});
  std::vector<double> values;
  for (const auto& [quantity, published] : run.figures) {
    if (quantity == Quantity::time_us) {
      values.push_back(simulation.time_us);
    } else if (quantity == Quantity::mte2_us || quantity == Quantity::cube_us) {
      const Pipe pipe = quantity == Quantity::mte2_us ? Pipe::mte2 : Pipe::mmad;
      values.push_back(simulation.summary(CoreKind::cube, pipe).mean_busy_us);
    } else {
      values.push_back(mean_load_us(simulation, quantity == Quantity::scale_load_cycles) *
                       program.chip().megahertz);
    }
  }
  return values;
}

std::vector<Constant> fitted_constants(std::string_view chip) {
  const Constant launch{"launch_us", &Chip::launch_us, 10};
  const Constant efficiency{"memory_efficiency", &Chip::memory_efficiency, 0.8, true, 0.8};
  if (chip == "ascend910b1") {
    return {launch, efficiency, {"l2_bandwidth", &Chip::l2_bandwidth, 4e12, true}};
  }
  if (chip != "ascend950") return {};
  return {launch,
          efficiency,
          {"l2_latency_us", &Chip::l2_latency_us, 0.1},
          {"memory_latency_us", &Chip::memory_latency_us, 0.3},
          {"setup_cycles", &Chip::setup_cycles, 50},
          {"bank_penalty", &Chip::bank_penalty, 0.5}};
}

}  // namespace tilefold::ascend::detail
