#include "checkpoint/naming.hpp"

#include <algorithm>
#include <charconv>
#include <tuple>

#include "checkpoint/weights.hpp"

namespace tilefold::detail {
namespace {

constexpr Naming namings[] = {
    {"gate_proj", "up_proj", "down_proj"},              // Llama, Qwen, OLMoE
    {"linear_gate", "up_proj", "down_proj"},            // Hunyuan 4
    {"", "gate_up_proj", "down_proj"},                  // gpt-oss, Phi-3, stacked by transformers
    {"w1", "w3", "w2"},                                 // Mixtral, DeepSeek-V4
    {"", "input_linear", "output_linear"},              // Granite MoE
    {"", "mlp1_weight", "mlp2_weight"},                 // gpt-oss as OpenAI names it
    {"", "w13_weight", "w2_weight", true, true},        // Inkling
    {"wi_0", "wi_1", "wo"},                             // T5 1.1, Flan-T5
    {"", "wi", "wo", false},                            // T5
    {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"},  // GGUF
    {"", "ffn_gate_up_exps", "ffn_down_exps"},          //
    {"ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"},  //
    {"ffn_gate", "ffn_up", "ffn_down"},                    //
};

/// Aria's. Outside "experts", these names are those of many MLPs without a gate.
constexpr Naming stacked_fc = {"", "fc1", "fc2"};

std::optional<std::int64_t> parse_number(std::string_view text) {
  std::uint32_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

/// The naming of which this module is the gate or the up projection. The down projection tells too
/// little: "wo" is a part of attention too.
const Naming* naming_of(const Store& store, std::string_view module) {
  if (module.ends_with("experts.fc1")) return &stacked_fc;
  const std::string_view leaf = leaf_of(module);
  const std::string_view parent = module.substr(0, module.size() - leaf.size());
  const Naming* first = nullptr;
  for (const Naming& naming : namings) {
    if (leaf.empty() || (leaf != naming.gate && leaf != naming.up)) continue;
    if (leaf == naming.gate || naming.gate.empty() ||
        store.find(std::string(parent).append(naming.gate), weight_suffixes) != nullptr) {
      return &naming;
    }
    if (first == nullptr) first = &naming;
  }
  return first;
}

/// Takes the last part off `path`, which is empty or ends in a dot.
std::string_view pop(std::string_view& path) {
  if (path.empty()) return {};
  const std::string_view part = leaf_of(path.substr(0, path.size() - 1));
  path.remove_suffix(part.size() + 1);
  return part;
}

struct Place {
  std::string_view stack;
  std::int64_t layer = 0;
  /// What follows the number of the layer.
  std::string_view inside;
};

/// A module with no layer number in its name counts as layer 0.
Place place_of(std::string_view module) {
  std::string_view previous;
  for (std::size_t start = 0, end = 0; (end = module.find('.', start)) != std::string_view::npos;
       start = end + 1) {
    const std::string_view part = module.substr(start, end - start);
    const std::optional<std::int64_t> number = parse_number(part);
    if (number && is_one_of(previous, {"layers", "layer", "blocks", "block", "blk", "h"})) {
      return {module.substr(0, start - 1), *number, module.substr(end + 1)};
    }
    previous = part;
  }
  return {"", 0, module};
}

Block block_of(const Store& store, std::string_view module, const Naming& naming) {
  const std::string_view parent = module.substr(0, module.size() - leaf_of(module).size());
  std::string_view path = parent;
  const std::string_view last = pop(path);
  if (last == "experts") return {std::string(path), std::string(parent), &naming, 0, true};
  const std::string modules(path);
  const std::optional<std::int64_t> expert = parse_number(last);
  if (expert && pop(path) == "experts") {
    return {std::string(path), modules, &naming, *expert + 1, true};
  }
  const bool stacked = store.find(std::string(module), weight_suffixes)->shape.size() > 2;
  return {std::string(parent), std::string(parent), &naming, 0, stacked};
}

bool is_shared(const Block& block) {
  return block.naming->up.ends_with("_shexp") ||
         is_one_of(leaf_of(block.name()),
                   {"shared_expert", "shared_experts", "shared_mlp", "share_expert"});
}

void add_block(Block found, const Place& place, LayerBlocks& layer) {
  const auto is_same = [&](const Block& block) {
    return block.modules == found.modules && block.naming != nullptr &&
           block.naming->up == found.naming->up;
  };
  if (is_same(layer.main)) {
    layer.main.numbered_experts = std::max(layer.main.numbered_experts, found.numbered_experts);
    return;
  }
  if (layer.shared ? is_same(*layer.shared) : is_shared(found)) {
    layer.shared = std::move(found);
    return;
  }
  // One of experts that are shared or numbered in some other way is never the whole layer.
  const bool side =
      contains(place.inside, "shared") || (!found.routed && contains(place.inside, "expert"));
  if (!side && (layer.main.naming == nullptr || (found.routed && !layer.main.routed))) {
    std::swap(layer.main, found);
  }
  // The names come in order, so the tensors of a block nearly always follow each other.
  if (found.naming != nullptr && (layer.others.empty() || !is_same(layer.others.back()))) {
    layer.others.push_back(std::move(found));
  }
}

auto preference(const Stack& stack) {
  return std::tuple(tower_of(stack.name) == Tower::language, stack.routed,
                    contains(stack.name, "enc"), stack.layers.size());
}

}  // namespace

std::string Block::module(std::string_view leaf, std::int64_t expert) const {
  return modules + (numbered_experts > 0 ? std::to_string(expert) + '.' : "") + std::string(leaf);
}

std::vector<Stack> find_stacks(const Store& store) {
  std::map<std::string_view, std::map<std::int64_t, LayerBlocks>> found;
  for (const auto& entry : store.tensors) {
    const std::string_view module = module_of(entry.first);
    const Naming* naming = naming_of(store, module);
    if (naming == nullptr) continue;
    const Place place = place_of(module);
    if (!place.stack.empty() && is_in_attention(place.inside)) continue;
    LayerBlocks& layer = found[place.stack][place.layer];
    layer.prefix = module.substr(0, module.size() - place.inside.size());
    layer.number = place.layer;
    layer.tower = tower_of(place.stack);
    add_block(block_of(store, module, *naming), place, layer);
  }

  std::vector<Stack> stacks;
  for (auto& [name, layers] : found) {
    std::erase_if(layers, [](const auto& layer) { return layer.second.main.naming == nullptr; });
    const bool routed =
        std::ranges::any_of(layers, [](const auto& layer) { return layer.second.main.routed; });
    if (!layers.empty()) stacks.push_back({std::string(name), std::move(layers), routed});
  }
  std::ranges::stable_sort(stacks, std::greater(), preference);
  return stacks;
}

std::string_view module_of(std::string_view name) {
  const auto* suffix = std::ranges::find_if(
      weight_suffixes, [&](std::string_view ending) { return name.ends_with(ending); });
  return name.substr(0, name.size() - suffix->size());
}

std::string_view leaf_of(std::string_view name) { return name.substr(name.rfind('.') + 1); }

bool is_feed_forward(std::string_view module) {
  const std::string_view leaf = leaf_of(module);
  return module.ends_with("experts.fc1") || module.ends_with("experts.fc2") ||
         std::ranges::any_of(namings, [&](const Naming& naming) {
           return !leaf.empty() && is_one_of(leaf, {naming.gate, naming.up, naming.down});
         });
}

Tower tower_of(std::string_view name) {
  if (contains(name, "vis") || name == "v.blk") return Tower::vision;
  return contains(name, "audio") ? Tower::audio : Tower::language;
}

bool is_in_attention(std::string_view inside) {
  return contains_any(inside, {"attn.", "attention.", "Attention."});
}

}  // namespace tilefold::detail
