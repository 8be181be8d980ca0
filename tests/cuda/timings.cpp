// Times the operators and the ceiling for copying, for scripts/gpu-check.
#include <numeric>
#include <random>

#include "tests/cuda/timing.hpp"

namespace tilefold::test {
namespace {

cuda::PackedWeights weights(Format format, Index matrices, Index n, Index k,
                            Texture texture = Texture::normal) {
  const Tensor matrix = operand(format, n, k, texture);
  return cuda::pack(matrices, [&](Index) { return matrix.view(); }, {}, {test_stream()});
}

cuda::Context using_workspace(const Buffer& workspace) {
  return {test_stream(), {workspace.data(), std::size_t(workspace.size())}};
}

void time_copy() {
  std::vector<std::uint32_t> bits(1 << 28);
  std::generate(bits.begin(), bits.end(), std::minstd_rand());
  const Buffer from("timings", bits, test_stream());
  const Buffer to("timings", from.size());
  const double time = seconds([&](Index) {
    require_success(
        cudaMemcpyAsync(to.data(), from.data(), to.size(), cudaMemcpyDeviceToDevice, test_stream()),
        "copy");
  });
  report("ceiling: 1 GiB, read + written", "copy", time, 2e-9 * to.size(), "GB/s");
}

/// To bfloat16, with `m` rows for each group.
void time_products(Index groups, Index m, Index n, Index k) {
  const Index rows = groups * m;
  const Buffer counts("timings", std::vector<std::int64_t>(groups, m), test_stream());
  const Groups list = Groups::counts({counts.data<std::int64_t>(), std::size_t(groups)});
  const DeviceTensor out = on_device(Tensor(Format::bfloat16, {rows, n}));
  const auto time = [&](const char* who, Format a_format, Format w_format,
                        Texture texture = Texture::normal) {
    const DeviceTensor a = on_device(operand(a_format, rows, k));
    const cuda::PackedWeights w = weights(w_format, groups, n, k, texture);
    const Buffer workspace("timings", Index(cuda::workspace_size(a.view(), w, out.view())));
    const auto call = [&](Index) {
      if (groups == 1) return cuda::matmul(a.view(), w, out.view(), {}, using_workspace(workspace));
      cuda::grouped_matmul(a.view(), w, list, out.view(), {}, using_workspace(workspace));
    };
    report(product_name(groups, k), who, seconds(call), 2e-12 * rows * n * k, "TOPS");
  };
  time("Tilefold W8A8", Format::int8, Format::int8);
  time("Tilefold MXFP4 x int8", Format::int8, Format::mxfp4);
  time("Tilefold Student-t MXFP4", Format::int8, Format::mxfp4, Texture::student);
  time("Tilefold MXFP4 x precise", Format::bfloat16, Format::mxfp4);
}

/// The rate counts the weights of the experts that a call uses. Each call has a routing of its own,
/// so that they do not stay in the cache.
void time_layer() {
  constexpr Index experts = 32;
  constexpr Index top_k = 4;
  constexpr Index size = 2880;
  const cuda::Experts layer(weights(Format::mxfp4, experts, 2 * size, size),
                            weights(Format::mxfp4, experts, size, size),
                            {.activation = ActivationKind::swiglu_clamped});
  std::minstd_rand random;
  std::vector<std::int32_t> deck(experts);
  std::iota(deck.begin(), deck.end(), 0);
  for (const Index tokens : {1, 4, 16}) {
    const std::size_t slots = tokens * top_k;
    std::vector<std::int32_t> ids;
    double used = 0;
    for (Index call = 0; call < calls_per_graph; ++call) {
      std::vector<bool> seen(experts);
      for (Index token = 0; token < tokens; ++token) {
        std::shuffle(deck.begin(), deck.end(), random);
        for (Index i = 0; i < top_k; ++i) seen[ids.emplace_back(deck[i])] = true;
      }
      used += double(std::count(seen.begin(), seen.end(), true)) / calls_per_graph;
    }
    const Buffer all_ids("timings", ids, test_stream());
    const Buffer shares("timings", std::vector(slots, 1.0F / top_k), test_stream());
    const DeviceTensor x = on_device(operand(Format::bfloat16, tokens, size));
    const DeviceTensor out = on_device(Tensor(Format::bfloat16, {tokens, size}));
    const Buffer workspace("timings", Index(layer.workspace_size(tokens, top_k)));
    const double time = seconds([&](Index call) {
      const Routing routing{{all_ids.data<std::int32_t>() + call * slots, slots},
                            {shares.data<float>(), slots},
                            top_k};
      layer(x.view(), routing, out.view(), using_workspace(workspace));
    });
    report("gpt-oss-20b layer, T = " + std::to_string(tokens), "Tilefold MXFP4 x precise", time,
           1e-9 * used * 3 * size * size * 17 / 32, "GB/s");
  }
}

}  // namespace
}  // namespace tilefold::test

int main() try {
  using namespace tilefold::test;
  tilefold::cuda::initialize();
  time_copy();
  time_layer();
  for (const Index groups : {1, 8}) {
    for (const Index k : depths) time_products(groups, side, side, k);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
