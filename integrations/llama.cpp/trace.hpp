// If TILEFOLD_LLAMA_TRACE names a file, every piece of work is appended to it, one to a line.
// docs/threads.md describes the columns, and benchmarks/replay.py reads them.
#pragma once

#include <array>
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
  struct alignas(64) Log {
    std::mutex mutex;
    std::vector<TraceEvent> events;
  };

  void write(const TraceEvent& graph);

  std::ofstream file_;
  /// From TILEFOLD_LLAMA_TRACE_WORKERS: plan for so many, and let none take another's share.
  int workers_ = 0;
  /// Threads take these in turn, since one that they shared would slow them all.
  std::array<Log, 64> logs_;
};

}  // namespace tilefold::ggml
