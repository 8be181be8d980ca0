// ggml's matmul and expert layer, as llama.cpp builds them, on repacked weights wherever it has a
// repacked type. With TILEFOLD_IK this is ik_llama.cpp's ggml, and uses its fused gate and up.
// It takes the bytes of ggml's types as they are, and the values of mxfp4.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml.h>
#ifndef TILEFOLD_IK
#include <ggml-cpu.h>
#endif

#include <strings.h>

#include <cstdio>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "adapter.hpp"

#ifdef TILEFOLD_IK
extern "C" void iqk_repack_tensor(ggml_tensor* tensor);
#endif

namespace tilefold::peers {
namespace {

constexpr std::int64_t block = 32;
constexpr std::size_t mebibyte = std::size_t{1} << 20;

using Arena = std::unique_ptr<ggml_context, decltype(&ggml_free)>;
using Buffer = std::unique_ptr<ggml_backend_buffer, decltype(&ggml_backend_buffer_free)>;

/// With no `data_bytes`, its tensors get their memory from a Buffer.
Arena new_arena(std::size_t data_bytes = 0) {
  return {ggml_init({mebibyte + data_bytes, nullptr, data_bytes == 0}), ggml_free};
}

std::int64_t block_count(const Tensor& w) { return w.matrices * w.rows * w.columns / block; }

/// A block is its scale, then values 0 to 15 in the low nibbles and 16 to 31 in the high ones.
void write_mxfp4(const Tensor& w, std::uint8_t* out) {
  const auto* in = static_cast<const std::uint8_t*>(w.data);
  for (std::int64_t b = 0; b < block_count(w); ++b, in += block / 2) {
    *out++ = static_cast<const std::uint8_t*>(w.scales)[b];
    for (int i = 0; i < block / 4; ++i) {
      const unsigned low = in[i];
      const unsigned high = in[i + block / 4];
      *out++ = static_cast<std::uint8_t>((low & 0x0F) | (high << 4));
      *out++ = static_cast<std::uint8_t>((low >> 4) | (high & 0xF0));
    }
  }
}

ggml_type type_of(const Tensor& w) {
  if (has_format(w, "ggml_mxfp4")) return GGML_TYPE_MXFP4;
#ifndef TILEFOLD_IK
  if (has_format(w, "ggml_nvfp4")) return GGML_TYPE_NVFP4;
#endif
  // ggml's type of this name has other bytes.
  if (has_format(w, "nvfp4")) return GGML_TYPE_COUNT;
  for (int index = 0; index < GGML_TYPE_COUNT; ++index) {
    const auto type = ggml_type(index);
    const char* const name = ggml_type_name(type);
    if (name != nullptr && strcasecmp(w.format, name) == 0) return type;
  }
  return GGML_TYPE_COUNT;
}

#ifndef TILEFOLD_IK
ggml_backend_buffer_type_t repacking_buffer_type() {
  ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
  const auto extra_types = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
      ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts"));
  for (auto* type = extra_types(ggml_backend_reg_dev_get(cpu, 0)); *type != nullptr; ++type) {
    if (std::string_view(ggml_backend_buft_name(*type)) == "CPU_REPACK") return *type;
  }
  return ggml_backend_cpu_buffer_type();
}
#endif

class Weights {
 public:
  explicit Weights(const Tensor& w) {
    const ggml_type type = type_of(w);
    decline_unless(type != GGML_TYPE_COUNT && w.columns % block == 0);
    const auto write = [&](std::uint8_t* out) {
      if (has_format(w, "mxfp4")) return write_mxfp4(w, out);
      std::memcpy(out, w.data, ggml_nbytes(tensor_));
    };
#ifndef TILEFOLD_IK
    allocate(w, type, repacking_buffer_type());
    if (tensor_->extra != nullptr) {
      std::vector<std::uint8_t> blocks(ggml_nbytes(tensor_));
      write(blocks.data());
      ggml_backend_tensor_set(tensor_, blocks.data(), 0, blocks.size());
      return;
    }
#endif
    allocate(w, type, ggml_backend_cpu_buffer_type());
    write(static_cast<std::uint8_t*>(tensor_->data));
#ifdef TILEFOLD_IK
    iqk_repack_tensor(tensor_);
#endif
  }

  ggml_tensor* tensor() const { return tensor_; }

  std::string description() const {
    return std::string(tensor_->extra != nullptr ? "repacked " : "") +
           ggml_type_name(tensor_->type);
  }

