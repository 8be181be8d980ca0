// What computes the graphs that are given to one of the host's CPU back ends.
#pragma once

#include <map>
#include <unordered_map>

#include "cpu.hpp"
#include "plan.hpp"

namespace tilefold::ggml {

class Backend {
 public:
  explicit Backend(ggml_backend& host) : cpu_(host) {}

  /// The scheduler calls this for each new graph, before it gives the nodes their memory.
  void optimize(ggml_cgraph& graph);

  ggml_status compute(ggml_cgraph& graph);

  /// As in "ran 4 matmul, 2 attention, on ggml's threads", or nothing if no Op has run.
  std::string calls() const;

 private:
  ggml_status run(ggml_cgraph& graph, const std::vector<Piece>& pieces);
  void run(const Piece& piece);

  Cpu cpu_;
  std::unordered_map<std::uint64_t, std::vector<Piece>> plans_;
  Resources resources_;
  std::vector<std::vector<std::byte>> copies_;
  std::map<const Op*, std::int64_t> calls_;
  bool reported_ = false;
};

}  // namespace tilefold::ggml
