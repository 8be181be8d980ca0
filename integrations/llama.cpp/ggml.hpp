// The part of ggml's binary interface that the plug-in uses, under ggml's own names, so that it
// builds with no llama.cpp at hand. Whatever differs among ggml's versions is in this file:
//
// - Ops are renumbered, so the enumerators here are our own, and a node's op is found by its name.
// - Ops gain sources and parameters, so the table of ops says how many we know of.
// - The recurrent ops gained snapshots of their states: see `state_slots`.
// - `graph_optimize` gained an argument in ggml 0.25, which we do not read.
//
// check_interface.cpp compares this description with a source tree, and proof.cpp with the host.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace tilefold::ggml {

/// The versions of ggml that this file describes, as `100 * major + minor`, and of its back ends.
inline constexpr int oldest_version = 11, newest_version = 199;
inline constexpr int oldest_api = 2, newest_api = 3;

// Each op's name, and how many sources and 32-bit parameters it has. No Op is given a node with
// more.
// clang-format off
#define TILEFOLD_GGML_OPS(X) \
  X(NONE, 0, 0)              \
  X(VIEW, 1, 2)              \
  X(RESHAPE, 1, 0)           \
  X(PERMUTE, 1, 4)           \
  X(TRANSPOSE, 1, 0)         \
  X(ADD, 2, 0)               \
  X(ADD_ID, 3, 0)            \
  X(ARGSORT, 1, 1)           \
  X(CONCAT, 2, 1)            \
  X(CONT, 1, 0)              \
  X(CPY, 2, 0)               \
  X(FLASH_ATTN_EXT, 6, 5)    \
  X(GATED_DELTA_NET, 6, 1)   \
  X(GET_ROWS, 2, 0)          \
  X(GLU, 2, 4)               \
  X(MUL, 2, 0)               \
  X(MUL_MAT, 2, 4)           \
  X(MUL_MAT_ID, 3, 4)        \
  X(RMS_NORM, 1, 1)          \
  X(SCALE, 1, 2)             \
  X(SET_ROWS, 3, 0)          \
  X(SOFT_MAX, 3, 2)          \
  X(SSM_CONV, 2, 0)          \
  X(SSM_SCAN, 7, 1)          \
  X(UNARY, 1, 1)

#define TILEFOLD_GGML_GLU_OPS(X) X(GEGLU) X(GEGLU_ERF) X(SWIGLU) X(SWIGLU_CLAMP) X(SWIGLU_OAI)
#define TILEFOLD_GGML_UNARY_OPS(X) X(SIGMOID) X(SILU) X(TANH)

// The ops that `ggml_compute_forward_NAME` computes, if the CPU's library shows that function.
#define TILEFOLD_GGML_SMALL_OPS(X)                                                              \
  X(ADD, add) X(ADD_ID, add_id) X(ARGSORT, argsort) X(CLAMP, clamp) X(CONCAT, concat)           \
  X(CONT, cont) X(CPY, cpy) X(DIV, div) X(FILL, fill) X(GET_ROWS, get_rows) X(GLU, glu)         \
  X(L2_NORM, l2_norm) X(MEAN, mean) X(MUL, mul) X(NORM, norm) X(PAD, pad) X(REPEAT, repeat)     \
  X(RMS_NORM, rms_norm) X(ROPE, rope) X(SCALE, scale) X(SET_ROWS, set_rows)                     \
  X(SOFT_MAX, soft_max) X(SQR, sqr) X(SQRT, sqrt) X(SSM_CONV, ssm_conv) X(SUB, sub)             \
  X(SUM_ROWS, sum_rows) X(TOP_K, top_k) X(UNARY, unary)

#define TILEFOLD_ENUMERATOR(name, ...) GGML_OP_##name,
enum ggml_op : std::uint8_t { TILEFOLD_GGML_OPS(TILEFOLD_ENUMERATOR) other_op };
#undef TILEFOLD_ENUMERATOR
#define TILEFOLD_ENUMERATOR(name) GGML_GLU_OP_##name,
enum ggml_glu_op : std::uint8_t { TILEFOLD_GGML_GLU_OPS(TILEFOLD_ENUMERATOR) other_glu_op };
#undef TILEFOLD_ENUMERATOR
#define TILEFOLD_ENUMERATOR(name) GGML_UNARY_OP_##name,
enum ggml_unary_op : std::uint8_t { TILEFOLD_GGML_UNARY_OPS(TILEFOLD_ENUMERATOR) other_unary_op };
#undef TILEFOLD_ENUMERATOR

