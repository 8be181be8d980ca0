// A private instance of ggml's CPU back end. It computes the nodes that have no Op, and its threads
// are the ones that Tilefold runs on.
#pragma once

#include <memory>

#include "ggml-cpp.h"
#include "host.hpp"
#include "tilefold/runtime.hpp"

namespace tilefold::ggml {

ggml_backend_dev_t cpu_device();

class Cpu final : private Executor {
 public:
  Cpu();

  void set_threads(int count) { threads_ = count; }
  void set_abort_callback(ggml_abort_callback callback, void* data);

  /// For Tilefold's operators.
  Context context();

  /// Unless it is `parallel`, the graph runs on the calling thread alone.
  ggml_status compute(ggml_cgraph& graph, bool parallel);

 private:
  int workers() const override { return threads_; }
  void run(int count, const std::function<void(int)>& task) override;

  /// Whether ggml and Tilefold use one OpenMP runtime, and so one team of threads.
  bool shares_openmp_;
  int threads_ = GGML_DEFAULT_N_THREADS;
  int pool_size_ = 0;
  ggml_backend_set_n_threads_t set_n_threads_;
  std::unique_ptr<ggml_threadpool, void (*)(ggml_threadpool_t)> pool_;
  ggml_backend_ptr backend_;

  /// A graph of one node, in which ggml's workers run `count_` tasks.
  ggml_context_ptr tasks_memory_;
  ggml_cgraph* tasks_;
  const std::function<void(int)>* task_ = nullptr;
  int count_ = 0;
};

}  // namespace tilefold::ggml
