// oneDNN's int8 matmul in its best case: u8 x s8 on reordered weights, with a scale per output
// channel. It is spared the activations' offset and row scales, which `read_row` applies. Without
// VNNI its matmul cannot keep reordered weights but its 1x1 convolution can, so both are tried and
// the faster runs. The output is bfloat16 where there is tuned code for that, and else float32.
#include <omp.h>

#include <algorithm>
#include <bit>
#include <dnnl.hpp>
#include <limits>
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

/// One of oneDNN's ways to compute the product, with its operands.
struct Route {
  std::string path;
  dnnl::primitive primitive;
  std::unordered_map<int, Memory> arguments;
  double seconds = std::numeric_limits<double>::infinity();
};

dnnl::primitive_attr scales_along(int dimension) {
  dnnl::primitive_attr attributes;
  attributes.set_scales_mask(DNNL_ARG_WEIGHTS, 1 << dimension);
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

bool is_tuned(const dnnl::primitive_desc& plan) {
  return plan && std::string_view(plan.impl_info_str()).find("ref") == std::string_view::npos;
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
    row_scales_ = copy_of<float>(a.scales, a.rows);
    std::vector<Route> routes;
    for (const Type out : {Type::bf16, Type::f32}) {
      if (!routes.empty()) break;
      if (const auto plan = plan_matmul(a.rows, out); is_tuned(plan)) {
        routes.push_back(route("matmul", plan, a, {{k_, n_}, Type::s8, Layout::ba}));
      }
      if (const auto plan = plan_convolution(a.rows, out); is_tuned(plan)) {
        routes.push_back(route("convolution", plan, a, {{n_, k_, 1}, Type::s8, Layout::abc}));
      }
    }
    decline_unless(!routes.empty());
    route_ = fastest(routes);
    return route_.path;
  }

  void run(const std::int32_t* /*ids*/) { execute(route_); }

  void read_row(std::int64_t row, float* out) const {
    for (std::int64_t n = 0; n < n_; ++n) {
      const int sum = std::accumulate(&weights_[n * k_], &weights_[n * k_] + k_, 0);
      const float excess = offset * static_cast<float>(sum) * weight_scales_[n];
      out[n] = (output(row * n_ + n) - excess) * row_scales_[row];
    }
  }

 private:
  dnnl::primitive_desc plan_matmul(std::int64_t m, Type out) const {
    return dnnl::matmul::primitive_desc(engine_, {{m, k_}, Type::u8, Layout::ab},
                                        {{k_, n_}, Type::s8, Layout::any},
                                        {{m, n_}, out, Layout::ab}, scales_along(1), true);
  }

  dnnl::primitive_desc plan_convolution(std::int64_t m, Type out) const {
    return dnnl::convolution_forward::primitive_desc(
        engine_, dnnl::prop_kind::forward_inference, dnnl::algorithm::convolution_direct,
        {{1, k_, m}, Type::u8, Layout::nwc}, {{n_, k_, 1}, Type::s8, Layout::any},
        {{1, n_, m}, out, Layout::nwc}, {1}, {0}, {0}, scales_along(0), true);
  }

  Route route(const std::string& kind, const dnnl::primitive_desc& plan, const Tensor& a,
              const Memory::desc& weights_layout) {
    const dnnl::version_t* version = dnnl::version();
    const bool is_float32 = plan.dst_desc().get_data_type() == Type::f32;
    return {kind + " " + plan.impl_info_str() + (is_float32 ? " to float32" : "") + ", version " +
                std::to_string(version->major) + "." + std::to_string(version->minor),
            dnnl::primitive(plan),
            {{DNNL_ARG_SRC, unsigned_activations(a, plan.src_desc())},
             {DNNL_ARG_WEIGHTS, reordered_weights(weights_layout, plan.weights_desc())},
             {DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS,
              Memory({{n_}, Type::f32, Layout::a}, engine_, weight_scales_.data())},
             {DNNL_ARG_SCRATCHPAD, allocate(plan.scratchpad_desc())},
             {DNNL_ARG_DST, allocate(plan.dst_desc())}}};
  }

  void execute(const Route& route) {
    route.primitive.execute(stream_, route.arguments);
    stream_.wait();
  }

  /// By the best call of each, in turns, over 2 to 16 rounds.
  Route fastest(std::vector<Route>& routes) {
    const double deadline = omp_get_wtime() + 0.2;
    for (int round = 0; round < 2 || (round < 16 && omp_get_wtime() < deadline); ++round) {
      for (Route& route : routes) {
        const double begin = omp_get_wtime();
        execute(route);
        route.seconds = std::min(route.seconds, omp_get_wtime() - begin);
      }
    }
    return *std::ranges::min_element(routes, {}, &Route::seconds);
  }

  float output(std::int64_t index) const {
    const Memory& out = route_.arguments.at(DNNL_ARG_DST);
    if (out.get_desc().get_data_type() == Type::f32) {
      return static_cast<const float*>(out.get_data_handle())[index];
    }
    const std::uint32_t bits = static_cast<const std::uint16_t*>(out.get_data_handle())[index];
    return std::bit_cast<float>(bits << 16);
  }

  Memory allocate(const Memory::desc& layout) const {
    Memory memory(layout, engine_);
    ask_for_huge_pages(memory.get_data_handle(), layout.get_size());
    return memory;
  }

  Memory unsigned_activations(const Tensor& a, const Memory::desc& layout) const {
    Memory memory = allocate(layout);
    const auto* values = static_cast<const std::int8_t*>(a.data);
    std::transform(values, values + a.rows * k_,
                   static_cast<std::uint8_t*>(memory.get_data_handle()),
                   [](std::int8_t value) { return static_cast<std::uint8_t>(value + offset); });
    return memory;
  }

  Memory reordered_weights(const Memory::desc& from, const Memory::desc& to) {
    Memory plain(from, engine_, weights_.data());
    Memory reordered = allocate(to);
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
  Route route_;
};

}  // namespace
}  // namespace tilefold::peers

const TilefoldPeer* tilefold_peer() {
  return tilefold::peers::describe<tilefold::peers::OneDnn>("oneDNN");
}
