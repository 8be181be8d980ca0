#include <memory>

#include "cuda/device.hpp"
#include "cuda/hopper/status.hpp"
#include "tests/cuda/platform.hpp"

namespace tilefold::test {

using detail::gpu::require_success;

std::string missing_gpu() {
  std::string why_none;
  const int ordinal = detail::gpu::current_device(why_none);
  if (ordinal < 0) return "no GPU: " + why_none;
  const detail::gpu::Device device = detail::gpu::describe_device(ordinal);
  return device.capability == 90 ? "" : device.name + " is not a Hopper GPU";
}

cuda::Stream test_stream() {
  static cudaStream_t stream = nullptr;
  if (stream == nullptr) {
    require_success(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "make a stream");
  }
  return stream;
}

std::function<void()> capture(const std::function<void()>& work) {
  require_success(cudaStreamBeginCapture(test_stream(), cudaStreamCaptureModeGlobal), "capture");
  cudaGraph_t graph = nullptr;
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(test_stream(), &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  require_success(cudaStreamEndCapture(test_stream(), &graph), "end the capture");
  cudaGraphExec_t executable = nullptr;
  require_success(cudaGraphInstantiate(&executable, graph, 0), "instantiate the graph");
  cudaGraphDestroy(graph);
  const std::shared_ptr<CUgraphExec_st> owner(executable, cudaGraphExecDestroy);
  return [owner] { require_success(cudaGraphLaunch(owner.get(), test_stream()), "run the graph"); };
}

}  // namespace tilefold::test
