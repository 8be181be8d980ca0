// The norms, rotary embeddings, sums and cache writes between a decode step's matmuls are too small
// to share. Whichever worker gets there first runs them, by calling ggml's own function for each
// op, so the workers need not leave their parallel region.
#pragma once

#include <vector>

#include "recorder.hpp"

namespace tilefold::ggml {

class SmallNodes {
 public:
  /// Nothing, unless the host has such a function for each node of `part` that computes. `alone`
  /// is a pool of one thread, in which any barrier returns at once.
  static std::optional<SmallNodes> find(const ggml_cgraph& part, ggml_threadpool* alone);

  void add_to(Recorder recorder) &&;

 private:
  struct Node {
    ggml_compute_forward_t function;
    ggml_tensor* tensor;
  };

  void compute();

  std::vector<Node> nodes_;
  std::vector<std::byte> scratch_;
  ggml_threadpool* pool_ = nullptr;
};

}  // namespace tilefold::ggml
