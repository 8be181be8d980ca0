#include "simulate_report.hpp"

#include <cmath>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "ascend/published.hpp"
#include "bench/json.hpp"
#include "bench/roofline.hpp"
#include "plan_chip.hpp"
#include "support/fail.hpp"

namespace tilefold::cli {
namespace {

using ascend::CoreKind;
using ascend::PipeSummary;

std::string pipe_name(const PipeSummary& pipe) {
  return std::string(to_string(pipe.kind)).append(" ").append(to_string(pipe.pipe));
}

/// The roofline's view of a kernel.
struct Roofline {
  bench::Work work;
  bench::Ceilings ceilings;

  explicit Roofline(const SimulatedKernel& kernel) {
    const auto& [format, m, n, k] = kernel.shape;
    const ascend::Chip& chip = kernel.chip;
    work = {2 * double(m) * double(n) * double(k), kernel.least_bytes};
    ceilings.int8 = 2 * chip.multiply_adds(format) * chip.cube_cores * chip.megahertz * 1e6;
    ceilings.bandwidth = chip.memory_bandwidth;
  }

  double floor_us() const { return bench::floor_seconds(work, ceilings) * 1e6; }
  const char* side() const { return bench::is_memory_bound(work, ceilings) ? "memory" : "compute"; }
};

Json published_json(const ascend::Chip& original, bool refit) {
  using namespace ascend::detail;
  const Refit fit = refit ? ascend::detail::refit(original) : Refit{original, {}, {}};
  Json json = {{"chip", original.name}};
  for (const Constant& constant : fitted_constants(original.name)) {
    json["fitted_constants"][constant.name] = fit.chip.*constant.member;
  }
  Json& figures = json["figures"];
  for (const PublishedRun& run : published_runs()) {
    if (run.chip != original.name) continue;
    const std::vector<double> values = measure(run, program_of(run, fit.chip));
    for (std::size_t i = 0; i < values.size(); ++i) {
      const auto [quantity, published] = run.figures[i];
      Json figure = {{"format", to_string(run.shape.format)},
                     {"m", run.shape.m},
                     {"n", run.shape.n},
                     {"k", run.shape.k},
                     {"step", run.step},
                     {"quantity", to_string(quantity)},
                     {"published", published},
                     {"model", values[i]},
                     {"error", values[i] / published - 1}};
      if (refit) {
        figure["error_without_run"] = fit.without_run[figures.size()];
        figure["error_without_pair"] = fit.without_pair[figures.size()];
      }
      figures.push_back(figure);
    }
  }
  return json;
}

void print_published_table(const Json& chip) {
  std::printf("%s\n", chip["chip"].get<std::string>().c_str());
  for (const auto& [name, value] : chip["fitted_constants"].items()) {
    std::printf("  %-18s %.3g\n", name.c_str(), value.get<double>());
  }
  const Json& figures = chip["figures"];
  std::vector<const char*> errors = {"error"};
  if (figures.front().contains("error_without_run")) {
    errors.insert(errors.end(), {"error_without_run", "error_without_pair"});
  }
  std::printf("\n%6s %6s %6s %4s  %-17s %9s %9s", "M", "N", "K", "step", "quantity", "published",
              "model");
  for (const char* error : errors) std::printf(" %18s", error);
  for (const Json& row : figures) {
    std::printf("\n%6d %6d %6d %4d  %-17s %9.2f %9.2f", row["m"].get<int>(), row["n"].get<int>(),
                row["k"].get<int>(), row["step"].get<int>(),
                row["quantity"].get<std::string>().c_str(), row["published"].get<double>(),
                row["model"].get<double>());
    for (const char* error : errors) std::printf(" %+17.1f%%", 100 * row[error].get<double>());
  }
  std::printf("\n%64s", "mean magnitude");
  for (const char* error : errors) {
    double total = 0;
    for (const Json& row : figures) total += std::abs(row[error].get<double>());
    std::printf(" %17.1f%%", 100 * total / double(figures.size()));
  }
  std::printf("\n\n");
}

}  // namespace

Json simulation_json(const SimulatedKernel& kernel) {
  const ascend::Simulation& simulation = kernel.simulation;
  const Roofline roofline(kernel);
  Json json = chip_plan_json(kernel.chip, kernel.shape, kernel.tiling);
  json["time_us"] = simulation.time_us;
  json["launch_us"] = kernel.chip.launch_us;
  json["bound"] = pipe_name(simulation.bound());
  for (const PipeSummary& pipe : simulation.summaries()) {
    json["pipes"][pipe_name(pipe)] = {{"mean_busy_us", pipe.mean_busy_us},
                                      {"max_busy_us", pipe.max_busy_us},
                                      {"max_bytes", pipe.max_bytes},
                                      {"total_bytes", pipe.total_bytes}};
  }
  json["bytes"] = {{"memory", simulation.memory_bytes},
                   {"l2", simulation.l2_bytes},
                   {"link", simulation.link_bytes}};
  json["idle_cores"] = {{"cube", simulation.idle_cores(CoreKind::cube)},
                        {"vector", simulation.idle_cores(CoreKind::vector)}};
  json["roofline"] = {{"operations", roofline.work.operations},
                      {"bytes", roofline.work.bytes},
                      {"floor_us", roofline.floor_us()},
                      {"bound", roofline.side()}};
  return json;
}

void print_simulation(const SimulatedKernel& kernel) {
  const ascend::Simulation& simulation = kernel.simulation;
  const Roofline roofline(kernel);
  const PipeSummary bound = simulation.bound();
  const auto idle = [&](CoreKind kind, int all) {
    return std::to_string(simulation.idle_cores(kind)) + " of " + std::to_string(all) + " " +
           std::string(to_string(kind)) + " cores";
  };
  print_problem(kernel.chip, kernel.shape, kernel.tiling);
  print_field("time", fixed(simulation.time_us, 2) + " us, of which the launch is " +
                          fixed(kernel.chip.launch_us, 2));
  print_field("bound", pipe_name(bound) + ", busy for " +
                           percent(bound.max_busy_us / simulation.time_us) + " of the time");
  print_field("roofline", percent(roofline.floor_us() / simulation.time_us) + " of the " +
                              roofline.side() + " roof");
  print_field(
      "moved",
      byte_size(simulation.memory_bytes) + " from or to memory, " + byte_size(simulation.l2_bytes) +
          " within L2" +
          (simulation.link_bytes > 0 ? ", " + byte_size(simulation.link_bytes) + " sent" : ""));
  print_field("idle",
              idle(CoreKind::cube, kernel.chip.cube_cores) + ", " +
                  idle(CoreKind::vector, kernel.chip.cube_cores * ascend::vectors_per_cube));
  std::printf("\n%-13s %13s %13s %18s\n", "pipe", "mean busy us", "most busy us",
              "most bytes a core");
  for (const PipeSummary& pipe : simulation.summaries()) {
    std::printf("%-13s %13.2f %13.2f %18s\n", pipe_name(pipe).c_str(), pipe.mean_busy_us,
                pipe.max_busy_us, std::to_string(pipe.max_bytes).c_str());
  }
}

std::string simulation_timeline(const SimulatedKernel& kernel) {
  constexpr std::size_t most_spans = 500'000;
  const ascend::Simulation& simulation = kernel.simulation;
  if (simulation.spans.size() > most_spans) {
    detail::fail("the timeline would have ", simulation.spans.size(), " spans, and the limit is ",
                 most_spans, ": simulate a smaller shape");
  }
  const auto time = [](double us) {
    return std::chrono::steady_clock::time_point(std::chrono::nanoseconds(std::llround(us * 1e3)));
  };
  std::vector<bench::Trace> traces;
  std::vector<std::array<int, ascend::pipe_count>> workers;
  for (const ascend::CoreUse& core : simulation.cores) {
    bench::Trace& trace = traces.emplace_back();
    trace.name = std::string(to_string(core.kind)) + " core " + std::to_string(core.index);
    auto& worker_of = workers.emplace_back();
    for (int pipe = 0; pipe < ascend::pipe_count; ++pipe) {
      if (core.pipes[pipe].instructions == 0) continue;
      worker_of[pipe] = trace.workers++;
      trace.worker_names.emplace_back(to_string(static_cast<ascend::Pipe>(pipe)));
    }
  }
  for (const ascend::Span& span : simulation.spans) {
    const ascend::Buffer& target = span.target;
    traces[span.core].events.push_back({span.name, workers[span.core][static_cast<int>(span.pipe)],
                                        0, target.first_row, target.height, target.first_column,
                                        target.width, time(span.begin_us), time(span.end_us)});
  }
  std::erase_if(traces, [](const bench::Trace& trace) { return trace.events.empty(); });
  return bench::trace_json(traces).dump() + '\n';
}

std::string simulation_roofline(const SimulatedKernel& kernel) {
  const Roofline roofline(kernel);
  const auto& [format, m, n, k] = kernel.shape;
  const std::string name =
      "M " + std::to_string(m) + ", N " + std::to_string(n) + ", K " + std::to_string(k);
  const double time_us = kernel.simulation.time_us;
  const std::array peaks = {bench::Roof{std::string(to_string(format)), roofline.ceilings.int8}};
  const std::array marks = {
      bench::Mark{roofline.work, time_us / 1e6, name, fixed(time_us, 2) + " us"}};
  return bench::draw_roofline("A model of " + kernel.chip.name + ", not a measurement",
                              "operations per byte of operands and result", peaks,
                              roofline.ceilings.bandwidth, marks);
}

void print_published(const std::string& chip, bool refit, const Common& common) {
  Json all = Json::array();
  for (const ascend::Chip& each : ascend::chips()) {
    if (ascend::detail::fitted_constants(each.name).empty()) continue;
    if (chip.empty() || chip == each.name) all.push_back(published_json(each, refit));
  }
  if (all.empty()) detail::fail("no times are published for ", chip);
  if (common.json) return print_json({{"chips", all}});
  for (const Json& each : all) print_published_table(each);
}

}  // namespace tilefold::cli
