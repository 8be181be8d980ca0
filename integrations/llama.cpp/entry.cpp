// How the plug-in enters its host. It adds no device: it steps into the host's CPU device, whose
// back ends then hand their graphs to a Backend. llama.cpp places weights and nodes as it always
// does, so we compute what the CPU would have, and GPUs, mappings and `--fit` never notice.
//
// Two answers change, since they would take away matmuls that we are faster at. The CPU device no
// longer repacks such weights, and accelerators that work in the CPU's memory, such as BLAS, no
// longer take such nodes.
#include <cstdlib>
#include <mutex>
#include <stdexcept>
#include <string_view>

#include "backend.hpp"
#include "report.hpp"
#include "weights.hpp"

namespace tilefold::ggml {
namespace {

struct Hooks {
  /// The devices that we changed, as they were. It is filled before any of them is changed.
  std::map<const ggml_backend_device*, ggml_backend_device> devices;

  struct Guest {
    explicit Guest(ggml_backend& host) : original(host), backend(host) {}
    ggml_backend original;
    Backend backend;
  };
  std::mutex mutex;
  std::map<const ggml_backend*, Guest> guests;
};

/// Never destroyed, since a host may free its back ends as it exits.
Hooks& hooks() {
  static auto* const value = new Hooks;
  return *value;
}

Hooks::Guest& guest_of(const ggml_backend* host) {
  const std::scoped_lock lock(hooks().mutex);
  return hooks().guests.at(host);
}

void free_backend(ggml_backend* host) noexcept {
  const auto free_host = guest_of(host).original.iface.free;
  guarded(false, [&] {
    const std::string calls = guest_of(host).backend.calls();
    if (!calls.empty()) ggml_log_internal(GGML_LOG_LEVEL_DEBUG, "tilefold: %s\n", calls.c_str());
    return true;
  });
  {
    const std::scoped_lock lock(hooks().mutex);
    hooks().guests.erase(host);
  }
  free_host(host);
}

ggml_backend* init_backend(ggml_backend_device* device, const char* parameters) noexcept {
  ggml_backend* host = hooks().devices.at(device).iface.init_backend(device, parameters);
  if (host == nullptr) return host;
  return guarded(host, [&] {
    const std::scoped_lock lock(hooks().mutex);
    hooks().guests.try_emplace(host, *host);
    host->iface.free = free_backend;
    host->iface.graph_compute = [](ggml_backend* self, ggml_cgraph* graph) noexcept {
      return guarded(GGML_STATUS_FAILED, [&] { return guest_of(self).backend.compute(*graph); });
    };
    host->iface.graph_optimize = [](ggml_backend* self, ggml_cgraph* graph, void* more) noexcept {
      Hooks::Guest& guest = guest_of(self);
      if (const auto theirs = guest.original.iface.graph_optimize) theirs(self, graph, more);
      guarded(false, [&] { return guest.backend.optimize(*graph), true; });
    };
    return host;
  });
}

bool is_matmul(const ggml_tensor& node) {
  return node.op == GGML_OP_MUL_MAT || node.op == GGML_OP_MUL_MAT_ID;
}

/// llama.cpp tries a weight in each type of buffer, with an empty one and a node that shows its
/// use.
bool cpu_supports(ggml_backend_device* device, const ggml_tensor* node) noexcept {
  if (is_matmul(*node)) {
    const ggml_tensor& w = *node->src[0];
    if (w.data == nullptr && !is_readable(w) && !is_of_model(w) && can_borrow(w)) return false;
  }
  return hooks().devices.at(device).iface.supports_op(device, node);
}

bool accelerator_supports(ggml_backend_device* device, const ggml_tensor* node) noexcept {
  // The product after a softmax ends an attention.
  const bool is_ours = is_matmul(*node) && (has_op(*node) || node->src[1]->op == GGML_OP_SOFT_MAX);
  return !is_ours && hooks().devices.at(device).iface.supports_op(device, node);
}

void step_in() {
  ggml_backend_device* cpu = cpu_device();
  std::vector<ggml_backend_device*> accelerators;
  for (std::size_t i = 0; i < ggml_backend_dev_count(); ++i) {
    ggml_backend_device* device = ggml_backend_dev_get(i);
    hooks().devices[device] = *device;
    if (ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_ACCEL &&
        ggml_backend_dev_buffer_type(device) == ggml_backend_dev_buffer_type(cpu))
      accelerators.push_back(device);
  }
  for (ggml_backend_device* device : accelerators) device->iface.supports_op = accelerator_supports;
  cpu->iface.supports_op = cpu_supports;
  cpu->iface.init_backend = init_backend;
}

/// Says why not, if not, unless the user has switched it off.
bool enter(const void* caller) try {
  const char* variable = std::getenv("TILEFOLD_LLAMA");
  const std::string mode = variable == nullptr || *variable == '\0' ? "on" : variable;
  if (mode == "off") return false;
  if (mode != "on" && mode != "quiet")
    throw std::runtime_error("TILEFOLD_LLAMA must be on, quiet or off, not '" + mode + "'");
  // These throw if TILEFOLD_ISA or TILEFOLD_THREADS is wrong.
  isa();
  threads();
  bind_host(caller);
  prove_host();
  step_in();
  set_reporting(mode == "on");
  return true;
} catch (const std::exception& error) {
  tell(("not in use: " + std::string(error.what()) + ".").c_str());
  return false;
}

}  // namespace
}  // namespace tilefold::ggml

/// ggml calls this first, perhaps many times, and goes no further if it is 0.
extern "C" __attribute__((visibility("default"))) int ggml_backend_score() {
  static const bool entered = tilefold::ggml::enter(__builtin_return_address(0));
  return entered ? 1 : 0;
}

/// A registry without devices, by which the host lists us among its back ends.
extern "C" __attribute__((visibility("default"))) void* ggml_backend_init() {
  using namespace tilefold::ggml;
  if (ggml_backend_score() == 0) return nullptr;
  static ggml_backend_reg registry = {
      cpu_device()->reg->api_version,
      {[](ggml_backend_reg*) { return "Tilefold"; },
       [](ggml_backend_reg*) { return std::size_t{0}; }, nullptr, nullptr},
      nullptr};
  return &registry;
}
