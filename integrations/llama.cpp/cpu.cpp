#include "cpu.hpp"

#include <dlfcn.h>
#include <omp.h>

#include <string_view>
#include <utility>

namespace tilefold::ggml {
namespace {

/// Whether ggml and Tilefold use one OpenMP runtime, and so one team of threads.
bool shares_openmp() {
  const ggml_backend_feature* feature = ggml_backend_get_features(cpu_device()->reg);
  while (feature->name != nullptr && feature->name != std::string_view("OPENMP")) ++feature;
  Dl_info library;
  if (feature->name == nullptr ||
      dladdr(reinterpret_cast<void*>(ggml_threadpool_new), &library) == 0)
    return false;
  void* handle = dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return false;
  const void* theirs = dlsym(handle, "omp_get_num_threads");
  dlclose(handle);
  return theirs == reinterpret_cast<const void*>(&omp_get_num_threads);
}

}  // namespace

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

Context Cpu::context() {
  static const bool one_team = shares_openmp();
  return {.threads = workers(), .executor = one_team ? nullptr : this};
}

ggml_status Cpu::compute_part(ggml_cgraph& graph, bool parallel) {
  if (settings_->threadpool == nullptr && pool_size_ < workers()) {
    pool_ = make_threadpool(workers());
    pool_size_ = workers();
  }
  ggml_threadpool* const pool = settings_->threadpool;
  if (pool == nullptr) settings_->threadpool = pool_.get();
  const int threads = std::exchange(settings_->n_threads, parallel ? workers() : 1);
  const ggml_status status = compute_whole(graph);
  settings_->n_threads = threads;
  settings_->threadpool = pool;
  return status;
}

void Cpu::run(int count, const std::function<void(int)>& task) {
  task_ = &task;
  count_ = count;
  // An abort takes effect after the node, and the next of ggml's own nodes reports it.
  compute_part(*tasks_, true);
}

}  // namespace tilefold::ggml
