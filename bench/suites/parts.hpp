// The functions behind the table in suites.cpp.
#pragma once

#include "bench/runner.hpp"
#include "bench/suites/operands.hpp"

namespace tilefold::bench {

// matmul.cpp
void run_w8a8(Runner& runner);
void run_mx_shapes(Runner& runner, const std::string& title, MatmulCase spec);
void run_a16(Runner& runner);
void run_threads(Runner& runner);
void run_tiny(Runner& runner);
void run_custom_matmul(Runner& runner);

/// experts.cpp. Our own layers in the `others` formats run beside each case.
void run_layers(Runner& runner, std::initializer_list<Model> chosen,
                std::initializer_list<Encoding> formats, InputFormat input = InputFormat::precise,
                std::initializer_list<Format> others = {});

// formats.cpp
void run_quantize(Runner& runner);
void run_pack(Runner& runner);

// Each in a file of its own.
void run_fused(Runner& runner);
void run_sweep(Runner& runner);
void run_ladder(Runner& runner);

}  // namespace tilefold::bench