// NOLINTBEGIN(performance-enum-size): these have the size of C's.
/// GGUF files hold these numbers, so they never move. Types of weights are known by their names.
enum ggml_type : int {
  GGML_TYPE_F32 = 0, GGML_TYPE_F16 = 1, GGML_TYPE_Q4_0 = 2, GGML_TYPE_Q4_1 = 3,
  GGML_TYPE_Q5_0 = 6, GGML_TYPE_Q5_1 = 7, GGML_TYPE_Q8_0 = 8, GGML_TYPE_IQ4_NL = 20,
  GGML_TYPE_I32 = 26, GGML_TYPE_I64 = 27, GGML_TYPE_BF16 = 30,
};
enum ggml_status : int { GGML_STATUS_FAILED = -1, GGML_STATUS_SUCCESS = 0 };
// NOLINTEND(performance-enum-size)
// clang-format on

inline constexpr int GGML_MAX_DIMS = 4;
inline constexpr int GGML_MAX_SRC = 10;
inline constexpr int GGML_N_TASKS_MAX = -1;
inline constexpr int GGML_HINT_NONE = 0;
inline constexpr int GGML_SORT_ORDER_DESC = 1;
inline constexpr int GGML_LOG_LEVEL_DEBUG = 1;
inline constexpr int GGML_TENSOR_FLAG_INPUT = 1;
inline constexpr int GGML_TENSOR_FLAG_OUTPUT = 2;
inline constexpr int GGML_TENSOR_FLAG_COMPUTE = 16;
inline constexpr int GGML_BACKEND_BUFFER_USAGE_WEIGHTS = 1;
inline constexpr int GGML_BACKEND_BUFFER_USAGE_COMPUTE = 2;
inline constexpr int GGML_BACKEND_DEVICE_TYPE_CPU = 0;
inline constexpr int GGML_BACKEND_DEVICE_TYPE_ACCEL = 3;

struct ggml_context;
struct ggml_threadpool;
struct ggml_backend_buffer;
struct ggml_backend_buffer_type;
struct ggml_backend_device;

/// An op as the host numbers it. It compares, and switches, as the ggml_op of that name.
struct HostOp {
  int number;
  operator ggml_op() const;
};

struct ggml_tensor {
  ggml_type type;
  ggml_backend_buffer* buffer;
  std::int64_t ne[GGML_MAX_DIMS];
  std::size_t nb[GGML_MAX_DIMS];
  HostOp op;
  std::int32_t op_params[16];
  std::int32_t flags;
  ggml_tensor* src[GGML_MAX_SRC];
  ggml_tensor* view_src;
  std::size_t view_offs;
  void* data;
  // The name and more follow, in a size that a build may choose. So we never hand ggml a tensor
  // that we have made or copied.
};

/// Every tensor of a whole graph, by open addressing. A part of a graph shares the whole's.
struct ggml_hash_set {
  std::size_t size;
  std::uint32_t* used;
  ggml_tensor** keys;

  bool holds(std::size_t slot) const { return (used[slot / 32] >> slot % 32 & 1) != 0; }
};

struct ggml_cgraph {
  int size;
  int n_nodes;
  int n_leafs;
  ggml_tensor** nodes;
  void* unused[3];
  /// For each slot of the set.
  std::int32_t* use_counts;
  ggml_hash_set visited_hash_set;
  int order;
  /// Equal in two calls only if the graph is the same one, or else 0.
  std::uint64_t uid;
};

struct ggml_backend {
  void* guid;
  struct {
    void* get_name;
    void (*free)(ggml_backend*);
    void* unused[10];
    ggml_status (*graph_compute)(ggml_backend*, ggml_cgraph*);
    void* events[2];
    void (*graph_optimize)(ggml_backend*, ggml_cgraph*, void* since_0_25);
  } iface;
  ggml_backend_device* device;
  void* context;
};

/// The `context` of a CPU back end. It has setters, but no getters.
struct ggml_backend_cpu_context {
  int n_threads;
  ggml_threadpool* threadpool;
  void* unused[4];
  /// Whether the host wants ggml's plainest code, to compare other code with.
  bool use_ref;
};

