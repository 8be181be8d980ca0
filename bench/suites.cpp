#include "bench/suites.hpp"

#include "bench/suites/parts.hpp"

namespace tilefold::bench {
namespace {

using enum Format;

/// One machine's share of a layer that is spread over eight. The whole has 11 billion weights.
constexpr Model deepseek_share{"deepseek-v3-ep8", deepseek_v3.hidden, deepseek_v3.intermediate,
                               deepseek_v3.experts / 8, deepseek_v3.top_k};

constexpr Suite all_suites[] = {
    {"w8a8", "int8 x int8 on the W8A8 shapes", run_w8a8, true},
    {"mxfp4", "MXFP4 x MXFP4 on the MX shapes, normal data",
     [](Runner& r) {
       run_mx_shapes(r, "MXFP4 x MXFP4, normal data", {{}, mxfp4, InputFormat::mxfp4});
     },
     true},
    {"mxfp4-t3", "the same on Student-t(3) data",
     [](Runner& r) {
       run_mx_shapes(r, "MXFP4 x MXFP4, Student-t(3) data",
                     {{}, mxfp4, InputFormat::mxfp4, Distribution::student_t3});
     },
     true},
    {"mxfp4-random", "the same with random scales, so that nothing folds",
     [](Runner& r) {
       run_mx_shapes(r, "MXFP4 x MXFP4, random scales",
                     {{}, mxfp4, InputFormat::mxfp4, Distribution::random_scales, mxfp4});
     }},
    {"mxfp8", "MXFP8 x MXFP8 on the MX shapes",
     [](Runner& r) {
       run_mx_shapes(r, "MXFP8 x MXFP8", {{}, mxfp8_e4m3, InputFormat::mxfp8_e4m3});
     }},
    {"a16", "bfloat16 activations: W4A16, W8A16 and bfloat16 weights", run_a16},
    {"experts", "MXFP4 expert layers",
     [](Runner& r) {
       run_layers(r, {gpt_oss_20b, qwen3_30b}, {mxfp4});
     },
     true},
    {"experts-int8", "int8 expert layers",
     [](Runner& r) {
       run_layers(r, {gpt_oss_20b, qwen3_30b}, {int8});
     }},
    {"experts-per-token", "both with one int8 scale per token",
     [](Runner& r) {
       for (const Format format : {int8, mxfp4}) {
         run_layers(r, {gpt_oss_20b, qwen3_30b}, {format}, InputFormat::per_token);
       }
     }},
    {"experts-gguf", "expert layers of ggml's types, beside our MXFP4 and int8",
     [](Runner& r) {
       run_layers(r, {qwen3_30b, granite},
                  {q4_0, q4_1, q4_k, iq4_nl, iq4_xs, q5_0, q5_1, q5_k, q6_k, q8_0},
                  InputFormat::precise, {mxfp4, int8});
     }},
    {"experts-low", "expert layers of ggml's types of one to three bits, beside Q4_K",
     [](Runner& r) {
       run_layers(r, {qwen3_30b, granite},
                  {q3_k, q2_k, iq3_s, iq3_xxs, iq2_s, iq2_xs, iq2_xxs, iq1_s, iq1_m, q2_0, q1_0,
                   tq2_0, tq1_0},
                  InputFormat::precise, {q4_k});
     }},
    {"experts-scaled", "expert layers of NVFP4, int4 and FP8, beside our MXFP4 and int8",
     [](Runner& r) {
       run_layers(r, {qwen3_30b, granite},
                  {nvfp4, ggml_nvfp4, {int4, 32}, {int4, 128}, {uint4, 128}, {fp8_e4m3, 128}},
                  InputFormat::precise, {mxfp4, int8});
     }},
    {"models", "the expert layers of three other models",
     [](Runner& r) {
       for (const Format format : {mxfp4, int8}) {
         run_layers(r, {deepseek_share, mixtral_8x7b, olmoe}, {format});
       }
     }},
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
  const Custom& custom = runner.settings().custom;
  if (custom.model.empty()) return run_custom_matmul(runner);
  run_layers(runner, {find_model(custom.model)}, {custom.weights}, custom.input);
}

}  // namespace tilefold::bench
