// ggml's structures have changed before with no new version, and forks change them too. So before
// the plug-in touches anything, the host makes one of each through its public functions, and we
// look for what we put in. No pointer is followed or called until it has been found in its place.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "backend.hpp"

namespace tilefold::ggml {
namespace {

void expect(bool holds, const char* what) {
  if (holds) return;
  throw std::runtime_error(std::string("this program's ggml ") + ggml_version() + " has other " +
                           what + " than the plug-in knows. Update Tilefold, or use a llama.cpp " +
                           "that its docs list");
}

/// A structure of the host's whose every function does nothing, to which a test adds its own.
template <typename Structure>
Structure inert(Structure structure) {
  std::uintptr_t (*const nothing)() = [] { return std::uintptr_t{0}; };
  for (std::size_t at = 0; at < sizeof(structure.iface); at += sizeof(nothing))
    std::memcpy(reinterpret_cast<char*>(&structure.iface) + at, static_cast<const void*>(&nothing),
                sizeof(nothing));
  return structure;
}

void prove_registry(const ggml_backend_reg& cpu) {
  ggml_backend_reg registry = inert(cpu);
  registry.iface.get_name = [](ggml_backend_reg*) { return "name"; };
  registry.iface.get_device_count = [](ggml_backend_reg*) { return std::size_t{7}; };
  expect(ggml_backend_reg_dev_count(&registry) == 7 && ggml_backend_reg_name(&registry) != nullptr,
         "registries");
}

void prove_device(ggml_backend_device& cpu) {
  expect(cpu.reg == ggml_backend_dev_backend_reg(&cpu), "devices");
  static ggml_backend made;
  ggml_backend_device device = inert(cpu);
  device.iface.init_backend = [](ggml_backend_device*, const char*) { return &made; };
  expect(ggml_backend_dev_init(&device, nullptr) == &made, "devices");
  device = inert(cpu);
  device.iface.supports_op = [](ggml_backend_device*, const ggml_tensor*) { return true; };
  expect(ggml_backend_dev_supports_op(&device, nullptr), "devices");
}

void prove_backend(ggml_backend& cpu) {
  expect(cpu.device == cpu_device(), "back ends");
  ggml_backend backend = inert(cpu);
  backend.iface.graph_compute = [](ggml_backend*, ggml_cgraph*) { return GGML_STATUS_FAILED; };
  backend.iface.free = [](ggml_backend* self) { self->device = nullptr; };
  expect(ggml_backend_graph_compute_async(&backend, nullptr) == GGML_STATUS_FAILED, "back ends");
  ggml_backend_free(&backend);
  expect(backend.device == nullptr, "back ends");

  const auto& settings = *static_cast<const ggml_backend_cpu_context*>(cpu.context);
  const Threadpool pool = make_threadpool(1);
  for (const bool on : {true, false}) {
    ggml_threadpool* const given = on ? pool.get() : nullptr;
    ggml_backend_set_n_threads(&cpu, on ? 77 : 1);
    ggml_backend_cpu_set_threadpool(&cpu, given);
    ggml_backend_cpu_set_use_ref(&cpu, on);
    expect(settings.n_threads == (on ? 77 : 1) && settings.threadpool == given &&
               std::memcmp(&settings.use_ref, &on, 1) == 0,
           "CPU back ends");
  }
}

/// A gated matmul and an indexed one, on small whole numbers that any rounding to 8 bits keeps, and
/// a small node that needs scratch memory.
class TinyGraph {
 public:
  TinyGraph() {
    ggml_tensor* x = tensor(GGML_TYPE_F32, {32, 1, 2});
    for (int i = 0; i < 64; ++i) values(x)[i] = i % 32 == 0 ? 127.0F : float(i % 7 - 3);
    ggml_tensor* ids = tensor(GGML_TYPE_I32, {1, 2, 1});
    std::ranges::copy(std::array{2, 0}, static_cast<std::int32_t*>(ggml_get_data(ids)));
    ggml_tensor* w = weights(1, 5);
    ggml_tensor* gate = ggml_mul_mat(arena_.get(), w, x);
    ggml_tensor* up = ggml_mul_mat(arena_.get(), weights(1, 7), x);
    results_ = {ggml_swiglu_oai(arena_.get(), gate, up, 0.25F, 9),
                ggml_mul_mat_id(arena_.get(), weights(3, 11), x, ids),
                ggml_soft_max(arena_.get(), x)};

    const ggml_tensor* view = ggml_view_1d(arena_.get(), x, 3, 8);
    expect(w->type == GGML_TYPE_Q8_0 && w->buffer == nullptr && w->ne[1] == rows &&
               w->nb[1] == 34 && x->nb[3] == 256 && w->data == ggml_get_data(w) &&
               gate->src[0] == w && gate->src[1] == x && view->view_src == x &&
               view->view_offs == 8 && ggml_get_op_params_f32(results_[0], 2) == 0.25F,
           "tensors");
    expect(gate->op == GGML_OP_MUL_MAT && view->op == GGML_OP_VIEW && w->op == GGML_OP_NONE, "ops");

    for (ggml_tensor* result : results_) ggml_build_forward_expand(graph_, result);
    // The graph's arrays follow it in its arena.
    const auto is_near = [&](const auto* array) {
      return std::uintptr_t(array) - std::uintptr_t(graph_) < 4096;
    };
    const ggml_hash_set& set = graph_->visited_hash_set;
    expect(graph_->nodes == ggml_graph_nodes(graph_) &&
               static_cast<void*>(graph_->nodes) == graph_ + 1 && graph_->n_nodes == 5 &&
               graph_->uid == 0 && set.size < 128 && is_near(set.used) && is_near(set.keys) &&
               is_near(graph_->use_counts) && ggml_node_get_use_count(graph_, 0) == 1 &&
               ggml_node_get_use_count(graph_, 3) == 0 && computes(*gate),
           "graphs");
  }

