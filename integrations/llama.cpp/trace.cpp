#include "trace.hpp"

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
    const std::scoped_lock lock(mutex_);
    events_.push_back(event);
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
  for (const TraceEvent& event : events_) line(event);
  events_.clear();
  line(graph);
  file_.flush();
  line({.phase = "write", .begin = graph.end, .end = std::chrono::steady_clock::now()});
}

}  // namespace tilefold::ggml