struct ggml_backend_reg {
  int api_version;
  struct {
    const char* (*get_name)(ggml_backend_reg*);
    std::size_t (*get_device_count)(ggml_backend_reg*);
    void* get_device;
    void* get_proc_address;
  } iface;
  void* context;
};

struct ggml_backend_device {
  struct {
    void* descriptions[5];
    ggml_backend* (*init_backend)(ggml_backend_device*, const char*);
    void* buffers[3];
    bool (*supports_op)(ggml_backend_device*, const ggml_tensor*);
    void* unused[5];
  } iface;
  ggml_backend_reg* reg;
  void* context;
};

struct ggml_init_params {
  std::size_t mem_size;
  void* mem_buffer;
  bool no_alloc;
};

/// Only the host fills and reads it. This is twice its size.
struct ggml_threadpool_params {
  alignas(8) std::byte bytes[1056];
};

struct ggml_compute_params {
  int ith;
  int nth;
  std::size_t wsize;
  void* wdata;
  ggml_threadpool* threadpool;
  bool use_ref;
  /// Zeros for whatever a later version adds.
  std::byte more[128];
};

/// Only the host fills it. This is several times its size.
struct ggml_cplan {
  std::size_t work_size;
  void* work_data;
  int n_threads;
  std::byte more[256];
};

using ggml_compute_forward_t = void (*)(const ggml_compute_params*, ggml_tensor*);
using ggml_custom_op_t = void (*)(ggml_tensor*, int worker, int workers, void* data);

// The host's functions, which `bind_host` finds: each one's result, name and arguments.
// clang-format off
#define TILEFOLD_GGML_FUNCTIONS(X)                                                                 \
  X(const char*, ggml_version)                                                                     \
  X(void, ggml_log_internal, int, const char*, ...)                                                \
  X(const char*, ggml_op_name, int)                                                                \
  X(const char*, ggml_glu_op_name, int)                                                            \
  X(const char*, ggml_unary_op_name, int)                                                          \
  X(const char*, ggml_type_name, ggml_type)                                                        \
  X(std::int64_t, ggml_blck_size, ggml_type)                                                       \
  X(std::size_t, ggml_type_size, ggml_type)                                                        \
  X(std::size_t, ggml_nbytes, const ggml_tensor*)                                                  \
  X(bool, ggml_is_contiguous, const ggml_tensor*)                                                  \
  X(bool, ggml_are_same_shape, const ggml_tensor*, const ggml_tensor*)                             \
  X(const char*, ggml_get_name, const ggml_tensor*)                                                \
  X(void*, ggml_get_data, const ggml_tensor*)                                                      \
  X(ggml_context*, ggml_init, ggml_init_params)                                                    \
  X(void, ggml_free, ggml_context*)                                                                \
  X(ggml_tensor*, ggml_new_tensor, ggml_context*, ggml_type, int, const std::int64_t*)             \
  X(ggml_tensor*, ggml_view_1d, ggml_context*, ggml_tensor*, std::int64_t, std::size_t)            \
  X(ggml_tensor*, ggml_mul_mat, ggml_context*, ggml_tensor*, ggml_tensor*)                         \
  X(ggml_tensor*, ggml_mul_mat_id, ggml_context*, ggml_tensor*, ggml_tensor*, ggml_tensor*)        \
  X(ggml_tensor*, ggml_swiglu_oai, ggml_context*, ggml_tensor*, ggml_tensor*, float, float)        \
  X(ggml_tensor*, ggml_soft_max, ggml_context*, ggml_tensor*)                                      \
  X(ggml_tensor*, ggml_custom_4d, ggml_context*, ggml_type, std::int64_t, std::int64_t,            \
    std::int64_t, std::int64_t, ggml_tensor**, int, ggml_custom_op_t, int, void*)                  \
  X(ggml_cgraph*, ggml_new_graph_custom, ggml_context*, std::size_t, bool)                         \
  X(void, ggml_build_forward_expand, ggml_cgraph*, ggml_tensor*)                                   \
  X(ggml_tensor**, ggml_graph_nodes, ggml_cgraph*)                                                 \
  X(void, ggml_threadpool_params_init, ggml_threadpool_params*, int)                               \
  X(bool, ggml_backend_buffer_is_host, ggml_backend_buffer*)                                       \
  X(int, ggml_backend_buffer_get_usage, ggml_backend_buffer*)                                      \
  X(const char*, ggml_backend_buffer_name, ggml_backend_buffer*)                                   \
  X(std::size_t, ggml_backend_dev_count)                                                           \
  X(ggml_backend_device*, ggml_backend_dev_get, std::size_t)                                       \
  X(ggml_backend_device*, ggml_backend_dev_by_type, int)                                           \
  X(int, ggml_backend_dev_type, ggml_backend_device*)                                              \
  X(ggml_backend_reg*, ggml_backend_dev_backend_reg, ggml_backend_device*)                         \
  X(ggml_backend_buffer_type*, ggml_backend_dev_buffer_type, ggml_backend_device*)                 \
  X(bool, ggml_backend_dev_supports_op, ggml_backend_device*, const ggml_tensor*)                  \
  X(ggml_backend*, ggml_backend_dev_init, ggml_backend_device*, const char*)                       \
  X(void, ggml_backend_free, ggml_backend*)                                                        \
  X(ggml_status, ggml_backend_graph_compute_async, ggml_backend*, ggml_cgraph*)                    \
  X(const char*, ggml_backend_reg_name, ggml_backend_reg*)                                         \
  X(std::size_t, ggml_backend_reg_dev_count, ggml_backend_reg*)                                    \
  X(void*, ggml_backend_reg_get_proc_address, ggml_backend_reg*, const char*)

