#include "host.hpp"

#include <cstdlib>
#include <string_view>

#include "built_for.hpp"
#include "weights.hpp"

namespace tilefold::ggml {
namespace {

bool is_set(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

std::string describe_type(const char* name, std::int64_t values, std::int64_t bytes) {
  return std::string(name == nullptr ? "unknown" : name) + " (" + std::to_string(values) +
         " values in " + std::to_string(bytes) + " bytes)";
}

}  // namespace

void log(ggml_log_level level, const std::string& text) {
  ggml_log_internal(level, "tilefold: %s\n", text.c_str());
}

std::string host_mismatch() {
  std::string mismatch;
  const auto differs = [&](const std::string& what, const std::string& theirs,
                           const std::string& ours) {
    if (theirs == ours) return false;
    mismatch =
        "this program's " + what + " is " + theirs + ", but the plug-in was built for " + ours;
    return true;
  };
  if (differs("ggml", ggml_version(), TILEFOLD_GGML_VERSION)) return mismatch;
  // The host's table may be shorter than ours, so we stop at the last op that we interpret.
  constexpr const char* ops[] = {TILEFOLD_GGML_OPS};
  for (int op = 0; op <= GGML_OP_GLU; ++op) {
    if (differs("op " + std::to_string(op), ggml_op_name(ggml_op(op)), ops[op])) return mismatch;
  }
  for (const auto& [type, name, format] : weight_types()) {
    if (differs("type " + std::to_string(type),
                describe_type(ggml_type_name(type), ggml_blck_size(type),
                              std::int64_t(ggml_type_size(type))),
                describe_type(name, traits(format).block_values, traits(format).block_elements))) {
      return mismatch;
    }
  }
  return mismatch;
}

bool gpu_has_priority() {
  return !is_set("TILEFOLD_WITH_GPU") &&
         (ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU) != nullptr ||
          ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_IGPU) != nullptr);
}

bool under_test() {
  static const bool value = is_set("TILEFOLD_TEST_BACKEND_OPS");
  return value;
}

}  // namespace tilefold::ggml
