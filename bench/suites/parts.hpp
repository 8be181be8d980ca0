// The functions behind the table in suites.cpp.
#pragma once

#include "bench/runner.hpp"

namespace tilefold::bench {

// matmul.cpp
void run_w8a8(Runner& runner);
void run_mxfp4(Runner& runner);
void run_mxfp4_t3(Runner& runner);
void run_mxfp4_random(Runner& runner);
void run_mxfp8(Runner& runner);
void run_a16(Runner& runner);
void run_threads(Runner& runner);
void run_tiny(Runner& runner);
void run_custom_matmul(Runner& runner);

// experts.cpp
void run_experts(Runner& runner);
void run_experts_int8(Runner& runner);
void run_experts_per_token(Runner& runner);
void run_experts_gguf(Runner& runner);
void run_models(Runner& runner);
void run_custom_layer(Runner& runner);

// formats.cpp
void run_quantize(Runner& runner);
void run_pack(Runner& runner);

// Each in a file of its own.
void run_fused(Runner& runner);
void run_sweep(Runner& runner);
void run_ladder(Runner& runner);

}  // namespace tilefold::bench
