// Compares ggml.hpp with the headers of TILEFOLD_LLAMA_SOURCE. Compiling it is the whole check.
#include <cstddef>
#include <type_traits>
#include <utility>

#include "ggml.hpp"

namespace ours = tilefold::ggml;

// ggml's headers define these names as macros.
constexpr int our_max_dims = ours::GGML_MAX_DIMS;
constexpr int our_max_src = ours::GGML_MAX_SRC;
constexpr int our_all_tasks = ours::GGML_N_TASKS_MAX;

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"
#include "ggml-cpu/binary-ops.h"
#include "ggml-cpu/ggml-cpu-impl.h"
#include "ggml-cpu/ops.h"
#include "ggml-cpu/unary-ops.h"
#include "ggml-impl.h"

static_assert(our_max_dims == GGML_MAX_DIMS && our_max_src == GGML_MAX_SRC &&
              our_all_tasks == GGML_N_TASKS_MAX);
static_assert(ours::oldest_api <= GGML_BACKEND_API_VERSION &&
              GGML_BACKEND_API_VERSION <= ours::newest_api);

#define SAME_VALUE(name) static_assert(int(ours::name) == int(::name))
SAME_VALUE(GGML_TYPE_F32);
SAME_VALUE(GGML_TYPE_F16);
SAME_VALUE(GGML_TYPE_BF16);
SAME_VALUE(GGML_TYPE_Q4_0);
SAME_VALUE(GGML_TYPE_Q4_1);
SAME_VALUE(GGML_TYPE_Q5_0);
SAME_VALUE(GGML_TYPE_Q5_1);
SAME_VALUE(GGML_TYPE_IQ4_NL);
SAME_VALUE(GGML_TYPE_Q8_0);
SAME_VALUE(GGML_TYPE_I32);
SAME_VALUE(GGML_TYPE_I64);
SAME_VALUE(GGML_STATUS_FAILED);
SAME_VALUE(GGML_STATUS_SUCCESS);
SAME_VALUE(GGML_HINT_NONE);
SAME_VALUE(GGML_SORT_ORDER_DESC);
SAME_VALUE(GGML_LOG_LEVEL_DEBUG);
SAME_VALUE(GGML_TENSOR_FLAG_INPUT);
SAME_VALUE(GGML_TENSOR_FLAG_OUTPUT);
SAME_VALUE(GGML_TENSOR_FLAG_COMPUTE);
SAME_VALUE(GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
SAME_VALUE(GGML_BACKEND_BUFFER_USAGE_COMPUTE);
SAME_VALUE(GGML_BACKEND_DEVICE_TYPE_CPU);
SAME_VALUE(GGML_BACKEND_DEVICE_TYPE_ACCEL);

// NOLINTBEGIN(bugprone-macro-parentheses,bugprone-sizeof-expression)
#define SAME_SIZE(type) static_assert(sizeof(ours::type) == sizeof(::type))
#define SAME_FIELD(type, field)                                           \
  static_assert(offsetof(ours::type, field) == offsetof(::type, field) && \
                sizeof(ours::type{}.field) == sizeof(::type{}.field))
SAME_FIELD(ggml_tensor, type);
SAME_FIELD(ggml_tensor, buffer);
SAME_FIELD(ggml_tensor, ne);
SAME_FIELD(ggml_tensor, nb);
SAME_FIELD(ggml_tensor, op);
SAME_FIELD(ggml_tensor, op_params);
SAME_FIELD(ggml_tensor, flags);
SAME_FIELD(ggml_tensor, src);
SAME_FIELD(ggml_tensor, view_src);
SAME_FIELD(ggml_tensor, view_offs);
SAME_FIELD(ggml_tensor, data);
SAME_SIZE(ggml_cgraph);
SAME_FIELD(ggml_cgraph, n_nodes);
SAME_FIELD(ggml_cgraph, nodes);
SAME_FIELD(ggml_cgraph, use_counts);
SAME_FIELD(ggml_cgraph, visited_hash_set.size);
SAME_FIELD(ggml_cgraph, visited_hash_set.used);
SAME_FIELD(ggml_cgraph, visited_hash_set.keys);
SAME_FIELD(ggml_cgraph, uid);
SAME_SIZE(ggml_backend);
SAME_FIELD(ggml_backend, iface.free);
SAME_FIELD(ggml_backend, iface.graph_compute);
SAME_FIELD(ggml_backend, iface.graph_optimize);
SAME_FIELD(ggml_backend, device);
SAME_FIELD(ggml_backend, context);
SAME_SIZE(ggml_backend_device);
SAME_FIELD(ggml_backend_device, iface.init_backend);
SAME_FIELD(ggml_backend_device, iface.supports_op);
SAME_FIELD(ggml_backend_device, reg);
SAME_SIZE(ggml_backend_reg);
SAME_FIELD(ggml_backend_reg, api_version);
SAME_FIELD(ggml_backend_reg, iface.get_name);
SAME_FIELD(ggml_backend_reg, iface.get_device_count);
SAME_SIZE(ggml_init_params);
SAME_FIELD(ggml_init_params, no_alloc);
SAME_FIELD(ggml_compute_params, ith);
SAME_FIELD(ggml_compute_params, nth);
SAME_FIELD(ggml_compute_params, wsize);
SAME_FIELD(ggml_compute_params, wdata);
SAME_FIELD(ggml_compute_params, threadpool);
SAME_FIELD(ggml_compute_params, use_ref);
SAME_FIELD(ggml_cplan, work_size);
SAME_FIELD(ggml_cplan, n_threads);
static_assert(sizeof(ours::ggml_compute_params) >= sizeof(::ggml_compute_params));
static_assert(sizeof(ours::ggml_cplan) >= sizeof(::ggml_cplan));
static_assert(sizeof(ours::ggml_threadpool_params) >= sizeof(::ggml_threadpool_params));
// NOLINTEND(bugprone-macro-parentheses,bugprone-sizeof-expression)

/// What a call must agree on: a value's size, and the kind of register that it travels in.
template <typename T>
constexpr int passing() {
  if constexpr (std::is_void_v<T>) {
    return 0;
  } else {
    return 4 * int(sizeof(T)) + 2 * std::is_pointer_v<T> + std::is_floating_point_v<T>;
  }
}

template <typename... Types>
struct Passing {
  using type = std::integer_sequence<int, passing<Types>()...>;
};
template <typename Result, typename... Arguments>
typename Passing<Result, Arguments...>::type call_of(Result (*)(Arguments...));
template <typename Result, typename... Arguments>
typename Passing<Result, Arguments..., void>::type call_of(Result (*)(Arguments..., ...));

#define SAME_CALL(result, name, ...) \
  static_assert(std::is_same_v<decltype(call_of(ours::name)), decltype(call_of(&::name))>);
TILEFOLD_GGML_FUNCTIONS(SAME_CALL)

#define SAME_FORWARD(op, name)                                                    \
  static_assert(std::is_same_v<decltype(call_of(ours::ggml_compute_forward_t{})), \
                               decltype(call_of(&::ggml_compute_forward_##name))>);
TILEFOLD_GGML_SMALL_OPS(SAME_FORWARD)
static_assert(std::is_same_v<decltype(&::ggml_graph_plan),
                             ::ggml_cplan (*)(const ::ggml_cgraph*, int, ::ggml_threadpool*)>);
