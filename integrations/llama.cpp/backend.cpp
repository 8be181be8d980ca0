// What ggml sees: a registry with one device, which takes weights, and its back ends.
//
// A back end names a second device, of its own, whose buffers are the CPU's, so no activation is
// ever copied. That device takes every node that the CPU could, and the whole graph arrives in one
// call: a change of back end at each matmul would cost a tenth of a small model's decode step.
#include <algorithm>
#include <map>
#include <string_view>
#include <unordered_map>

#include "cpu.hpp"
#include "plan.hpp"
#include "weights.hpp"

namespace tilefold::ggml {
namespace {

constexpr const char* our_name = "Tilefold";

class Backend {
 public:
  explicit Backend(const ggml_backend_device& registered) : device_(registered) {
    device_.context = this;
    device_.iface.get_buffer_type = [](ggml_backend_dev_t) {
      return ggml_backend_cpu_buffer_type();
    };
    device_.iface.supports_op = [](ggml_backend_dev_t device, const ggml_tensor* node) noexcept {
      return static_cast<const Backend*>(device->context)->supports(*node);
    };

    static ggml_guid guid = {0x54, 0x69, 0x6c, 0x65, 0x66, 0x6f, 0x6c, 0x64,
                             0x9d, 0x3e, 0x41, 0x07, 0xb2, 0x5c, 0xe8, 0x16};
    handle_.guid = &guid;
    handle_.device = &device_;
    handle_.context = this;
    handle_.iface.get_name = [](ggml_backend_t) { return our_name; };
    handle_.iface.free = [](ggml_backend_t self) noexcept {
      guarded(false, [&] { return of(self).report_calls(), true; });
      delete &of(self);
      release_workspace();
    };
    handle_.iface.synchronize = [](ggml_backend_t self) noexcept { of(self).probed_ = true; };
    handle_.iface.graph_optimize = [](ggml_backend_t self, ggml_cgraph* graph,
                                      ggml_backend_graph_optimize_params* allocator) noexcept {
      of(self).plans_.clear();
      guarded(false, [&] { return prepare(*graph, *allocator), true; });
    };
    handle_.iface.graph_compute = [](ggml_backend_t self, ggml_cgraph* graph) noexcept {
      return guarded(GGML_STATUS_FAILED, [&] { return of(self).compute(*graph); });
    };
  }
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;

  static Backend& of(ggml_backend_t handle) { return *static_cast<Backend*>(handle->context); }

  ggml_backend_t handle() { return &handle_; }
  Cpu& cpu() { return cpu_; }

 private:
  bool supports(const ggml_tensor& node) const {
    if (under_test()) {
      const auto is_its = [&](const Op* op) { return op->op == node.op; };
      return std::ranges::any_of(all_ops, is_its)
                 ? has_op(node)
                 : ggml_backend_dev_supports_op(cpu_device_, &node);
    }
    if (touches_packed(node)) return ggml_op_is_empty(node.op) || has_op(node);
    const auto is_ours = [](const ggml_tensor* t) { return t != nullptr && in_our_buffer(*t); };
    return ((probed_ && any_weights()) || is_ours(&node) ||
            std::ranges::any_of(node.src, is_ours)) &&
           ggml_backend_dev_supports_op(cpu_device_, &node);
  }

  ggml_status compute(ggml_cgraph& graph) {
    // A graph without a uid, such as a part cut out for a callback, cannot be recognized again.
    if (graph.uid == 0) return run(graph, plan(graph));
    auto found = plans_.find(graph.uid);
    if (found == plans_.end()) found = plans_.emplace(graph.uid, plan(graph)).first;
    return run(graph, found->second);
  }

  ggml_status run(const ggml_cgraph& graph, const std::vector<Piece>& pieces) {
    resources_.context = cpu_.context();
    resources_.selections.forget();
    for (const Piece& piece : pieces) {
      if (piece.op != nullptr) {
        piece.match.run(resources_);
        ++calls_[piece.op];
        continue;
      }
      ggml_cgraph part = graph;
      part.nodes += piece.begin;
      part.n_nodes = piece.end - piece.begin;
      part.uid = 0;
      const ggml_status status = cpu_.compute(part, piece.parallel);
      if (status != GGML_STATUS_SUCCESS) return status;
    }
    return GGML_STATUS_SUCCESS;
  }

  void report_calls() const {
    std::string text;
    for (const Op* op : all_ops) {
      if (const auto found = calls_.find(op); found != calls_.end())
        text += (text.empty() ? "" : ", ") + std::to_string(found->second) + " " + op->name;
    }
    const char* threads = resources_.context.executor == nullptr ? "OpenMP's" : "ggml's";
    if (!text.empty()) log(GGML_LOG_LEVEL_DEBUG, "ran " + text + ", on " + threads + " threads");
  }

