// What the benchmarks run: shapes, generated data and routing, and the work that they stand for.
// Everything generated is a function of its seed, whatever the thread count.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bench/ceilings.hpp"
#include "bench/data.hpp"
#include "tilefold/experts.hpp"

namespace tilefold::bench {

struct MatmulShape {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
};

/// As in "512x4096x1024".
std::string label(const MatmulShape& shape);

inline constexpr MatmulShape w8a8_shapes[] = {{512, 4096, 1024},  {128, 16384, 1024},
                                              {1024, 4096, 1024}, {512, 8192, 1024},
                                              {128, 16384, 2048}, {2048, 4096, 4096}};
inline constexpr MatmulShape mx_shapes[] = {{8448, 12288, 4096}, {8448, 4096, 4096},
                                            {8192, 1024, 1024},  {256, 256, 4096},
                                            {128, 4096, 8192},   {128, 81920, 4096}};

/// How weights are stored.
struct Encoding {
  Format format;
  std::int64_t group;

  constexpr Encoding(Format its_format, std::int64_t its_group = 0)
      : format(its_format), group(its_group) {}
};

/// As in "mxfp4" and "int4-group32".
std::string label(const Encoding& encoding);

/// The shape of a model's expert layer.
struct Model {
  std::string_view name;
  std::int64_t hidden = 0;
  std::int64_t intermediate = 0;
  std::int64_t experts = 0;
  std::int64_t top_k = 0;
};

inline constexpr Model gpt_oss_20b{"gpt-oss-20b", 2880, 2880, 32, 4};
inline constexpr Model qwen3_30b{"qwen3-30b-a3b", 2048, 768, 128, 8};
inline constexpr Model deepseek_v3{"deepseek-v3", 7168, 2048, 256, 8};
inline constexpr Model mixtral_8x7b{"mixtral-8x7b", 4096, 14336, 8, 2};
inline constexpr Model olmoe{"olmoe-1b-7b", 2048, 1024, 64, 8};
inline constexpr Model granite{"granite-1b-a400m", 1024, 512, 32, 8};
inline constexpr Model models[] = {gpt_oss_20b,  qwen3_30b, deepseek_v3,
                                   mixtral_8x7b, olmoe,     granite};

/// Throws Error, listing the names, for any other text.
const Model& find_model(std::string_view name);

enum class Projection : std::uint8_t { gate_up, down };

/// One expert's Student-t(4) weights: `[2I, H]` with the gate first, or `[H, I]`. In bfloat16 they
/// are the float layer of which every other format is a rounding.
Tensor generate_expert(const Model& model, Projection projection, std::int64_t expert,
                       Format format, const Context& context = {});

/// All the experts, as `[E, 2I, H]` or `[E, H, I]`.
Tensor generate_experts(const Model& model, Projection projection, Encoding encoding,
                        const Context& context = {});

/// A layer of those weights, packed a matrix at a time.
Experts generate_layer(const Model& model, Encoding encoding, const ExpertsOptions& options = {},
                       const Context& context = {});

/// Float32 `[tokens, hidden]`: Student-t(4), with outlier channels.
Tensor generate_tokens(std::int64_t tokens, std::int64_t hidden, const Context& context = {});

enum class Skew : std::uint8_t {
  even,    ///< Every expert is as likely as any other.
  skewed,  ///< Zipf's law: the r-th most popular expert is drawn with weight 1 / r.
};

/// A Routing that owns its lists.
struct Routes {
  std::vector<std::int32_t> ids;
  std::vector<float> weights;
  std::int64_t top_k = 0;

  Routing routing() const { return {ids, weights, top_k}; }
};

/// Each token gets `top_k` different experts, with weights that sum to 1.
Routes generate_routes(const Model& model, std::int64_t tokens, Skew skew);

/// `routes` and copies with the experts renamed. All are the same work, and each uses experts that
/// the ones before it used longest ago, so that calls in turn read their weights from memory.
std::vector<Routes> rotations(const Routes& routes, std::int64_t experts);

/// The bytes of data and scales that a checkpoint holds for these weights.
double checkpoint_bytes(Format format, const Shape& shape, std::int64_t group = 0);

/// 2MNK operations, and the bytes of the weights. `input` is what the activations become.
Work matmul_work(const MatmulShape& shape, Encoding weights, InputFormat input);

/// The operations of the slots that are not skipped, and the bytes of the experts that they hit.
Work experts_work(const Experts& layer, const Routing& routing);

}  // namespace tilefold::bench
