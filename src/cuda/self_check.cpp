// The CPU back end, which the tests hold to the reference, is the judge. The cases take each
// tensor-core kernel, with enough tiles and K that every cluster reuses its pipeline and both of
// its consumers, and between them every other kernel.
#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "cuda/initialize.hpp"
#include "cuda/memory.hpp"

namespace tilefold::detail::gpu {
namespace {

class SelfCheck {
 public:
  explicit SelfCheck(cuda::Stream stream) : gpu_{.stream = stream} {}

  /// `exact_floats` makes the values small integers, whose sums are the same in any order.
  bool multiplies(Format format, InputFormat input, Format out_format, Index m, Index n,
                  bool exact_floats = false) {
    const Tensor a = floats({m, k}, exact_floats);
    const Tensor w = quantize(floats({n, k}, exact_floats), format, 0, {}, cpu_);
    const Tensor bias = floats({n}, false);
    Tensor expected(out_format, {m, n});
    const DeviceTensor out = upload(expected);
    matmul(a, pack(w, {}, cpu_), expected, {.input_format = input, .bias = bias}, cpu_);
    const DeviceTensor device_a = upload(a);
    const DeviceTensor device_bias = upload(bias);
    const cuda::PackedWeights device_w = cuda::pack(w, {}, gpu_);
    cuda::matmul(device_a.view(), device_w, out.view(),
                 {.input_format = input, .bias = device_bias.view()}, gpu_);
    return equal(expected, out);
  }

  bool runs_experts(InputFormat input, Format down_format, Index tokens) {
    constexpr Index hidden = 96;
    std::vector<std::int32_t> ids(2 * tokens);
    for (std::int32_t& id : ids) id = std::int32_t(random_() % 4) - 1;
    const Tensor x = floats({tokens, hidden}, false);
    const Tensor weights = floats({2 * tokens}, false);
    const Tensor gate_up = quantize(floats({3, 128, hidden}, false), Format::mxfp4, 0, {}, cpu_);
    const Tensor down = quantize(floats({3, hidden, 64}, false), down_format, 0, {}, cpu_);
    const auto routing = [&](const void* its_ids, const void* its_weights) {
      return Routing{{static_cast<const std::int32_t*>(its_ids), ids.size()},
                     {static_cast<const float*>(its_weights), ids.size()},
                     2};
    };
    Tensor expected(Format::float32, {tokens, hidden});
    const DeviceTensor out = upload(expected);
    Experts(pack(gate_up, {}, cpu_), pack(down, {}, cpu_), {.input_format = input})(
        x, routing(ids.data(), weights.view().data), expected, cpu_);
    const std::array inputs = {upload(x), upload(View(ids.data(), {2 * tokens})), upload(weights)};
    const cuda::Experts layer(cuda::pack(gate_up, {}, gpu_), cuda::pack(down, {}, gpu_),
                              {.input_format = input}, gpu_);
    layer(inputs[0].view(), routing(inputs[1].view().data, inputs[2].view().data), out.view(),
          gpu_);
    return equal(expected, out);
  }

 private:
  static constexpr Index k = 700;

  /// Rare large values put some MXFP4 blocks outside their windows, and some `precise` integers
  /// beyond 8 bits.
  Tensor floats(const Shape& shape, bool small_integers) {
    Tensor tensor(Format::float32, shape);
    for (float& value :
         std::span(static_cast<float*>(tensor.view().data), tensor.size_bytes() / sizeof(float))) {
      const int draw = int(random_() % 2001) - 1000;
      value = small_integers ? float(draw % 8) : float(draw) / (draw % 499 == 0 ? 32 : 1024);
    }
    return tensor;
  }

  DeviceTensor upload(const View& view) const { return {"self-check", view, gpu_.stream}; }

  bool equal(const Tensor& expected, const DeviceTensor& out) const {
    Tensor got(expected.format(), expected.shape());
    out.read(got, gpu_.stream);
    return std::memcmp(got.view().data, expected.view().data, got.size_bytes()) == 0;
  }

  Context cpu_{.threads = 1};
  cuda::Context gpu_;
  std::minstd_rand random_;
};

}  // namespace

std::string self_check(const Device& device, cuda::Stream stream) {
  SelfCheck check(stream);
  const auto fault = [](const char* what) { return what + std::string(" differs from the CPU's"); };
  // A square of turns, three for each cluster, with a ragged edge on both sides.
  const auto side = Index(std::ceil(std::sqrt(1.5 * double(device.multiprocessors))));
  using enum InputFormat;
  if (!check.multiplies(Format::int8, per_token, Format::bfloat16, 128 * side - 5,
                        256 * side - 56)) {
    return fault("W8A8");
  }
  if (!check.multiplies(Format::int8, mxfp4, Format::float32, 7, 200))
    return fault("int8 on few rows");
  if (!check.multiplies(Format::mxfp4, precise, Format::float32, 70, 200)) return fault("MXFP4");
  if (!check.multiplies(Format::mxfp4, precise, Format::float16, 7, 200))
    return fault("MXFP4 on few rows");
  if (!check.multiplies(Format::mxfp8_e4m3, bfloat16, Format::float32, 70, 200, true))
    return fault("MXFP8");
  if (!check.runs_experts(precise, Format::mxfp4, 5) || !check.runs_experts(mxfp4, Format::int8, 5))
    return fault("an expert layer in four launches");
  return check.runs_experts(mxfp4, Format::int8, 20) ? "" : fault("an expert layer");
}

}  // namespace tilefold::detail::gpu
