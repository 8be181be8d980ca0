// One of the host's CPU back ends, as it was before the plug-in came. It computes the nodes that
// have no Op. Its threads are the only ones that Tilefold runs on, with the cores, the priority and
// the polling that the host gave them.
#pragma once

#include <vector>

#include "host.hpp"
#include "tilefold/program.hpp"

namespace tilefold::ggml {

class Cpu final : public Executor {
 public:
  explicit Cpu(ggml_backend& backend);
  Cpu(const Cpu&) = delete;
  Cpu& operator=(const Cpu&) = delete;

  bool wants_reference() const { return settings_->use_ref; }

  /// Exactly as without the plug-in.
  ggml_status compute_whole(ggml_cgraph& graph) { return compute_(backend_, &graph); }

  /// One of many parts of a graph. Unless it is `parallel`, it runs on the calling thread alone.
  ggml_status compute_part(ggml_cgraph part, bool parallel);

  /// For a Program whose Crew has this executor.
  ggml_status compute(Program& program);

  ggml_threadpool* pool_of_one();

  int workers() const override;
  void run(int count, const std::function<void(int)>& task) override;

 private:
  ggml_status compute_on(ggml_threadpool* pool, int threads, ggml_cgraph& graph);
  ggml_threadpool* pool();

  ggml_backend* backend_;
  ggml_backend_cpu_context* settings_;
  ggml_status (*compute_)(ggml_backend*, ggml_cgraph*);

  /// For a host that has given the back end none: ggml would start new threads for each part.
  Threadpool pool_ = {nullptr, nullptr};
  int pool_size_ = 0;
  Threadpool pool_of_one_ = {nullptr, nullptr};
  std::vector<std::int32_t> no_uses_;

  /// A graph of one node, in which ggml's workers run `count_` tasks.
  Arena tasks_memory_ = make_arena(4096);
  ggml_cgraph* tasks_;
  const std::function<void(int)>* task_ = nullptr;
  int count_ = 0;
  /// Of the latest such graph, after which ggml asks the host whether to abort.
  std::optional<ggml_status> status_;
};

}  // namespace tilefold::ggml
