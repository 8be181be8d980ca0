#include "cpu.hpp"

#include <dlfcn.h>
#include <omp.h>

#include <stdexcept>
#include <string_view>

#include "ggml-cpu.h"

namespace tilefold::ggml {
namespace {

/// A host may have loaded its CPU back end as a plug-in, whose symbols we then cannot see.
template <typename Pointer>
Pointer cpu_function(const char* name) {
  void* address =
      ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu_device()), name);
  if (address == nullptr)
    throw std::runtime_error(std::string("ggml's CPU back end lacks ") + name);
  return reinterpret_cast<Pointer>(address);
}

bool uses_openmp() {
  const auto features = cpu_function<ggml_backend_get_features_t>("ggml_backend_get_features");
  const ggml_backend_feature* feature = features(ggml_backend_dev_backend_reg(cpu_device()));
  while (feature->name != nullptr && feature->name != std::string_view("OPENMP")) ++feature;
  return feature->name != nullptr;
}

bool shares_openmp() {
  if (!uses_openmp()) return false;
  Dl_info library;
  if (dladdr(cpu_function<void*>("ggml_threadpool_new"), &library) == 0) return false;
  void* handle = dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return false;
  const void* theirs = dlsym(handle, "omp_get_num_threads");
  dlclose(handle);
  return theirs == reinterpret_cast<const void*>(&omp_get_num_threads);
}

}  // namespace

ggml_backend_dev_t cpu_device() { return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU); }

Cpu::Cpu()
    : shares_openmp_(shares_openmp()),
      set_n_threads_(cpu_function<ggml_backend_set_n_threads_t>("ggml_backend_set_n_threads")),
      pool_(nullptr, cpu_function<decltype(&ggml_threadpool_free)>("ggml_threadpool_free")),
      backend_(ggml_backend_dev_init(cpu_device(), nullptr)),
      tasks_memory_(ggml_init(
          {2 * ggml_tensor_overhead() + ggml_graph_overhead_custom(1, false), nullptr, false})) {
  if (!backend_ || !tasks_memory_) throw std::bad_alloc();
  const auto work = [](ggml_tensor*, int worker, int workers, void* data) {
    const Cpu& self = *static_cast<const Cpu*>(data);
    for (int index = worker; index < self.count_; index += workers) (*self.task_)(index);
  };
  tasks_ = ggml_new_graph_custom(tasks_memory_.get(), 1, false);
  ggml_build_forward_expand(tasks_, ggml_custom_4d(tasks_memory_.get(), GGML_TYPE_F32, 1, 1, 1, 1,
                                                   nullptr, 0, work, GGML_N_TASKS_MAX, this));
}

void Cpu::set_abort_callback(ggml_abort_callback callback, void* data) {
  cpu_function<ggml_backend_set_abort_callback_t>("ggml_backend_set_abort_callback")(
      backend_.get(), callback, data);
}

Context Cpu::context() {
  return {.threads = threads_, .executor = shares_openmp_ ? nullptr : static_cast<Executor*>(this)};
}

ggml_status Cpu::compute(ggml_cgraph& graph, bool parallel) {
  if (pool_size_ < threads_) {
    ggml_threadpool_params parameters = ggml_threadpool_params_default(threads_);
    ggml_threadpool_t pool =
        cpu_function<decltype(&ggml_threadpool_new)>("ggml_threadpool_new")(&parameters);
    cpu_function<decltype(&ggml_backend_cpu_set_threadpool)>("ggml_backend_cpu_set_threadpool")(
        backend_.get(), pool);
    pool_.reset(pool);
    pool_size_ = threads_;
  }
  set_n_threads_(backend_.get(), parallel ? threads_ : 1);
  return ggml_backend_graph_compute(backend_.get(), &graph);
}

void Cpu::run(int count, const std::function<void(int)>& task) {
  task_ = &task;
  count_ = count;
  // An abort takes effect after the node, and the next of ggml's own nodes reports it.
  compute(*tasks_, true);
}

}  // namespace tilefold::ggml
