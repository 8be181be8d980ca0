#include "tilefold/checkpoint.hpp"

#include <algorithm>

#include "checkpoint/layer.hpp"
#include "checkpoint/meter.hpp"
#include "support/arithmetic.hpp"

namespace tilefold {
namespace detail {

struct Model {
  std::filesystem::path path;
  Store store;
  std::vector<Stack> stacks;

  /// The layer with all that its result depends on.
  Layer runnable(std::int64_t number, bool shared,
                 const std::optional<Activation>& activation = {}) const {
    Layer found = layer(number, shared, activation);
    const LayerBlocks& blocks = stacks.front().layers.at(number);
    check_row_order(Site(store, blocks, blocks.main), found);
    return found;
  }

  Layer layer(std::int64_t number, bool shared, const std::optional<Activation>& activation) const {
    const Architecture* known = find_architecture(store.config.model_type, store.gguf);
    const bool has_layer = !stacks.empty() && stacks.front().layers.contains(number);
    if (!has_layer && known != nullptr && !known->other_experts.empty()) {
      fail(quote(path.string()), " has no layer ", number, " that can run: the model ",
           known->other_experts);
    }
    if (stacks.empty()) {
      fail(quote(path.string()), " holds no feed-forward layer under a known name, such as ",
           "'model.layers.0.mlp.gate_proj.weight'");
    }
    const auto& layers = stacks.front().layers;
    const auto found = layers.find(number);
    if (found == layers.end()) {
      fail(quote(path.string()), " has no feed-forward layer ", number, "; it has ", layers.size(),
           ", numbered from ", layers.begin()->first, " to ", layers.rbegin()->first);
    }
    const LayerBlocks& blocks = found->second;
    if (shared && !blocks.shared) fail(quote(blocks.main.name()), " has no shared expert");
    return resolve_layer(store, blocks, shared ? *blocks.shared : blocks.main, activation);
  }
};

namespace {

void choose_stack(std::vector<Stack>& stacks, std::string_view wanted) {
  const auto chosen = std::ranges::find_if(
      stacks, [&](const Stack& stack) { return contains(stack.name, wanted); });
  if (chosen == stacks.end()) {
    std::string names;
    for (const Stack& stack : stacks) names += ' ' + quote(stack.name);
    fail("no stack of layers is named ", quote(wanted), "; the checkpoint has",
         names.empty() ? " none" : names);
  }
  std::rotate(stacks.begin(), chosen, chosen + 1);
}

Range expert_range(const LayerInfo& info, std::int64_t first, std::optional<std::int64_t> count) {
  if (first < 0 || first > info.expert_count - (count == 0 ? 0 : 1)) {
    fail(quote(info.name), " has no expert ", first, "; it has ", info.expert_count);
  }
  const std::int64_t rest = info.expert_count - first;
  if (count && (*count < 0 || *count > rest)) {
    fail("load_experts: expert_count is ", *count, ", and must be from 0 to ", rest);
  }
  return {first, first + count.value_or(rest)};
}

void check_options(const LoadOptions& options, const LayerInfo& info) {
  check_format_options("load_experts", options.format, options.group);
  if (is_gated(info.activation.kind) != (info.gated != Gated::none)) {
    fail("load_experts: the activation ", info.activation.kind, " does not suit ", quote(info.name),
         ", which has ", info.gated == Gated::none ? "no gate" : "a gate");
  }
}

std::optional<View> view_of(const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(tensor->view()) : std::nullopt;
}

}  // namespace
}  // namespace detail

Checkpoint::Checkpoint(const std::filesystem::path& path, std::string_view stack,
                       const ModelSettings& settings) {
  detail::Model model{path, detail::open_store(detail::locate(path), settings), {}};
  model.stacks = detail::find_stacks(model.store);
  if (!stack.empty()) detail::choose_stack(model.stacks, stack);
  model_ = std::make_shared<const detail::Model>(std::move(model));
}

std::string_view Checkpoint::container() const {
  return model_->store.gguf ? "gguf" : "safetensors";
}

const std::string& Checkpoint::model_type() const { return model_->store.config.model_type; }

const std::string& Checkpoint::quantization() const { return model_->store.config.quant_method; }

std::vector<std::filesystem::path> Checkpoint::files() const {
  std::vector<std::filesystem::path> paths;
  for (const detail::MappedFile& file : model_->store.files) paths.push_back(file.path());
  return paths;
}

std::vector<TensorInfo> Checkpoint::tensors() const {
  std::vector<TensorInfo> infos;
  for (const auto& [name, tensor] : model_->store.tensors) {
    infos.push_back({name, tensor.dtype, tensor.shape, std::ssize(tensor.bytes)});
  }
  return infos;
}

std::vector<std::string> Checkpoint::stacks() const {
  std::vector<std::string> names;
  for (const detail::Stack& stack : model_->stacks) names.push_back(stack.name);
  return names;
}

std::vector<std::int64_t> Checkpoint::layers() const {
  std::vector<std::int64_t> numbers;
  if (model_->stacks.empty()) return numbers;
  for (const auto& [number, blocks] : model_->stacks.front().layers) {
    if (!shared_ || blocks.shared) numbers.push_back(number);
  }
  return numbers;
}

LayerInfo Checkpoint::describe(std::int64_t layer) const {
  return model_->runnable(layer, shared_).info;
}

Experts Checkpoint::load_experts(std::int64_t layer, const LoadOptions& options,
                                 const Context& context) const {
  const detail::Layer stored = model_->runnable(layer, shared_, options.activation);
  const LayerInfo& info = stored.info;
  detail::check_options(options, info);
  const auto range = detail::expert_range(info, options.first_expert, options.expert_count);
  const ScaleRule rule = options.scale_rule.value_or(model_->store.config.scale_rule);
  // Only weights are worth a search.
  const ScaleRule input_rule = rule == ScaleRule::search ? model_->store.config.scale_rule : rule;
  const auto bytes_per_expert = [&](const detail::Projection& projection) {
    return projection.size_bytes() / info.expert_count;
  };
  detail::Meter meter(options.progress, range.size() * (bytes_per_expert(stored.gate_up) +
                                                        bytes_per_expert(stored.down)));

  const auto load = [&](const detail::Projection& projection, Gated gated) {
    const std::int64_t step = bytes_per_expert(projection);
    Tensor matrix =
        detail::matrix_for(projection.first(), projection.shape(), options.format, options.group);
    if (range.empty()) {
      const Shape none = {0, matrix.shape().rows, matrix.shape().columns};
      return pack(Tensor(matrix.format(), none, matrix.group()), {gated}, context);
    }
    const auto next = [&](std::int64_t index) -> View {
      projection.read(range.begin + index, matrix, rule, context);
      meter.advance(step);
      return matrix;
    };
    return pack(range.size(), next, {gated}, context);
  };
  // The larger matrix is staged while less is packed.
  const std::vector<detail::Projection> parts = stored.gate_up.by_format();
  PackedWeights gate_up = load(parts.front(), parts.size() == 1 ? info.gated : Gated::none);
  if (parts.size() > 1) gate_up = join(gate_up, load(parts.back(), Gated::none));
  PackedWeights down = load(stored.down, Gated::none);
  const std::optional<Tensor> gate_up_bias = stored.gate_up.read_bias(range.begin, range.size());
  const std::optional<Tensor> down_bias = stored.down.read_bias(range.begin, range.size());
  return {std::move(gate_up),
          std::move(down),
          {info.activation, detail::view_of(gate_up_bias), detail::view_of(down_bias),
           options.input_format, input_rule, stored.weigh_inputs}};
}

Router Checkpoint::load_router(std::int64_t layer, std::optional<std::int64_t> top_k) const {
  // Routing does not depend on the activation, so one that is not supported must not stop it.
  const detail::Layer stored = model_->layer(layer, shared_, ActivationKind::none);
  const detail::StoredRouter& router = stored.router;
  const LayerInfo& info = stored.info;
  if (!info.has_router) detail::fail(detail::quote(info.name), ": ", router.refusal);
  if (!top_k && info.top_k == 0) {
    detail::fail("load_router: no config.json gives num_experts_per_tok, so top_k must be given");
  }
  return detail::read_router(router, info.hidden_size, top_k.value_or(info.top_k));
}

Checkpoint Checkpoint::shared_experts() const {
  Checkpoint view = *this;
  view.shared_ = true;
  return view;
}

ExpertWeights Checkpoint::read_expert(std::int64_t layer, std::int64_t expert,
                                      bool keep_blocks) const {
  const detail::Layer stored = model_->layer(layer, shared_, ActivationKind::none);
  detail::expert_range(stored.info, expert, 1);
  const auto read = [&](const detail::Projection& projection) {
    const Shape shape = {projection.shape().rows, projection.shape().columns};
    Tensor matrix = keep_blocks ? detail::matrix_for(projection.first(), shape, {}, 0)
                                : detail::unpacked_tensor(projection.first(), shape);
    projection.read(expert, matrix, ScaleRule::floor, {});
    return matrix;
  };
  const std::vector<detail::Projection> parts = stored.gate_up.by_format();
  return {read(parts.front()), read(stored.down), stored.gate_up.read_bias(expert, 1),
          stored.down.read_bias(expert, 1),
          parts.size() > 1 ? std::optional(read(parts.back())) : std::nullopt};
}

Tensor Checkpoint::read_weights(std::string_view module) const {
  const std::string name(detail::module_of(module));
  return detail::read_all(detail::find_weights_alone(model_->store, name));
}

Experts load_experts(const std::filesystem::path& path, std::int64_t layer,
                     const LoadOptions& options, const Context& context) {
  return Checkpoint(path).load_experts(layer, options, context);
}

}  // namespace tilefold
