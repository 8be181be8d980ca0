// oneDNN's int8 matmul in its best case: u8 x s8 on reordered weights, a scale per output channel,
// bfloat16 out. It is spared the activations' offset and row scales, which `read_row` applies.
#include <omp.h>

#include <algorithm>
#include <bit>
#include <dnnl.hpp>
#include <numeric>
#include <string>
#include <unordered_map>
#include <vector>

#include "adapter.hpp"

namespace tilefold::peers {
namespace {

using Memory = dnnl::memory;
using Type = Memory::data_type;
using Layout = Memory::format_tag;

constexpr int offset = 128;

template <typename T>
std::vector<T> copy_of(const void* values, std::int64_t count) {
  return {static_cast<const T*>(values), static_cast<const T*>(values) + count};
}

class OneDnn {
 public:
  OneDnn(const Tensor& weights, const Tensor* down) : n_(weights.rows), k_(weights.columns) {
    decline_unless(down == nullptr && has_format(weights, "int8"));
    weights_ = copy_of<std::int8_t>(weights.data, n_ * k_);
    weight_scales_ = copy_of<float>(weights.scales, n_);
  }

  const std::string& prepare(const Tensor& a, std::int64_t /*top_k*/, int threads) {
    decline_unless(has_format(a, "int8"));
    omp_set_num_threads(threads);
    dnnl::primitive_attr attributes;
    attributes.set_scales_mask(DNNL_ARG_WEIGHTS, 1 << 1);
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    const dnnl::matmul::primitive_desc plan(engine_, {{a.rows, k_}, Type::u8, Layout::ab},
                                            {{k_, n_}, Type::s8, Layout::any},
                                            {{a.rows, n_}, Type::bf16, Layout::ab}, attributes);
    path_ = plan.impl_info_str();
    decline_unless(path_.find("ref") == std::string::npos);
    matmul_ = dnnl::matmul(plan);
    row_scales_ = copy_of<float>(a.scales, a.rows);
    arguments_ = {{DNNL_ARG_SRC, unsigned_activations(a, plan.src_desc())},
                  {DNNL_ARG_WEIGHTS, reordered_weights(plan.weights_desc())},
                  {DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS,
                   Memory({{n_}, Type::f32, Layout::a}, engine_, weight_scales_.data())},
                  {DNNL_ARG_SCRATCHPAD, Memory(plan.scratchpad_desc(), engine_)},
                  {DNNL_ARG_DST, Memory(plan.dst_desc(), engine_)}};
    const dnnl::version_t* version = dnnl::version();
    path_ += " of version " + std::to_string(version->major) + "." + std::to_string(version->minor);
    return path_;
  }

  void run(const std::int32_t* /*ids*/) {
    matmul_.execute(stream_, arguments_);
    stream_.wait();
  }

  void read_row(std::int64_t row, float* out) const {
    const auto* bits = static_cast<std::uint16_t*>(arguments_.at(DNNL_ARG_DST).get_data_handle());
    for (std::int64_t n = 0; n < n_; ++n) {
      const auto value = std::bit_cast<float>(std::uint32_t{bits[row * n_ + n]} << 16);
      const int sum = std::accumulate(&weights_[n * k_], &weights_[n * k_] + k_, 0);
      out[n] = (value - offset * static_cast<float>(sum) * weight_scales_[n]) * row_scales_[row];
    }
  }

 private:
  Memory unsigned_activations(const Tensor& a, const Memory::desc& layout) const {
    Memory memory(layout, engine_);
    const auto* values = static_cast<const std::int8_t*>(a.data);
    std::transform(values, values + a.rows * k_,
                   static_cast<std::uint8_t*>(memory.get_data_handle()),
                   [](std::int8_t value) { return static_cast<std::uint8_t>(value + offset); });
    return memory;
  }

  Memory reordered_weights(const Memory::desc& layout) {
    Memory plain({{k_, n_}, Type::s8, Layout::ba}, engine_, weights_.data());
    Memory reordered(layout, engine_);
    ask_for_huge_pages(reordered.get_data_handle(), layout.get_size());
    dnnl::reorder(plain, reordered).execute(stream_, plain, reordered);
    stream_.wait();
    return reordered;
  }

  std::int64_t n_;
  std::int64_t k_;
  std::vector<std::int8_t> weights_;
  std::vector<float> weight_scales_;
  std::vector<float> row_scales_;
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  dnnl::matmul matmul_;
  std::unordered_map<int, Memory> arguments_;
  std::string path_;
};

}  // namespace
}  // namespace tilefold::peers

const TilefoldPeer* tilefold_peer() {
  return tilefold::peers::describe<tilefold::peers::OneDnn>("oneDNN");
}
