// A mutated file rarely gets past the checks on its header. This target starts behind them: it
// makes up well-formed tensors that are nearly a layer, in any naming and scheme.
#include <deque>
#include <map>

#include "checkpoint/safetensors.hpp"
#include "fuzz/fuzz.hpp"

namespace tilefold::fuzz {
namespace {

using detail::Dimensions;

struct Leaves {
  const char* gate;
  const char* up;
  const char* down;
};

struct Scheme {
  const char* suffix;
  const char* dtype;
  std::int64_t values_per_element;
  const char* scale_suffix = nullptr;
  const char* scale_dtype = "U8";
  std::int64_t values_per_scale = mx_block;
  const char* global_suffix = nullptr;
};

class Inventor {
 public:
  explicit Inventor(Bytes input) : choose_(input) {}

  const detail::Store& invent() {
    store_.gguf = choose_.one_in(4);
    detail::SettingMap& settings = store_.config.towers.front().all;
    settings["model_type"] = store_.config.model_type = choose_.among(
        {"", "gpt_oss", "mixtral", "glm4_moe", "gemma4", "qwen2_moe", "nemotron_h", "jetmoe"});
    for (const char* key : {"num_experts_per_tok", "num_experts"}) {
      settings[key] = static_cast<double>(choose_.below(4));
    }
    for (const char* key : {"n_group", "topk_group", "swiglu_limit", "routed_scaling_factor"}) {
      if (choose_.one_in(8)) settings[key] = std::vector<double>(choose_.below(9), 2);
    }
    if (choose_.one_in(4)) choose_blocks();
    add_layer();
    if (choose_.one_in(4)) add_layer();
    return store_;
  }

 private:
  void choose_blocks() {
    store_.config.scale_blocks = {{choose_.among({1, 0, 3}), choose_.below(64)}, {1, mx_block}};
  }

  /// Integers in int32 words. Their settings hold for the whole checkpoint.
  Scheme word_scheme() {
    detail::Config& config = store_.config;
    const std::int64_t bits = choose_.among({4, 4, 8, 3});
    config.quant_method = choose_.among({"compressed-tensors", "gptq", "awq"});
    config.integers.insert({bits, config.quant_method != "awq" && choose_.one_in(2)});
    config.scale_blocks.insert({1, mx_block});
    config.zero_points_less_one = choose_.one_in(2);
    if (config.quant_method == "compressed-tensors") {
      return {".weight_packed", "I32", 32 / bits, ".weight_scale", "BF16"};
    }
    return {".qweight", "I32", 32 / bits, ".scales", "F16"};
  }

