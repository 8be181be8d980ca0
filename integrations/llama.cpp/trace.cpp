#include "trace.hpp"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace tilefold::ggml {

Trace::Trace() {
  const char* path = std::getenv("TILEFOLD_LLAMA_TRACE");
  if (path == nullptr || *path == '\0') return;
  file_.open(path, std::ios::app);
  if (!file_) throw std::runtime_error(std::string("TILEFOLD_LLAMA_TRACE: cannot write ") + path);
  const char* variable = std::getenv("TILEFOLD_LLAMA_TRACE_WORKERS");
  const std::string_view text = variable == nullptr ? "" : variable;
  if (!text.empty() && (std::from_chars(text.begin(), text.end(), workers_).ptr != text.end() ||
                        workers_ < 1 || workers_ > max_threads)) {
    throw std::runtime_error("TILEFOLD_LLAMA_TRACE_WORKERS must be a number from 1 to " +
                             std::to_string(max_threads));
  }
}

Context Trace::attach(Context context) {
  if (!file_.is_open()) return context;
  context.trace = [this](const TraceEvent& event) {
    static std::atomic<std::size_t> threads = 0;
    thread_local const std::size_t thread = threads++;
    Log& log = logs_[thread % logs_.size()];
    const std::scoped_lock lock(log.mutex);
    log.events.push_back(event);
  };
  if (workers_ > 0) {
    context.threads = workers_;
    context.tuning.work_stealing = false;
  }
  return context;
}

void Trace::write(const TraceEvent& graph) {
  const auto line = [this](const TraceEvent& event) {
    file_ << event.phase << '\t' << event.worker << '\t' << event.group << '\t' << event.rows;
    for (const auto time : {event.begin, event.end})
      file_ << '\t' << std::chrono::nanoseconds(time.time_since_epoch()).count();
    file_ << '\n';
  };
  std::vector<TraceEvent> events;
  for (Log& log : logs_) {
    events.insert(events.end(), log.events.begin(), log.events.end());
    log.events.clear();
  }
  // Of those that end together, the outer one began first and comes last.
  std::ranges::stable_sort(events, {}, [](const TraceEvent& event) {
    return std::pair(event.end, event.end - event.begin);
  });
  for (const TraceEvent& event : events) line(event);
  line(graph);
  file_.flush();
  line({.phase = "write", .begin = graph.end, .end = std::chrono::steady_clock::now()});
}

}  // namespace tilefold::ggml
