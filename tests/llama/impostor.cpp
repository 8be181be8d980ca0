// Preloaded, it makes the host differ from the pinned one in the way that IMPOSTOR names.
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "ggml-backend.h"

namespace {

bool poses_as(std::string_view difference) {
  const char* wanted = std::getenv("IMPOSTOR");
  return wanted != nullptr && difference == wanted;
}

template <typename Function>
Function* real(Function*, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

const char* ggml_version() {
  return poses_as("version") ? "0.9.11" : real(ggml_version, "ggml_version")();
}

const char* ggml_op_name(ggml_op op) {
  const bool moved = poses_as("ops") && op == GGML_OP_MUL_MAT_ID;
  return real(ggml_op_name, "ggml_op_name")(moved ? GGML_OP_MUL_MAT : op);
}

const char* ggml_type_name(ggml_type type) {
  const bool moved = poses_as("types") && type == GGML_TYPE_Q5_K;
  return real(ggml_type_name, "ggml_type_name")(moved ? GGML_TYPE_Q6_K : type);
}

void ggml_backend_tensor_set(ggml_tensor* tensor, const void* data, std::size_t offset,
                             std::size_t size) {
  static const auto set = real(ggml_backend_tensor_set, "ggml_backend_tensor_set");
  const std::size_t piece = poses_as("pieces") ? 1000 : size;
  for (std::size_t done = 0; done < size; done += piece)
    set(tensor, static_cast<const char*>(data) + done, offset + done, std::min(piece, size - done));
}

/// With this in between, the plug-in takes the host's OpenMP runtime for a foreign one.
extern "C" int omp_get_num_threads() {
  static const auto function = real(omp_get_num_threads, "omp_get_num_threads");
  return function();
}
