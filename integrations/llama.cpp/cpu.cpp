#include "cpu.hpp"

#include <algorithm>
#include <utility>

namespace tilefold::ggml {

Cpu::Cpu(ggml_backend& backend)
    : backend_(&backend),
      settings_(static_cast<ggml_backend_cpu_context*>(backend.context)),
      compute_(backend.iface.graph_compute),
      tasks_(ggml_new_graph_custom(tasks_memory_.get(), 1, false)) {
  const auto work = [](ggml_tensor*, int worker, int workers, void* data) {
    const Cpu& self = *static_cast<const Cpu*>(data);
    for (int index = worker; index < self.count_; index += workers) (*self.task_)(index);
  };
  ggml_build_forward_expand(tasks_, ggml_custom_4d(tasks_memory_.get(), GGML_TYPE_F32, 1, 1, 1, 1,
                                                   nullptr, 0, work, GGML_N_TASKS_MAX, this));
}

ggml_status Cpu::compute_on(ggml_threadpool* pool, int threads, ggml_cgraph& graph) {
  std::swap(settings_->threadpool, pool);
  std::swap(settings_->n_threads, threads);
  const ggml_status status = compute_whole(graph);
  settings_->threadpool = pool;
  settings_->n_threads = threads;
  return status;
}

/// A host may leave the count to ggml, by giving one that is not positive.
int Cpu::workers() const {
  if (settings_->n_threads > 0) return std::min(settings_->n_threads, max_threads);
  return ggml_graph_plan == nullptr ? 1
                                    : ggml_graph_plan(tasks_, 0, settings_->threadpool).n_threads;
}

ggml_threadpool* Cpu::pool() {
  if (settings_->threadpool != nullptr) return settings_->threadpool;
  if (pool_size_ < workers()) {
    pool_ = make_threadpool(workers());
    pool_size_ = workers();
  }
  return pool_.get();
}

/// A pool learns how many threads its barriers wait for from its first graph.
ggml_threadpool* Cpu::pool_of_one() {
  if (!pool_of_one_) {
    pool_of_one_ = make_threadpool(1);
    count_ = 0;
    compute_on(pool_of_one_.get(), 1, *tasks_);
  }
  return pool_of_one_.get();
}

/// ggml fuses a node with the next if that is its only use. SmallNodes never does, and a node's
/// bits must not depend on which of the two its batch sends it to. So ggml is shown no uses.
ggml_status Cpu::compute_part(ggml_cgraph part, bool parallel) {
  no_uses_.resize(part.visited_hash_set.size);
  part.use_counts = no_uses_.data();
  return compute_on(pool(), parallel ? workers() : 1, part);
}

ggml_status Cpu::compute(Program& program) {
  status_.reset();
  program.run();
  // A Crew of one needs no executor.
  count_ = 0;
  return status_ ? *status_ : compute_on(pool(), 1, *tasks_);
}

void Cpu::run(int count, const std::function<void(int)>& task) {
  task_ = &task;
  count_ = count;
  status_ = compute_on(pool(), workers(), *tasks_);
}

}  // namespace tilefold::ggml