// The same for those that the CPU's registry hands out, since it may be a plug-in itself.
#define TILEFOLD_GGML_CPU_FUNCTIONS(X)                                        \
  X(void, ggml_backend_set_n_threads, ggml_backend*, int)                     \
  X(void, ggml_backend_cpu_set_use_ref, ggml_backend*, bool)                  \
  X(void, ggml_backend_cpu_set_threadpool, ggml_backend*, ggml_threadpool*)   \
  X(ggml_threadpool*, ggml_threadpool_new, ggml_threadpool_params*)           \
  X(void, ggml_threadpool_free, ggml_threadpool*)

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define TILEFOLD_POINTER(result, name, ...) inline result (*name)(__VA_ARGS__) = nullptr;
TILEFOLD_GGML_FUNCTIONS(TILEFOLD_POINTER)
TILEFOLD_GGML_CPU_FUNCTIONS(TILEFOLD_POINTER)
#undef TILEFOLD_POINTER
// clang-format on

/// Null if the CPU's library hides it.
inline ggml_cplan (*ggml_graph_plan)(const ggml_cgraph*, int threads, ggml_threadpool*) = nullptr;

// What ggml has inline, or is too short to call it for.

inline std::int64_t ggml_nrows(const ggml_tensor* t) { return t->ne[1] * t->ne[2] * t->ne[3]; }
inline std::int64_t ggml_nelements(const ggml_tensor* t) { return t->ne[0] * ggml_nrows(t); }
inline bool ggml_is_empty(const ggml_tensor* t) { return ggml_nelements(t) == 0; }
inline bool ggml_is_matrix(const ggml_tensor* t) { return t->ne[2] == 1 && t->ne[3] == 1; }
inline bool ggml_is_vector(const ggml_tensor* t) { return ggml_nrows(t) == 1; }
inline bool ggml_op_is_empty(ggml_op op) { return op <= GGML_OP_TRANSPOSE; }
inline std::int32_t ggml_get_op_params_i32(const ggml_tensor* t, int i) { return t->op_params[i]; }
inline float ggml_get_op_params_f32(const ggml_tensor* t, int i) {
  return std::bit_cast<float>(t->op_params[i]);
}
ggml_glu_op ggml_get_glu_op(const ggml_tensor* t);
ggml_unary_op ggml_get_unary_op(const ggml_tensor* t);

/// How many nodes of the whole graph read node `index` of this part.
std::int32_t ggml_node_get_use_count(const ggml_cgraph* graph, int index);

/// How many states of each sequence a GATED_DELTA_NET or an SSM_SCAN writes, the latest first. The
/// parameter came with ggml 0.15 and 0.20. Before, it was one, except that the delta rule of 0.13
/// took the number from the shape of its state, and wrote the latest last. That form is not
/// described.
inline int state_slots(const ggml_tensor& node) { return std::max(node.op_params[0], 1); }

/// Whether the node has an op of the table, and no source or parameter beyond those that it counts.
bool is_described(const ggml_tensor& node);

}  // namespace tilefold::ggml