 private:
  void allocate(const Tensor& w, ggml_type type, ggml_backend_buffer_type_t buffer_type) {
    arena_ = new_arena();
    tensor_ = ggml_new_tensor_3d(arena_.get(), type, w.columns, w.rows, w.matrices);
    buffer_.reset(ggml_backend_alloc_ctx_tensors_from_buft(arena_.get(), buffer_type));
    decline_unless(buffer_ != nullptr);
    ask_for_huge_pages(tensor_->data, ggml_nbytes(tensor_));
  }

  Arena arena_{nullptr, ggml_free};
  Buffer buffer_{nullptr, ggml_backend_buffer_free};
  ggml_tensor* tensor_ = nullptr;
};

class Ggml {
 public:
  Ggml(const Tensor& weights, const Tensor* down) : weights_(weights) {
    if (down != nullptr) down_.emplace(*down);
  }

  const std::string& prepare(const Tensor& a, std::int64_t top_k, int threads) {
    decline_unless(has_format(a, "float32"));
    // Room for the input, and for each slot's gate and up, activation and result.
    const std::int64_t floats_per_row = 2 * (a.columns + weights_.tensor()->ne[1]);
    arena_ = new_arena(sizeof(float) * floats_per_row * a.rows * (top_k + 1));
    ask_for_huge_pages(ggml_get_mem_buffer(arena_.get()), ggml_get_mem_size(arena_.get()));
    ggml_tensor* x = ggml_new_tensor_2d(arena_.get(), GGML_TYPE_F32, a.columns, a.rows);
    std::memcpy(x->data, a.data, ggml_nbytes(x));
    result_ = down_ ? expert_layer(x, top_k) : ggml_mul_mat(arena_.get(), weights_.tensor(), x);
    std::memset(result_->data, 0xFF, ggml_nbytes(result_));

    graph_ = ggml_new_graph(arena_.get());
    ggml_build_forward_expand(graph_, result_);
#ifdef TILEFOLD_IK
    plan_ = ggml_graph_plan(graph_, threads);
#else
    plan_ = ggml_graph_plan(graph_, threads, nullptr);
#endif
    workspace_.resize(plan_.work_size);
    plan_.work_data = workspace_.data();
    path_ = std::string(ggml_op_name(first_multiplication()->op)) + " on " + weights_.description();
    return path_;
  }

  void run(const std::int32_t* ids) {
    if (ids != nullptr) std::memcpy(ids_->data, ids, ggml_nbytes(ids_));
    ggml_graph_compute(graph_, &plan_);
  }

  void read_row(std::int64_t row, float* out) const {
    std::memcpy(out, static_cast<const char*>(result_->data) + row * result_->nb[1],
                result_->nb[1]);
  }

 private:
  const ggml_tensor* first_multiplication() const {
    const ggml_tensor* node = down_ ? result_->src[1] : result_;
    return node->src[0] == weights_.tensor() ? node : node->src[0];
  }

  ggml_tensor* expert_layer(ggml_tensor* x, std::int64_t top_k) {
    ggml_context* arena = arena_.get();
    ggml_tensor* tokens = ggml_reshape_3d(arena, x, x->ne[0], 1, x->ne[1]);
    ids_ = ggml_new_tensor_2d(arena, GGML_TYPE_I32, top_k, x->ne[1]);
#ifdef TILEFOLD_IK
    ggml_tensor* hidden =
        ggml_moe_up_gate(arena, weights_.tensor(), nullptr, tokens, ids_, GGML_UNARY_OP_SILU);
#else
    ggml_tensor* hidden =
        ggml_swiglu(arena, ggml_mul_mat_id(arena, weights_.tensor(), tokens, ids_));
#endif
    return ggml_mul_mat_id(arena, down_->tensor(), hidden, ids_);
  }

  Weights weights_;
  std::optional<Weights> down_;
  Arena arena_{nullptr, ggml_free};
  ggml_tensor* ids_ = nullptr;
  ggml_tensor* result_ = nullptr;
  ggml_cgraph* graph_ = nullptr;
  ggml_cplan plan_{};
  std::vector<std::uint8_t> workspace_;
  std::string path_;
};

}  // namespace
}  // namespace tilefold::peers

const TilefoldPeer* tilefold_peer() {
#ifndef TILEFOLD_IK
  ggml_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level >= GGML_LOG_LEVEL_WARN) std::fputs(text, stderr);
      },
      nullptr);
#endif
  return tilefold::peers::describe<tilefold::peers::Ggml>(TILEFOLD_PEER_NAME);
}
