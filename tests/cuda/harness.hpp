// Runs the CPU tests' Trials and Layers on the device.
#pragma once

#include <gtest/gtest.h>

#include <deque>

#include "cuda/memory.hpp"
#include "tests/cuda/platform.hpp"
#include "tests/ops/layer.hpp"
#include "tests/ops/trial.hpp"

namespace tilefold::test {

/// Whether every value is NaN, once any scales are applied.
bool is_all_nan(const View& values);

class Gpu : public ::testing::Test {
 protected:
  void SetUp() override;

  /// A copy on the device, which lasts until `forget`.
  MutableView upload(const View& view);
  std::optional<View> upload_any(const std::optional<View>& view);
  template <typename T>
  std::span<T> upload(const std::vector<T>& list) {
    return {buffers_.emplace_back("test", list, test_stream()).template data<T>(), list.size()};
  }
  template <typename T>
  std::vector<T> download(std::span<T> list) {
    std::vector<T> result(list.size());
    detail::gpu::copy(result.data(), list.data(), list.size_bytes(), test_stream());
    return result;
  }
  /// Fills `array`, which has the layout that `on_device` was made from.
  Array download(const MutableView& on_device, const Array& array);
  void forget();

  /// With a status word, and a poisoned workspace of this size at an odd address.
  cuda::Context context(std::size_t workspace_size = 0);

  cuda::Problem problem(const Trial& trial);
  Array run(const Trial& trial);
  cuda::Experts experts(const Layer& layer);
  Array run(const Layer& layer);

  /// Compares with the reference and, on the integer paths, with the CPU's bits.
  void check(const Trial& trial);
  void check(const Case& spec) { check(Trial(spec)); }
  void check(const Layer& layer);
  void check(const LayerCase& spec) { check(Layer(spec)); }

  cuda::Status status();

 private:
  std::deque<detail::gpu::DeviceTensor> tensors_;
  std::deque<detail::gpu::Buffer> buffers_;
  std::span<cuda::Status> status_;
};

bool is_on_gpu(Format format);
/// Those whose formats the GPU takes.
std::vector<Operand> on_gpu(std::vector<Operand> operands);
std::vector<Pairing> on_gpu(std::vector<Pairing> pairings);

/// One or more for each form of the wide kernel's unrolled epilogue.
std::vector<Case> unrolled_cases();

/// One or more for each way in which a layer at one token multiplies.
std::vector<LayerCase> one_token_layers();

/// Replaces a layer's weights with ones that have corrections, but no row for DirectSums.
void make_foldable(Layer& layer);

/// The message of the `Exception` that `call` throws.
template <typename Exception = Error>
std::string refusal(const std::function<void()>& call) {
  try {
    call();
  } catch (const Exception& error) {
    return error.what();
  }
  return "no refusal";
}

inline ::testing::AssertionResult says(const std::string& message, const char* part) {
  return ::testing::AssertionResult(message.find(part) != std::string::npos) << message;
}

}  // namespace tilefold::test