  ggml_cgraph& graph() { return *graph_; }

  /// Leaves NaN in their place.
  std::vector<float> take_results() {
    std::vector<float> all;
    for (const ggml_tensor* result : results_) {
      all.insert(all.end(), values(result), values(result) + ggml_nelements(result));
      std::fill_n(values(result), ggml_nelements(result), NAN);
    }
    return all;
  }

 private:
  static constexpr int rows = 4;

  static float* values(const ggml_tensor* t) { return static_cast<float*>(ggml_get_data(t)); }

  ggml_tensor* tensor(ggml_type type, const std::array<std::int64_t, 3>& shape) {
    return ggml_new_tensor(arena_.get(), type, 3, shape.data());
  }

  ggml_tensor* weights(int matrices, int period) {
    ggml_tensor* w = tensor(GGML_TYPE_Q8_0, {32, rows, matrices});
    auto* bytes = static_cast<std::int8_t*>(ggml_get_data(w));
    for (std::size_t i = 0; i < ggml_nbytes(w); ++i) {
      // A block begins with its float16 scale, which is 1/16.
      bytes[i] = std::int8_t(i % 34 == 0 ? 0 : i % 34 == 1 ? 0x2c : int(i % period) - period / 2);
    }
    return w;
  }

  Arena arena_ = make_arena(1 << 15);
  ggml_cgraph* graph_ = ggml_new_graph_custom(arena_.get(), 16, false);
  std::array<ggml_tensor*, 3> results_{};
};

}  // namespace

void prove_host() {
  prove_device(*cpu_device());
  prove_registry(*cpu_device()->reg);
  const std::unique_ptr<ggml_backend, void (*)(ggml_backend*)> cpu(
      ggml_backend_dev_init(cpu_device(), nullptr), ggml_backend_free);
  if (!cpu) throw std::bad_alloc();
  prove_backend(*cpu);

  TinyGraph tiny;
  ggml_backend_graph_compute_async(cpu.get(), &tiny.graph());
  const std::vector<float> theirs = tiny.take_results();
  Backend backend(*cpu);
  backend.compute(tiny.graph());
  expect(backend.calls().starts_with("ran 1 indexed matmul, 1 gated matmul"), "ops or types");
  const auto agree = [](float a, float b) { return std::abs(a - b) <= 0.02F * (1 + std::abs(a)); };
  expect(std::ranges::equal(theirs, tiny.take_results(), agree), "results");
}

}  // namespace tilefold::ggml
