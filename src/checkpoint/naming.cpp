#include "checkpoint/naming.hpp"

#include <algorithm>
#include <charconv>
#include <tuple>

#include "checkpoint/weights.hpp"

namespace tilefold::detail {
namespace {

constexpr Naming namings[] = {
    {"gate_proj", "up_proj", "down_proj"},              // Llama, Qwen, OLMoE
    {"", "gate_up_proj", "down_proj"},                  // gpt-oss, Phi-3, stacked by transformers
    {"w1", "w3", "w2"},                                 // Mixtral, DeepSeek-V4
    {"", "input_linear", "output_linear"},              // Granite MoE
    {"", "mlp1_weight", "mlp2_weight"},                 // gpt-oss as OpenAI names it
    {"wi_0", "wi_1", "wo"},                             // T5 1.1, Flan-T5
    {"", "wi", "wo", false},                            // T5
    {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"},  // GGUF
    {"", "ffn_gate_up_exps", "ffn_down_exps"},          //
    {"ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"},  //
    {"ffn_gate", "ffn_up", "ffn_down"},                    //
};

std::optional<std::int64_t> parse_number(std::string_view text) {
  std::uint32_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

/// The naming of which this leaf is the gate or the up projection. The down projection tells too
/// little: "wo" is a part of attention too.
const Naming* naming_of(std::string_view leaf) {
  const auto* found = std::ranges::find_if(
      namings, [&](const Naming& naming) { return leaf == naming.gate || leaf == naming.up; });
  return leaf.empty() || found == std::end(namings) ? nullptr : found;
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

/// A shared expert, or one of experts that are numbered in some other way: never the whole layer.
bool is_side_mlp(const Block& block, const Place& place) {
  return contains(place.inside, "shared") || contains(place.inside, "shexp") ||
         (!block.routed && contains(place.inside, "expert"));
}

void merge(Block& kept, Block found) {
  if (kept.naming == found.naming && kept.modules == found.modules) {
    kept.numbered_experts = std::max(kept.numbered_experts, found.numbered_experts);
    return;
  }
  if (kept.naming == nullptr || (found.routed && !kept.routed)) {
    found.beside = kept.beside;
    std::swap(kept, found);
  }
  if (found.naming != nullptr) kept.beside = found.module(found.naming->up, 0);
}

auto preference(const Stack& stack) {
  const std::string& name = stack.name;
  const bool language = !contains(name, "vis") && !contains(name, "audio") && name != "v.blk";
  return std::tuple(language, stack.routed, contains(name, "enc"), stack.layers.size());
}

}  // namespace

std::string Block::module(std::string_view leaf, std::int64_t expert) const {
  return modules + (numbered_experts > 0 ? std::to_string(expert) + '.' : "") + std::string(leaf);
}

std::vector<Stack> find_stacks(const Store& store) {
  std::map<std::string_view, std::map<std::int64_t, Block>> found;
  for (const auto& entry : store.tensors) {
    const std::string_view module = module_of(entry.first);
    const Naming* naming = naming_of(leaf_of(module));
    if (naming == nullptr) continue;
    const Place place = place_of(module);
    Block block = block_of(store, module, *naming);
    Block& kept = found[place.stack][place.layer];
    if (is_side_mlp(block, place)) {
      kept.beside = module;
    } else {
      merge(kept, std::move(block));
    }
  }

  std::vector<Stack> stacks;
  for (auto& [name, layers] : found) {
    std::erase_if(layers, [](const auto& layer) { return layer.second.naming == nullptr; });
    const bool routed =
        std::ranges::any_of(layers, [](const auto& layer) { return layer.second.routed; });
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

bool is_feed_forward_leaf(std::string_view leaf) {
  return naming_of(leaf) != nullptr ||
         std::ranges::find(namings, leaf, &Naming::down) != std::end(namings);
}

}  // namespace tilefold::detail
