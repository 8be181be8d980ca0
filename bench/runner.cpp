#include "bench/runner.hpp"

#include <algorithm>
#include <fstream>
#include <mutex>
#include <sstream>

#include "bench/report/present.hpp"
#include "checkpoint/text.hpp"

namespace tilefold::bench {
namespace {

std::string processor_name() {
  std::ifstream description("/proc/cpuinfo");
  for (std::string line; std::getline(description, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) {
      return detail::printable(line.substr(colon + 2));
    }
  }
  return "unnamed processor";
}

bool has_every_word(std::string_view name, const std::string& filter) {
  std::istringstream words(filter);
  for (std::string word; words >> word;) {
    if (name.find(word) == std::string_view::npos) return false;
  }
  return true;
}

}  // namespace

Runner::Runner(Settings settings)
    : settings_(std::move(settings)),
      context_{.threads = threads(), .isa = isa(), .tuning = settings_.tuning},
      probes_(context_),
      report_{processor_name(), std::string(to_string(isa())), threads(), probes_.measure()} {}

bool Runner::wants(std::string_view name) const {
  const auto matches = [name](const std::string& filter) { return has_every_word(name, filter); };
  return settings_.filters.empty() || std::ranges::any_of(settings_.filters, matches);
}

Measurement Runner::race(std::vector<Contender> contenders, double budgets) {
  Measurement measurement = probes_.race(std::move(contenders), settings_.seconds * budgets);
  for (const auto rate :
       {&Ceilings::int8, &Ceilings::bfloat16, &Ceilings::bandwidth, &Ceilings::narrow}) {
    report_.ceilings.*rate = std::max(report_.ceilings.*rate, measurement.ceilings.*rate);
  }
  return measurement;
}

Result Runner::measure(const std::string& name, const Work& work, const Call& ours,
                       const std::vector<Entrant>& entrants) {
  std::vector<Contender> contenders = {{[&] { ours(context_); }}};
  for (const Entrant& entrant : entrants) contenders.push_back({entrant.call});
  const Measurement measurement = race(std::move(contenders));

  Result result{name, work, measurement.ceilings, measurement.timings.front()};
  for (const Entrant& entrant : entrants) {
    Rival& rival = result.rivals.emplace_back(entrant.rival);
    rival.timing = measurement.timings[result.rivals.size()];
    if (entrant.check) rival.fault = entrant.check();
    if (rival.fault && !rival.is_peer) result.fault = rival.name + ": " + *rival.fault;
  }
  if (settings_.trace) trace(name, ours);
  return result;
}

void Runner::trace(const std::string& name, const Call& call) {
  Trace& recorded = report_.traces.emplace_back(Trace{name, context_.threads});
  std::mutex mutex;
  Context context = context_;
  context.trace = [&](const TraceEvent& event) {
    const std::scoped_lock lock(mutex);
    recorded.events.push_back(event);
  };
  // The first call wakes the threads and makes room for the events.
  for (int attempt = 0; attempt < 2; ++attempt) {
    recorded.events.clear();
    recorded.begin = std::chrono::steady_clock::now();
    call(context);
    recorded.end = std::chrono::steady_clock::now();
  }
}

void Runner::add(Table table) {
  if (table.results.empty()) return;
  if (settings_.print) settings_.print(to_text(table));
  report_.tables.push_back(std::move(table));
}

void Runner::add(Ladder ladder) {
  if (ladder.rungs.empty() || ladder.rungs.front().results.empty()) return;
  if (settings_.print) settings_.print(to_text(ladder));
  report_.ladders.push_back(std::move(ladder));
}

}  // namespace tilefold::bench