  ggml_backend_device device_;
  ggml_backend handle_{};
  ggml_backend_dev_t cpu_device_ = cpu_device();
  Cpu cpu_;
  /// llama.cpp first schedules trial graphs, and turns off flash attention and other fused ops
  /// unless they land on the CPU device. Only after that does it synchronize.
  bool probed_ = false;
  std::unordered_map<std::uint64_t, std::vector<Piece>> plans_;
  Resources resources_;
  std::map<const Op*, std::int64_t> calls_;
};

ggml_backend_device make_device(ggml_backend_reg_t registry) {
  ggml_backend_device device{};
  device.reg = registry;
  device.iface.get_name = [](ggml_backend_dev_t) { return our_name; };
  device.iface.get_description = [](ggml_backend_dev_t) { return "Tilefold's CPU kernels"; };
  device.iface.get_memory = [](ggml_backend_dev_t, std::size_t* free, std::size_t* total) {
    *free = *total = 0;
  };
  device.iface.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
  device.iface.get_props = [](ggml_backend_dev_t self, ggml_backend_dev_props* properties) {
    *properties = {};
    properties->name = our_name;
    properties->description = ggml_backend_dev_description(self);
    properties->type = GGML_BACKEND_DEVICE_TYPE_ACCEL;
    properties->caps.mmap_support = true;
  };
  device.iface.get_buffer_type = weights_buffer_type;
  // llama.cpp asks this of each weight, with a node that shows how it will be used.
  device.iface.supports_op = [](ggml_backend_dev_t, const ggml_tensor* node) noexcept {
    return (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID) &&
           can_pack(*node->src[0]) && !gpu_has_priority();
  };
  device.iface.supports_buft = [](ggml_backend_dev_t self, ggml_backend_buffer_type_t type) {
    return (type->device != nullptr && type->device->reg == self->reg) ||
           ggml_backend_dev_supports_buft(cpu_device(), type);
  };
  device.iface.init_backend = [](ggml_backend_dev_t self, const char*) noexcept {
    return guarded<ggml_backend_t>(nullptr, [&] {
      report_weights();
      return std::make_unique<Backend>(*self).release()->handle();
    });
  };
  return device;
}

void* find_function(ggml_backend_reg_t, const char* name) {
  if (name == std::string_view("ggml_backend_set_n_threads")) {
    const ggml_backend_set_n_threads_t set = [](ggml_backend_t backend, int count) noexcept {
      Backend::of(backend).cpu().set_threads(count);
    };
    return reinterpret_cast<void*>(set);
  }
  if (name == std::string_view("ggml_backend_set_abort_callback")) {
    const ggml_backend_set_abort_callback_t set =
        [](ggml_backend_t backend, ggml_abort_callback callback, void* data) noexcept {
          guarded(false, [&] {
            return Backend::of(backend).cpu().set_abort_callback(callback, data), true;
          });
        };
    return reinterpret_cast<void*>(set);
  }
  return nullptr;
}

/// Says why not, if not.
bool is_welcome() {
  if (const std::string mismatch = host_mismatch(); !mismatch.empty()) {
    log(GGML_LOG_LEVEL_WARN, "not in use: " + mismatch + ". Build it from this program's source.");
    return false;
  }
  if (gpu_has_priority()) {
    log(GGML_LOG_LEVEL_WARN,
        "not in use: there is a GPU, which cannot take prompts for packed weights. "
        "TILEFOLD_WITH_GPU=1 packs the weights that stay on the CPU all the same.");
    return false;
  }
  // These throw if TILEFOLD_ISA or TILEFOLD_THREADS is wrong.
  isa();
  threads();
  return true;
}

}  // namespace
}  // namespace tilefold::ggml

extern "C" __attribute__((visibility("default"))) ggml_backend_reg_t ggml_backend_init() {
  using namespace tilefold::ggml;
  // A host of another API version reads only that number, and says so itself.
  static ggml_backend_reg registry = [] {
    ggml_backend_reg result{};
    result.api_version = GGML_BACKEND_API_VERSION;
    result.iface.get_name = [](ggml_backend_reg_t) { return our_name; };
    result.iface.get_device_count = [](ggml_backend_reg_t) noexcept -> std::size_t {
      static const bool welcome = guarded(false, is_welcome);
      return welcome ? 1 : 0;
    };
    result.iface.get_device = [](ggml_backend_reg_t self, std::size_t) {
      static ggml_backend_device device = make_device(self);
      return &device;
    };
    result.iface.get_proc_address = find_function;
    return result;
  }();
  return &registry;
}