  void add_layer() {
    const std::string block = choose_.among({"model.layers.0.mlp.", "blk.7.", "", ".", "h.0.h.1."});
    const auto leaves = choose_.among<Leaves>({{"gate_proj", "up_proj", "down_proj"},
                                               {nullptr, "gate_up_proj", "down_proj"},
                                               {nullptr, "mlp1_weight", "mlp2_weight"},
                                               {nullptr, "wi", "wo"},
                                               {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"}});
    const std::int64_t experts = 1 + choose_.below(3);
    const std::int64_t hidden = size();
    const std::int64_t inner = size();
    const Scheme stored = scheme();
    const bool numbered = choose_.one_in(2);
    const bool transposed = choose_.one_in(4);
    const bool biased = choose_.one_in(2);
    const bool fused = leaves.gate == nullptr && leaves.up != std::string_view("wi");
    for (std::int64_t expert = 0; expert < (numbered ? experts : 1); ++expert) {
      const std::string parent =
          block + "experts." + (numbered ? std::to_string(expert) + '.' : "");
      const auto add_projection = [&](const char* leaf, std::int64_t rows, std::int64_t columns) {
        const Dimensions outer = numbered ? Dimensions{} : Dimensions{experts};
        if (biased) add(parent + leaf + "_bias", "BF16", extended(outer, rows));
        if (transposed) std::swap(rows, columns);
        add_module(parent + leaf, extended(outer, rows), columns,
                   choose_.one_in(32) ? scheme() : stored);
      };
      if (leaves.gate != nullptr) add_projection(leaves.gate, inner, hidden);
      add_projection(leaves.up, fused ? 2 * inner : inner, hidden);
      add_projection(leaves.down, hidden, inner);
    }
    add_module(block + "gate", {experts}, hidden, scheme());
    if (biased) add(block + "gate.bias", "F32", {experts});
    for (const char* name : {"expert_bias", "router.per_expert_scale"}) {
      if (choose_.one_in(4)) add(block + name, "F32", {experts});
    }
    for (const char* name : {"bias", "router.scale", "shared_expert_gate.weight"}) {
      if (choose_.one_in(8)) add(block + name, "F32", {hidden});
    }
    if (choose_.one_in(4)) {
      add_module(block + "shared_expert.gate_up_proj", {2 * inner}, hidden, stored);
      add_module(block + "shared_expert.down_proj", {hidden}, inner, stored);
    }
  }

  std::int64_t size() { return choose_.among({32, 64, 1, 2, 16, 33, 96}); }

  Scheme scheme() {
    if (store_.gguf) {
      return choose_.among<Scheme>({{".weight", "MXFP4", 1},
                                    {".weight", "Q8_0", 1},
                                    {".weight", "Q4_0", 1},
                                    {".weight", "NVFP4", 1, nullptr, "", nv_block, ".scale"},
                                    {".weight", "F16", 1}});
    }
    if (choose_.one_in(4)) return word_scheme();
    return choose_.among<Scheme>(
        {{".weight", "BF16", 1},
         {"", "F32", 1},
         {".weight", "I8", 1, ".weight_scale", "F32", 1 + choose_.below(128)},
         {".weight_packed", "U8", 2, ".weight_scale"},
         {"_blocks", "U8", 2, "_scales"},
         {".weight", "F4", 1, ".scale", "F8_E8M0"},
         {".weight", "F8_E4M3", 1, ".weight_scale"},
         {".weight", "F8_E4M3", 1, ".weight_scale_inv", "F32"},
         {".weight_packed", "U8", 2, ".weight_scale", "F8_E4M3", nv_block, ".weight_global_scale"},
         {".weight", "U8", 2, ".weight_scale", "F8_E4M3", nv_block, ".weight_scale_2"},
         {"", "U8", 2, "_weight_scale", "F8_E4M3", nv_block, "_weight_scale_2"}});
  }

  static Dimensions extended(Dimensions shape, std::int64_t size) {
    shape.push_back(size);
    return shape;
  }

  void add_module(const std::string& name, const Dimensions& rows, std::int64_t columns,
                  const Scheme& stored) {
    const std::int64_t scales = 1 + (columns - 1) / stored.values_per_scale;
    const bool blocks = stored.suffix == std::string_view("_blocks");
    const bool qweight = stored.suffix == std::string_view(".qweight");
    const bool turned = qweight || (*stored.suffix == 0 && stored.scale_suffix != nullptr);
    const auto matrix = [&](std::int64_t height, std::int64_t width) {
      Dimensions shape = rows;
      shape.back() = turned ? width : height;
      return extended(shape, turned ? height : width);
    };
    const std::int64_t word_rows = 1 + (rows.back() - 1) / stored.values_per_element;
    add(name + stored.suffix, stored.dtype,
        blocks ? extended(extended(rows, scales), mx_block / 2)
        : qweight && store_.config.quant_method == "awq"
            ? matrix(word_rows, columns)
            : matrix(rows.back(), columns / stored.values_per_element));
    if (stored.global_suffix != nullptr) {
      add(name + stored.global_suffix, "F32", {rows.size() > 1 ? rows.front() : 1});
    }
    if (stored.scale_suffix == nullptr) return;
    add(name + stored.scale_suffix, stored.scale_dtype, matrix(rows.back(), scales));
    if (stored.dtype == std::string_view("I32") && (qweight || choose_.one_in(2))) {
      add(name + (qweight ? ".qzeros" : ".weight_zero_point"), "I32", matrix(word_rows, scales));
      if (choose_.one_in(8)) add(name + (qweight ? ".g_idx" : ".weight_g_idx"), "I32", {columns});
    }
    if (choose_.one_in(8)) add(name + ".weight_offset", "F16", rows);
  }

  void distort(std::string& dtype, Dimensions& shape) {
    const auto place = shape.begin() + choose_.below(std::ssize(shape));
    switch (choose_.below(5)) {
      case 0:
        *place = choose_.below(70);
        break;
      case 1:
        shape.erase(place);
        break;
      case 2:
        shape.insert(place, choose_.below(3));
        break;
      case 3:
        shape.assign(choose_.below(4), 1);
        break;
      default:
        dtype = choose_.among({"U8", "I8", "F4", "F16", "F32", "F64", "I32", "F8_E5M2", "BOOL"});
    }
  }

  void add(const std::string& name, std::string dtype, Dimensions shape) {
    if (choose_.one_in(64)) return;
    if (choose_.one_in(16)) distort(dtype, shape);
    std::int64_t bytes = 0;
    static const std::map<std::string, Format> block_formats = {{"MXFP4", Format::ggml_mxfp4},
                                                                {"NVFP4", Format::ggml_nvfp4},
                                                                {"Q8_0", Format::q8_0},
                                                                {"Q4_0", Format::q4_0}};
    if (block_formats.contains(dtype)) {
      const FormatTraits block = traits(block_formats.at(dtype));
      if (shape.empty() || shape.back() % block.block_values != 0) return;
      bytes = detail::count_elements(name, shape) / block.block_values * block.block_elements;
    } else {
      bytes = detail::TensorSpec{name, dtype, shape}.size_bytes();
    }
    const auto fill = static_cast<std::byte>(choose_.below(256));
    store_.add({name, dtype, shape, contents_.emplace_back(bytes, fill)});
  }

  Choices choose_;
  std::deque<std::vector<std::byte>> contents_;
  detail::Store store_;
};

}  // namespace

void layers(Bytes input) { read_everything(Inventor(input).invent()); }

}  // namespace tilefold::fuzz
