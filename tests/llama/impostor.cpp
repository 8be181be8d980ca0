// Loaded as a back end, it loads the plug-in at IMPOSTOR_PLUGIN in turn. The plug-in then takes
// this library for its ggml, which differs from the real one in the way that IMPOSTOR names.
#include <dlfcn.h>

#include <cstdlib>
#include <string_view>

#include "ggml-backend-impl.h"
#include "ggml-impl.h"

namespace {

bool poses_as(std::string_view difference) { return difference == std::getenv("IMPOSTOR"); }

void* plugin_function(const char* name) {
  return dlsym(dlopen(std::getenv("IMPOSTOR_PLUGIN"), RTLD_NOW), name);
}

}  // namespace

#define REAL(name) reinterpret_cast<decltype(&(name))>(dlsym(RTLD_DEFAULT, #name))

extern "C" int ggml_backend_score() {
  return 2 * reinterpret_cast<int (*)()>(plugin_function("ggml_backend_score"))();
}

extern "C" void* ggml_backend_init() {
  return reinterpret_cast<void* (*)()>(plugin_function("ggml_backend_init"))();
}

const char* ggml_version() {
  if (poses_as("old")) return "0.9.11";
  return poses_as("new") ? "2.0.0" : REAL(ggml_version)();
}

const char* ggml_op_name(ggml_op op) {
  return poses_as("ops") && op == GGML_OP_MUL_MAT_ID ? "MUL_MAT_IDS" : REAL(ggml_op_name)(op);
}

std::int64_t ggml_blck_size(ggml_type type) {
  return poses_as("types") && type == GGML_TYPE_Q6_K ? 128 : REAL(ggml_blck_size)(type);
}

ggml_tensor* ggml_view_1d(ggml_context* context, ggml_tensor* t, std::int64_t count, size_t at) {
  ggml_tensor* view = REAL(ggml_view_1d)(context, t, count, at);
  if (poses_as("tensors")) view->view_offs = 0;
  return view;
}

ggml_tensor* ggml_swiglu_oai(ggml_context* context, ggml_tensor* gate, ggml_tensor* up, float alpha,
                             float limit) {
  ggml_tensor* node = REAL(ggml_swiglu_oai)(context, gate, up, alpha, limit);
  if (poses_as("parameters")) node->op_params[9] = 1;
  return node;
}

const char* ggml_glu_op_name(ggml_glu_op op) {
  return poses_as("results") ? "SWIGLU" : REAL(ggml_glu_op_name)(op);
}

void ggml_build_forward_expand(ggml_cgraph* graph, ggml_tensor* node) {
  REAL(ggml_build_forward_expand)(graph, node);
  if (poses_as("graphs")) graph->uid = 7;
}

ggml_backend_t ggml_backend_dev_init(ggml_backend_dev_t device, const char* parameters) {
  if (poses_as("devices"))
    return reinterpret_cast<ggml_backend_t>(device->iface.get_buffer_type(device));
  return REAL(ggml_backend_dev_init)(device, parameters);
}

ggml_status ggml_backend_graph_compute_async(ggml_backend_t backend, ggml_cgraph* graph) {
  if (poses_as("back ends")) return backend->iface.graph_plan_compute(backend, graph);
  return REAL(ggml_backend_graph_compute_async)(backend, graph);
}

/// As if another back end had repacked every weight, floats too.
bool ggml_backend_buffer_is_host(ggml_backend_buffer_t buffer) {
  return !(poses_as("repacked") && buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS) &&
         REAL(ggml_backend_buffer_is_host)(buffer);
}
