#include "cli/simulate/simulate.hpp"

#include <cmath>
#include <cstdio>
#include <iostream>
#include <nlohmann/json.hpp>

#include "bench/report/present.hpp"
#include "checkpoint/atomic_file.hpp"
#include "cli/names.hpp"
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
    const ascend::Chip& chip = kernel.chip;
    work = {2 * kernel.multiply_adds, kernel.least_bytes};
    ceilings.int8 = 2 * chip.multiply_adds(kernel.format) * chip.cube_cores * chip.megahertz * 1e6;
    ceilings.bandwidth = chip.memory_bandwidth;
  }

  double floor_us() const { return bench::floor_seconds(work, ceilings) * 1e6; }
  const char* side() const { return bench::is_memory_bound(work, ceilings) ? "memory" : "compute"; }
};

void add_timing(Json& json, const SimulatedKernel& kernel, const ascend::Simulation& simulation) {
  const Roofline roofline(kernel);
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
}

void print_timing(const SimulatedKernel& kernel, const ascend::Simulation& simulation) {
  const Roofline roofline(kernel);
  const PipeSummary bound = simulation.bound();
  const auto idle = [&](CoreKind kind, int all) {
    return std::to_string(simulation.idle_cores(kind)) + " of " + std::to_string(all) + " " +
           std::string(to_string(kind)) + " cores";
  };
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

/// For Perfetto: a process for each core, and a thread for each of its pipes.
std::string timeline_json(const ascend::Simulation& simulation) {
  constexpr std::size_t most_spans = 500'000;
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

std::string roofline_svg(const SimulatedKernel& kernel, double time_us) {
  const Roofline roofline(kernel);
  const std::array peaks = {
      bench::Roof{std::string(to_string(kernel.format)), roofline.ceilings.int8}};
  const std::array marks = {
      bench::Mark{roofline.work, time_us / 1e6, kernel.name, fixed(time_us, 2) + " us"}};
  return bench::draw_roofline("A model of " + kernel.chip.name + ", not a measurement",
                              "operations per byte of operands and result", peaks,
                              roofline.ceilings.bandwidth, marks);
}

}  // namespace

void write_simulation_files(const SimulatedKernel& kernel, const SimulateRequest& request) {
  if (!kernel.simulation) return;
  std::optional<detail::AtomicFile> timeline;
  std::optional<detail::AtomicFile> roofline;
  if (!request.roofline.empty()) {
    if (kernel.multiply_adds == 0) detail::fail("--roofline needs a kernel that uses the cube");
    roofline.emplace(request.roofline).write(roofline_svg(kernel, kernel.simulation->time_us));
  }
  if (!request.timeline.empty()) {
    timeline.emplace(request.timeline).write(timeline_json(*kernel.simulation));
  }
  if (timeline) timeline->commit();
  if (roofline) roofline->commit();
}

void add_simulation(Json& json, const SimulatedKernel& kernel) {
  if (kernel.simulation) add_timing(json, kernel, *kernel.simulation);
  if (kernel.faults) {
    json["faults"] = Json::array();
    for (const ascend::Fault& fault : *kernel.faults) json["faults"].push_back(to_string(fault));
  }
  if (const std::optional<Agreement>& it = kernel.agreement) {
    json["verification"] = {
        {"values", it->values}, {"different", it->different}, {"wrong", it->wrong}};
  }
}

void print_simulation(const SimulatedKernel& kernel) {
  kernel.simulation ? print_timing(kernel, *kernel.simulation)
                    : print_field("time", "none: the kernel hangs");
  if (kernel.faults || kernel.agreement) std::cout << '\n';
  if (kernel.faults) {
    print_field("check", counted(std::ssize(*kernel.faults), "fault"));
    for (const ascend::Fault& fault : *kernel.faults) std::cout << to_string(fault) << '\n';
  }
  if (const std::optional<Agreement>& it = kernel.agreement) {
    print_field("verify", counted(it->values, "value") + ": " + std::to_string(it->different) +
                              " differ from the expected, " + std::to_string(it->wrong) +
                              " by more than rounding allows");
  }
}

}  // namespace tilefold::cli
