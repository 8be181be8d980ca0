// What computes the graphs that are given to one of the host's CPU back ends.
#pragma once

#include <map>
#include <unordered_map>

#include "cpu.hpp"
#include "recorder.hpp"
#include "trace.hpp"

namespace tilefold::ggml {

class Backend {
 public:
  explicit Backend(ggml_backend& host) : cpu_(host) {}

  /// The scheduler calls this for each new graph, before it gives the nodes their memory.
  void optimize(ggml_cgraph& graph);

  ggml_status compute(ggml_cgraph& graph);

  /// As in "ran 4 matmul, 2 attention", or nothing if no Op has run.
  std::string calls() const;

 private:
  /// Nodes that one team runs: Tilefold's by a Program, or else ggml's own.
  struct Stretch {
    std::optional<Program> program;
    ggml_cgraph nodes = {};
    bool parallel = false;
  };

  /// A decode step is usually one stretch.
  struct Recording {
    int threads = 0;
    Recorder::Kept kept = {};
    std::vector<Stretch> stretches = {};
    std::map<const Op*, std::int64_t> calls = {};
  };

  Recording record(const ggml_cgraph& graph);
  ggml_status run(ggml_cgraph& graph, Recording& recording);

  Cpu cpu_;
  Trace trace_;
  /// By their count of threads, which llama.cpp may choose apart for prompts.
  std::map<int, Crew> crews_;
  Resources resources_;
  std::unordered_map<std::uint64_t, Recording> recordings_;
  std::map<const Op*, std::int64_t> calls_;
  bool reported_ = false;
};

}  // namespace tilefold::ggml
