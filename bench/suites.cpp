#include "bench/suites.hpp"

#include "bench/suites/parts.hpp"

namespace tilefold::bench {
namespace {

constexpr Suite all_suites[] = {
    {"w8a8", "int8 x int8 on the W8A8 shapes", run_w8a8, true},
    {"mxfp4", "MXFP4 x MXFP4 on the MX shapes, normal data", run_mxfp4, true},
    {"mxfp4-t3", "the same on Student-t(3) data", run_mxfp4_t3, true},
    {"mxfp4-random", "the same with random scales, so that nothing folds", run_mxfp4_random},
    {"mxfp8", "MXFP8 x MXFP8 on the MX shapes", run_mxfp8},
    {"a16", "bfloat16 activations: W4A16, W8A16 and bfloat16 weights", run_a16},
    {"experts", "MXFP4 expert layers", run_experts, true},
    {"experts-int8", "int8 expert layers", run_experts_int8},
    {"experts-per-token", "both with one int8 scale per token", run_experts_per_token},
    {"experts-gguf", "expert layers of ggml's types, beside our MXFP4 and int8", run_experts_gguf},
    {"models", "the expert layers of three other models", run_models},
    {"fused", "grouped matmul, SwiGLU and requantization, against its parts", run_fused},
    {"quantize", "the quantizers", run_quantize},
    {"pack", "the speed of packing and the packed size", run_pack},
    {"threads", "all threads against one", run_threads},
    {"sweep", "every M to 600, and N and K off the tile sizes", run_sweep},
    {"tiny", "a tiny call against an empty OpenMP region", run_tiny},
    {"ladder", "the optimizations, switched on one at a time", run_ladder},
};

}  // namespace

std::span<const Suite> suites() { return all_suites; }

void run_custom(Runner& runner) {
  if (runner.settings().custom.model.empty()) {
    run_custom_matmul(runner);
  } else {
    run_custom_layer(runner);
  }
}

}  // namespace tilefold::bench
