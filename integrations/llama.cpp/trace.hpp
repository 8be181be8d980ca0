// If TILEFOLD_LLAMA_TRACE names a file, every piece of work is appended to it, one to a line.
// docs/threads.md describes the columns, and benchmarks/replay.py reads them.
#pragma once

#include <fstream>
#include <mutex>
#include <vector>

#include "tilefold/runtime.hpp"

namespace tilefold::ggml {

class Trace {
 public:
  /// Throws if the variables are wrong.
  Trace();

  /// Makes a context report to this Trace, if it is on.
  Context attach(Context context);

  /// Calls `compute`, and writes what it did.
  template <typename Compute>
  auto of_graph(const Compute& compute) {
    if (!file_.is_open()) return compute();
    const auto begin = std::chrono::steady_clock::now();
    const auto status = compute();
    write({.phase = "graph", .begin = begin, .end = std::chrono::steady_clock::now()});
    return status;
  }

 private:
  void write(const TraceEvent& graph);

  std::ofstream file_;
  /// From TILEFOLD_LLAMA_TRACE_WORKERS: plan for so many, and let none take another's share.
  int workers_ = 0;
  std::mutex mutex_;
  std::vector<TraceEvent> events_;
};

}  // namespace tilefold::ggml
