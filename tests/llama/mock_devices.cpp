// A back end whose devices really compute, with ggml's own CPU code, and write what they were given
// to stderr. MOCK_DEVICES has a letter for each: G is a GPU, and B is an accelerator like BLAS.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <string>

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"

namespace {

/// GPUs and BLAS both want a matmul from this many tokens on.
constexpr int large_batch = 32;

struct Mock {
  std::string name;
  bool is_gpu;
  ggml_backend_device device{};
  ggml_backend_buffer_type memory = *ggml_backend_cpu_buffer_type();
  ggml_backend_buffer_type pinned = memory;
};

std::deque<Mock> mocks;

Mock& mock_of(ggml_backend_dev_t device) { return *static_cast<Mock*>(device->context); }

bool is_large(const ggml_tensor* node) {
  return node->op != GGML_OP_GET_ROWS &&
         node->ne[node->op == GGML_OP_MUL_MAT_ID ? 2 : 1] >= large_batch;
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, std::size_t size) {
  ggml_backend_buffer_t buffer =
      ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
  buffer->buft = type;
  if (ggml_backend_buft_is_host(type)) return buffer;
  buffer->iface.cpy_tensor = nullptr;
  buffer->iface.set_tensor = [](ggml_backend_buffer_t, ggml_tensor* tensor, const void* from,
                                std::size_t offset, std::size_t bytes) {
    std::fprintf(stderr, "mock: upload of %zu bytes of %s\n", bytes, ggml_type_name(tensor->type));
    std::memcpy(static_cast<char*>(tensor->data) + offset, from, bytes);
  };
  return buffer;
}

ggml_backend_t make_backend(ggml_backend_dev_t device, const char*) {
  static ggml_guid guid = {'m', 'o', 'c', 'k'};
  // This way to make a CPU back end does not pass through the plug-in.
  ggml_backend_t worker = ggml_backend_cpu_init();
  ggml_backend_cpu_set_n_threads(worker, 1);
  auto* backend = new ggml_backend{&guid, {}, device, worker};
  backend->iface.get_name = [](ggml_backend_t self) { return ggml_backend_dev_name(self->device); };
  backend->iface.free = [](ggml_backend_t self) {
    ggml_backend_free(static_cast<ggml_backend_t>(self->context));
    delete self;
  };
  backend->iface.graph_compute = [](ggml_backend_t self, ggml_cgraph* graph) {
    std::fprintf(stderr, "mock: split on %s\n", ggml_backend_name(self));
    for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
      const ggml_tensor* node = ggml_graph_node(graph, i);
      std::fprintf(stderr, "mock: node %s %s\n", ggml_op_name(node->op), node->name);
    }
    return ggml_backend_graph_compute(static_cast<ggml_backend_t>(self->context), graph);
  };
  return backend;
}

void make_gpu(Mock& mock) {
  mock.memory.device = mock.pinned.device = &mock.device;
  mock.memory.iface.alloc_buffer = mock.pinned.iface.alloc_buffer = allocate;
  mock.memory.iface.is_host = nullptr;
  mock.memory.iface.get_name = [](ggml_backend_buffer_type_t self) {
    return ggml_backend_dev_name(self->device);
  };
  mock.pinned.iface.get_name = [](ggml_backend_buffer_type_t) { return "Pinned"; };
  ggml_backend_device_i& calls = mock.device.iface;
  calls.get_buffer_type = [](ggml_backend_dev_t self) { return &mock_of(self).memory; };
  calls.get_host_buffer_type = [](ggml_backend_dev_t self) { return &mock_of(self).pinned; };
  calls.supports_buft = [](ggml_backend_dev_t self, ggml_backend_buffer_type_t type) {
    return type == &mock_of(self).memory;
  };
  calls.supports_op = [](ggml_backend_dev_t, const ggml_tensor*) { return true; };
  calls.offload_op = [](ggml_backend_dev_t, const ggml_tensor* node) { return is_large(node); };
}

void make_blas(Mock& mock) {
  ggml_backend_device_i& calls = mock.device.iface;
  calls.get_buffer_type = [](ggml_backend_dev_t) { return ggml_backend_cpu_buffer_type(); };
  calls.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
    return ggml_backend_buft_is_host(type);
  };
  calls.supports_op = [](ggml_backend_dev_t, const ggml_tensor* node) {
    return node->op == GGML_OP_MUL_MAT && is_large(node);
  };
}

void add_mock(ggml_backend_reg_t registry, bool is_gpu) {
  Mock& mock =
      mocks.emplace_back(Mock{(is_gpu ? "GPU" : "BLAS") + std::to_string(mocks.size()), is_gpu});
  mock.device.reg = registry;
  mock.device.context = &mock;
  ggml_backend_device_i& calls = mock.device.iface;
  calls.get_name =
      calls.get_description = [](ggml_backend_dev_t self) { return mock_of(self).name.c_str(); };
  calls.get_type = [](ggml_backend_dev_t self) {
    return mock_of(self).is_gpu ? GGML_BACKEND_DEVICE_TYPE_GPU : GGML_BACKEND_DEVICE_TYPE_ACCEL;
  };
  calls.get_memory = [](ggml_backend_dev_t, std::size_t* free, std::size_t* total) {
    *free = *total = std::size_t{1} << 33;
  };
  calls.get_props = [](ggml_backend_dev_t self, ggml_backend_dev_props* properties) {
    properties->name = properties->description = ggml_backend_dev_name(self);
    properties->type = ggml_backend_dev_type(self);
    properties->caps.mmap_support = properties->caps.async = properties->caps.events = true;
  };
  calls.init_backend = make_backend;
  (is_gpu ? make_gpu : make_blas)(mock);
}

}  // namespace

extern "C" ggml_backend_reg_t ggml_backend_init() {
  static ggml_backend_reg registry = {GGML_BACKEND_API_VERSION, {}, nullptr};
  registry.iface.get_name = [](ggml_backend_reg_t) { return "Mock"; };
  registry.iface.get_device_count = [](ggml_backend_reg_t) { return mocks.size(); };
  registry.iface.get_device = [](ggml_backend_reg_t, std::size_t i) { return &mocks[i].device; };
  for (const char letter : std::string(std::getenv("MOCK_DEVICES")))
    add_mock(&registry, letter == 'G');
  return &registry;
}
