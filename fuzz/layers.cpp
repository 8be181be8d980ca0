// A mutated file rarely gets past the checks on its header. This target starts behind them: it
// makes up well-formed tensors that are nearly a layer, in any naming and scheme.
#include <deque>
#include <map>

#include "checkpoint/safetensors.hpp"
#include "fuzz/fuzz.hpp"
#include "support/arithmetic.hpp"

namespace tilefold::fuzz {
namespace {

using detail::Dimensions, detail::divide_up;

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
  std::int64_t rows_per_scale = 1;
  const char* global_suffix = nullptr;
};

const std::map<std::string, Format> ggml_types = {{"MXFP4", Format::ggml_mxfp4},
                                                  {"NVFP4", Format::ggml_nvfp4},
                                                  {"Q8_0", Format::q8_0},
                                                  {"Q4_0", Format::q4_0},
                                                  {"Q4_K", Format::q4_k}};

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
    store_.config.quant_method = choose_.among({"gptq", "awq", "", "fp8", "quark"});
    if (store_.config.quant_method == "gptq") store_.config.layout = detail::Layout::gptq;
    if (store_.config.quant_method == "awq") store_.config.layout = detail::Layout::awq;
    for (const bool is_signed : {false, true}) {
      if (choose_.one_in(2)) store_.config.signed_codes.insert(is_signed);
    }
    if (!choose_.one_in(8)) settings["hidden_act"] = "silu";
    store_.config.zero_points_less_one = choose_.one_in(2);
    store_.config.activation_order = choose_.one_in(8);
    states_schemes_ = !choose_.one_in(4);
    fill_ = choose_.among({0x38, 0x77, 0x88, 0x7F, 0x80, 0, 0xFF});
    add_layer();
    if (choose_.one_in(4)) add_layer();
    return store_;
  }

 private:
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

  std::int64_t size() { return choose_.among({32, 64, 1, 2, 16, 33, 96, 8, 256}); }

  Scheme scheme() {
    if (store_.gguf) {
      const char* type = choose_.among({"MXFP4", "NVFP4", "Q8_0", "Q4_0", "Q4_K", "F16"});
      return {.suffix = ".weight",
              .dtype = type,
              .values_per_element = 1,
              .global_suffix = type == std::string_view("NVFP4") ? ".scale" : nullptr};
    }
    const std::int64_t group =
        choose_.one_in(2) ? 1 + choose_.below(128) : choose_.among({32, 64, 1024});
    const std::int64_t height = choose_.among({1, 3, 128, 1024});
    const std::int64_t per_word = choose_.among({8, 8, 4, 16});
    const auto chosen = choose_.among<Scheme>(
        {{".weight", "BF16", 1},
         {"", "F32", 1},
         {".weight", "I8", 1, ".weight_scale", "F32", group},
         {".weight_packed", "U8", 2, ".weight_scale"},
         {"_blocks", "U8", 2, "_scales"},
         {".weight", "F4", 1, ".scale", "F8_E8M0"},
         {".weight", "F8_E4M3", 1, ".weight_scale"},
         {".weight", "F8_E4M3", 1, ".weight_scale_inv", "F32", group, height},
         {".weight", "F8_E4M3", 1, ".scale", "F8_E8M0", group, height},
         {"", "F8_E4M3", 1, "_weight_scale", "F32", 1024, 1024},
         {".weight_packed", "U8", 2, ".weight_scale", "F8_E4M3", 16, 1, ".weight_global_scale"},
         {".weight", "U8", 2, ".weight_scale", "F8_E4M3", 16, 1, ".weight_scale_2"},
         {"", "U8", 2, "_weight_scale", "F8_E4M3", 16, 1, "_weight_scale_2"},
         {".weight_packed", "I32", per_word, ".weight_scale", "BF16", group},
         {".weight", "I32", 8, ".weight_scale", "F32", 1024},
         {".qweight", "I32", per_word, ".scales", "F16", group}});
    if (states_schemes_) {
      store_.config.scale_blocks.insert({chosen.rows_per_scale, chosen.values_per_scale});
      store_.config.float_bits.insert(4);
      store_.config.integers.insert({32 / per_word, choose_.one_in(2)});
    }
    return chosen;
  }

  static Dimensions extended(Dimensions shape, std::int64_t size) {
    shape.push_back(size);
    return shape;
  }

  void add_module(const std::string& name, const Dimensions& rows, std::int64_t columns,
                  const Scheme& stored) {
    const std::string_view suffix = stored.suffix;
    const bool qweight = suffix == ".qweight";
    const bool awq = qweight && store_.config.quant_method == "awq";
    // As GPTQ and AWQ store their matrices, and ModelOpt its stacks.
    const bool turned = qweight || (suffix.empty() && stored.scale_suffix != nullptr);
    const auto shape = [&](std::int64_t rows_per_element, std::int64_t per_element) {
      Dimensions sizes = extended(rows, divide_up(columns, per_element));
      sizes.end()[-2] = divide_up(rows.back(), rows_per_element);
      if (turned) std::swap(sizes.end()[-2], sizes.back());
      return sizes;
    };
    const std::int64_t per_element = stored.values_per_element;
    const std::int64_t group = stored.values_per_scale;
    add(name + stored.suffix, stored.dtype,
        suffix == "_blocks" ? extended(shape(1, group), mx_block / 2)
        : awq               ? shape(per_element, 1)
                            : shape(1, per_element));
    if (stored.global_suffix != nullptr) {
      add(name + stored.global_suffix, "F32", {choose_.one_in(4) ? rows.front() : 1});
    }
    if (stored.scale_suffix == nullptr) return;
    add(name + stored.scale_suffix, stored.scale_dtype, shape(stored.rows_per_scale, group));
    if (choose_.one_in(16)) add(name + ".weight_offset", "F16", rows);
    if (choose_.one_in(8)) add(name + ".input_scale", "F32", {1});
    if (stored.dtype != std::string_view("I32")) return;

    if (!qweight && choose_.one_in(4)) {
      add(name + ".weight_zero_point", "I8", shape(1, group));
    } else if (qweight || choose_.one_in(2)) {
      add(name + (qweight ? ".qzeros" : ".weight_zero_point"), "I32", shape(per_element, group));
    }
    if (!qweight && !choose_.one_in(4)) add_integers(name + ".weight_shape", shape(1, 1));
    if (!choose_.one_in(2)) return;
    Dimensions indices(columns);
    for (std::int64_t k = 0; k < columns; ++k) indices[k] = k / group;
    add_integers(name + (qweight ? ".g_idx" : ".weight_g_idx"), indices);
  }

  void add_integers(const std::string& name, Dimensions values) {
    if (choose_.one_in(16)) values[choose_.below(std::ssize(values))] = choose_.extreme();
    const Bytes bytes = std::as_bytes(std::span(values));
    store_.add(
        {name, "I64", {std::ssize(values)}, contents_.emplace_back(bytes.begin(), bytes.end())});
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
    if (const auto type = ggml_types.find(dtype); type != ggml_types.end()) {
      if (shape.empty() || shape.back() % traits(type->second).block_values != 0) return;
      bytes = elements_per_row(type->second, detail::count_elements(name, shape));
    } else {
      bytes = detail::TensorSpec{name, dtype, shape}.size_bytes();
    }
    const auto fill = static_cast<std::byte>(choose_.one_in(8) ? choose_.below(256) : fill_);
    store_.add({name, dtype, shape, contents_.emplace_back(bytes, fill)});
  }

  Choices choose_;
  std::deque<std::vector<std::byte>> contents_;
  detail::Store store_;
  bool states_schemes_ = false;
  int fill_ = 0;
};

}  // namespace

void layers(Bytes input) { read_everything(Inventor(input).invent()); }

}  // namespace tilefold::fuzz
