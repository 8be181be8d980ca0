// The types of weights that the plug-in multiplies, by ggml's names for them.
#pragma once

#include <string_view>

#include "tilefold/format.hpp"

namespace tilefold::ggml {

struct WeightType {
  std::string_view name;
  Format format;
};

inline constexpr WeightType weight_types[] = {
    {"f32", Format::float32},      {"f16", Format::float16},      {"bf16", Format::bfloat16},
    {"f8_e4m3", Format::f8_e4m3},  {"q8_0", Format::q8_0},        {"q5_0", Format::q5_0},
    {"q5_1", Format::q5_1},        {"q4_0", Format::q4_0},        {"q4_1", Format::q4_1},
    {"q2_0", Format::q2_0},        {"q1_0", Format::q1_0},        {"q2_K", Format::q2_k},
    {"q3_K", Format::q3_k},        {"q4_K", Format::q4_k},        {"q5_K", Format::q5_k},
    {"q6_K", Format::q6_k},        {"iq1_s", Format::iq1_s},      {"iq1_m", Format::iq1_m},
    {"iq2_xxs", Format::iq2_xxs},  {"iq2_xs", Format::iq2_xs},    {"iq2_s", Format::iq2_s},
    {"iq3_xxs", Format::iq3_xxs},  {"iq3_s", Format::iq3_s},      {"iq4_nl", Format::iq4_nl},
    {"iq4_xs", Format::iq4_xs},    {"tq1_0", Format::tq1_0},      {"tq2_0", Format::tq2_0},
    {"mxfp4", Format::ggml_mxfp4}, {"nvfp4", Format::ggml_nvfp4},
};

}  // namespace tilefold::ggml
