#include "bench/mpi/job.hpp"

#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

namespace tilefold::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t least_rounds = 2;

double slowest_seconds(const std::function<void()>& call) {
  MPI_Barrier(MPI_COMM_WORLD);
  const Clock::time_point begin = Clock::now();
  call();
  double seconds = std::chrono::duration<double>(Clock::now() - begin).count();
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

/// A TraceEvent that means the same in another process: its times count from the call's start.
struct Postcard {
  TraceEvent event;
  std::array<char, 32> phase = {};
};

Trace read_postcards(std::string name, const std::vector<Postcard>& postcards) {
  static std::set<std::string> phases;  // they must live as long as string literals
  Trace trace{std::move(name)};
  for (const Postcard& postcard : postcards) {
    TraceEvent& event = trace.events.emplace_back(postcard.event);
    event.phase = phases.insert(postcard.phase.data()).first->c_str();
    trace.workers = std::max(trace.workers, event.worker + 1);
    trace.end = std::max(trace.end, event.end);
  }
  // Each lane of messages that was used gets a track, named after what it carried.
  std::map<int, int, std::greater<>> tracks;
  for (int worker = 0; worker < trace.workers; ++worker) {
    trace.worker_names.push_back(trace.worker_name(worker));
  }
  for (const TraceEvent& event : trace.events) {
    if (event.worker < 0) tracks.emplace(event.worker, 0);
  }
  for (auto& [lane, track] : tracks) track = trace.workers++;
  trace.worker_names.resize(trace.workers);
  for (TraceEvent& event : trace.events) {
    if (event.worker >= 0) continue;
    event.worker = tracks[event.worker];
    trace.worker_names[event.worker] = event.phase;
  }
  return trace;
}

}  // namespace

Job::Job() {
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks_);
}

Job::~Job() { MPI_Finalize(); }

std::vector<Timing> Job::race(std::span<const std::function<void()>> calls, double seconds) const {
  std::vector<std::vector<double>> samples(calls.size());
  double spent = 0;
  for (std::size_t round = 0; round < least_rounds || spent < seconds; ++round) {
    for (std::size_t i = 0; i < calls.size(); ++i) {
      spent += samples[i].emplace_back(slowest_seconds(calls[i]));
    }
  }
  std::vector<Timing> timings(calls.size());
  std::ranges::transform(samples, timings.begin(), summarize);
  return timings;
}

std::vector<Trace> Job::trace(const std::string& name,
                              const std::function<void(const Context&)>& call) const {
  std::mutex mutex;
  std::vector<Postcard> postcards;
  MPI_Barrier(MPI_COMM_WORLD);
  const Clock::duration start = Clock::now().time_since_epoch();
  call({.trace = [&](const TraceEvent& event) {
    const std::lock_guard lock(mutex);
    Postcard& postcard = postcards.emplace_back(Postcard{event});
    postcard.event.begin -= start;
    postcard.event.end -= start;
    std::strncpy(postcard.phase.data(), event.phase, postcard.phase.size() - 1);
  }});

  if (rank_ != 0) {
    MPI_Send(postcards.data(), int(postcards.size() * sizeof(Postcard)), MPI_BYTE, 0, 0,
             MPI_COMM_WORLD);
    return {};
  }
  std::vector<Trace> traces = {read_postcards(name + ", rank 0", postcards)};
  for (int source = 1; source < ranks_; ++source) {
    MPI_Status status;
    int bytes = 0;
    MPI_Probe(source, 0, MPI_COMM_WORLD, &status);
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    postcards.resize(bytes / sizeof(Postcard));
    MPI_Recv(postcards.data(), bytes, MPI_BYTE, source, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    traces.push_back(read_postcards(name + ", rank " + std::to_string(source), postcards));
  }
  return traces;
}

}  // namespace tilefold::bench
