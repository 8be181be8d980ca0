// The operators on a Hopper GPU. They take the arguments of their CPU namesakes, and follow
// docs/numerics.md too, but every view and list points to the memory of the current device.
//
// A call queues its work on the caller's stream and returns without waiting, so it can be captured
// in a CUDA graph. docs/gpu.md has the details, and says what has and has not been tested.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>

#include "tilefold/experts.hpp"

struct CUstream_st;

namespace tilefold::detail::gpu {
struct Weights;
struct Layer;
}  // namespace tilefold::detail::gpu

namespace tilefold::cuda {

/// The same type as `cudaStream_t`.
using Stream = CUstream_st*;

/// The GPU is absent, unsuitable, out of memory or faulty. Bad arguments are an Error instead.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// What was wrong with a list that only the device could read. The whole output is then NaN: a
/// quantized one has NaN scales, and int32, which has no NaN, is zero.
// NOLINTNEXTLINE(performance-enum-size): callers hold it as an int32.
enum class Status : std::int32_t { ok, bad_groups, bad_expert_id };

struct Context {
  Stream stream = nullptr;
  /// Device memory of at least `workspace_size` bytes, with any contents and alignment. When it is
  /// empty, the call takes its own in stream order, from a pool that keeps it for later calls.
  std::span<std::byte> workspace = {};
  /// By default, once the GPU has met a bad list, the next call on that GPU throws an Error. Given
  /// a word of device memory, the call reports there instead. Only failures are written, so one
  /// word can watch many calls.
  Status* status = nullptr;
};

/// Checks that the current device is a Hopper GPU and that it gives the CPU's results, once for
/// each device, and never during graph capture. Any other call here does so first if need be.
void initialize();

/// Waits for the stream, and throws the Error that the next call would, if an earlier call without
/// a status word had a bad list.
void check_status(Stream stream = nullptr);

/// Frees what the current device's pool keeps. Wait first for the calls that may still be using it.
void release_workspace();

/// Immutable weights on one device. Copies share their storage, and threads may share them.
class PackedWeights {
 public:
  explicit PackedWeights(std::shared_ptr<const detail::gpu::Weights> weights);

  Format format() const;
  const Shape& shape() const;
  std::int64_t group() const;
  Gated gated() const;
  std::size_t size_bytes() const;
  int device() const;

  /// For the library's own use.
  const detail::gpu::Weights& internals() const { return *weights_; }

 private:
  std::shared_ptr<const detail::gpu::Weights> weights_;
};

/// Packs onto the current device, from host or device memory. It waits for the stream.
PackedWeights pack(const View& weights, const PackOptions& options = {},
                   const Context& context = {});
PackedWeights pack(std::int64_t count, const std::function<View(std::int64_t)>& matrix,
                   const PackOptions& options = {}, const Context& context = {});

void quantize(const View& x, const MutableView& out, const QuantizeOptions& options = {},
              const Context& context = {});
void dequantize(const View& q, const MutableView& out, const Context& context = {});

struct Problem {
  View a;
  PackedWeights w;
  MutableView out;
  MatmulOptions options = {};
};

// Steps are host code, so `options.steps` must be empty.

void matmul(const View& a, const PackedWeights& w, const MutableView& out,
            const MatmulOptions& options = {}, const Context& context = {});
void matmul(std::span<const Problem> problems, const Context& context = {});
void grouped_matmul(const View& a, const PackedWeights& w, const Groups& groups,
                    const MutableView& out, const MatmulOptions& options = {},
                    const Context& context = {});
void grouped_matmul_k(const View& a, const PackedWeights& w, const Groups& groups,
                      const MutableView& out, const MatmulOptions& options = {},
                      const Context& context = {});

/// Suffices for `matmul`, and for `grouped_matmul` and `grouped_matmul_k` under any list of at most
/// one group per matrix of `w` or of `out`. Only formats and shapes are read.
std::size_t workspace_size(const View& a, const PackedWeights& w, const View& out,
                           const MatmulOptions& options = {});
/// Suffices for either grouped operator under any list as long as `groups`.
std::size_t workspace_size(const View& a, const PackedWeights& w, const Groups& groups,
                           const View& out, const MatmulOptions& options = {});
std::size_t workspace_size(std::span<const Problem> problems);

Routing route(const View& logits, std::span<std::int32_t> ids, std::span<float> weights,
              const RouteOptions& options, const Context& context = {});

class Experts {
 public:
  /// Copies the biases from host or device memory, and waits for the stream if there are any.
  Experts(PackedWeights gate_up, PackedWeights down, const ExpertsOptions& options = {},
          const Context& context = {});

  void operator()(const View& x, const Routing& routing, const MutableView& out,
                  const Context& context = {}) const;

  std::size_t workspace_size(std::int64_t tokens, std::int64_t top_k) const;

  std::int64_t expert_count() const { return down().shape().matrices; }
  std::int64_t hidden_size() const { return down().shape().rows; }
  std::int64_t intermediate_size() const { return down().shape().columns; }
  const PackedWeights& gate_up() const;
  const PackedWeights& down() const;

  /// The layer's options. The biases are float32 views of its own copies, on the device.
  ExpertsOptions options() const;

 private:
  std::shared_ptr<const detail::gpu::Layer> layer_;
};

}  // namespace tilefold::cuda
