#include "checkpoint/layer.hpp"

namespace tilefold::detail {
namespace {

constexpr std::string_view expert_count_keys[] = {
    "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts", "expert_count"};
constexpr std::string_view shared_count_keys[] = {"n_shared_experts", "num_shared_experts",
                                                  "moe_num_shared_experts", "expert_shared_count"};
/// What comes before or after the whole feed-forward step, though its name is among the block's.
constexpr std::string_view outside_prefixes[] = {"ffn_norm", "ffn_pre_norm",  "ffn_post_norm",
                                                 "ffn_res",  "ffn_post_conv", "ffn_conv_"};
constexpr std::string_view shared_prefixes[] = {"shared_expert", "shared_mlp.",
                                                "ffn_gate_inp_shexp."};

constexpr std::string_view row_order_keys[] = {"gate_up_order"};

constexpr Architecture plain_architecture = {.types = "",
                                             .scores_vary = true,
                                             .normalizes = Normalizes::by_default,
                                             .averages_shared = true};

/// Whether `[E, 2I, H]` and `[E, H, I]` belong together.
bool fit(const Shape& gate_up, const Shape& down, bool gated) {
  return gate_up.matrices == down.matrices && gate_up.columns == down.rows &&
         gate_up.rows == down.columns * (gated ? 2 : 1);
}

/// Whether one of a layer's two stacks is quantized, and the other is square floats.
bool has_lone_square_floats(const StoredWeights& one, const StoredWeights& other) {
  const Shape& floats = is_float(one.format) ? one.shape : other.shape;
  return is_float(one.format) != is_float(other.format) && floats.rows == floats.columns;
}

/// Stacks may be `[E, H, 2I]` and `[E, I, H]`. Either may be square, but the two together fit in
/// one way only. The readers have turned quantized stacks already, and floats follow them. But
/// `tilefold quantize` turns only the stack that it quantizes, so if it has kept a square one, only
/// the architecture tells how that lies.
void orient(const Site& site, Projection& gate_up, Projection& down, bool fused, bool gated) {
  const bool turned =
      gate_up.first().transposed || down.first().transposed ||
      !fit(gate_up.shape(), down.shape(), gated) ||
      (site.turns_stacks() && has_lone_square_floats(gate_up.first(), down.first()));
  for (Projection* each : {&gate_up, &down}) {
    if (turned && fused && each->first().shape.rank == 3 && is_float(each->first().format)) {
      each->transpose();
    }
  }
  if (!fit(gate_up.shape(), down.shape(), gated)) {
    fail("the checkpoint is inconsistent: the shapes of ", gate_up.first().data->label(), " and ",
         down.first().data->label(), " do not make a feed-forward layer");
  }
}

void check_sizes(const LayerInfo& info) {
  if (std::max(info.hidden_size, info.intermediate_size) > max_k ||
      info.expert_count > max_groups) {
    fail(quote(info.name), " has ", info.expert_count, " experts of hidden size ", info.hidden_size,
         " and intermediate size ", info.intermediate_size, "; the limits are ", max_groups,
         " experts and sizes of ", max_k);
  }
}

std::string type_of(const Store& store, const LayerBlocks& blocks) {
  std::string type = store.config.type_of(blocks.tower);
  if (!type.empty()) return type;
  // OpenAI's own files have no type, but names that no other model has.
  constexpr std::string_view marks[] = {"gate_up_proj_bias", "gate_up_proj_blocks"};
  const Block& block = blocks.main;
  const bool gpt_oss =
      block.naming->up == "mlp1_weight" || store.find(block.modules, marks) != nullptr;
  return gpt_oss && !store.gguf ? "gpt_oss" : "";
}

void take_block(Ledger& ledger, const Block& block, const std::string& main_prefix) {
  if (!main_prefix.starts_with(block.prefix)) {
    ledger.take_under(block.prefix);
    return;
  }
  for (const std::string_view leaf : {block.naming->gate, block.naming->up, block.naming->down}) {
    if (!leaf.empty()) ledger.take_under(block.module(leaf, 0) + '.');
  }
}

/// Takes what the model has beside the block and around it, and says so.
void take_neighbours(Site& site, LayerInfo& info) {
  Ledger& ledger = site.ledger;
  const Block& block = site.block;
  for (const std::string_view prefix : outside_prefixes) {
    if (ledger.store().gguf) ledger.take_under(block.prefix + std::string(prefix));
  }
  if (block.naming->up == "mlp1_weight") ledger.take_under(block.prefix + "norm.");
  for (const Block& other : site.blocks.others) {
    take_block(ledger, other, block.prefix);
    info.notes.push_back("the model also runs " + quote(other.module(other.naming->up, 0)) +
                         ", in another MLP, which is not part of this layer");
  }
  if (site.role != Role::routed) return;

  std::string steps;
  for (const std::string_view name : words_of(site.architecture.around)) {
    const std::string module = std::string(name) + '.';
    if (ledger.take_under(block.prefix + module) != nullptr ||
        ledger.take_under(site.blocks.prefix + module) != nullptr) {
      steps += (steps.empty() ? "" : " and ") + quote(name);
    }
  }
  if (!steps.empty()) {
    info.notes.push_back("around these experts the model also runs " + steps +
                         ", which this layer and its router leave out");
  }
}

void resolve_shared(Site& site, LayerInfo& info) {
  const std::string cannot = "the shared expert cannot run: ";
  const StoredTensor* sign = nullptr;
  for (const std::string_view prefix : shared_prefixes) {
    const StoredTensor* first = site.ledger.take_under(site.block.prefix + std::string(prefix));
    if (sign == nullptr) sign = first;
  }
  if (!site.blocks.shared) {
    if (sign != nullptr) {
      info.lacks_shared_expert = true;
      info.notes.push_back(cannot + "the part of " + sign->label() + " in it is not known");
    } else if (site.settings.count(shared_count_keys).value_or(0) > 0 &&
               site.blocks.others.empty()) {
      info.lacks_shared_expert = true;
      info.notes.push_back(cannot + site.settings.quoted(shared_count_keys) +
                           ", but its weights are missing");
    }
    return;
  }
  take_block(site.ledger, *site.blocks.shared, site.block.prefix);
  try {
    const Layer shared = resolve_layer(site.ledger.store(), site.blocks, *site.blocks.shared);
    check_row_order(site, shared);
    if (!shared.info.has_router) fail(shared.router.refusal);
    info.has_shared_expert = true;
  } catch (const Error& error) {
    info.lacks_shared_expert = true;
    info.notes.push_back(cannot + error.what());
  }
}

/// What the names of the block's tensors start with. Some models have no module around them.
std::vector<std::string> scopes_of(const Site& site) {
  const Block& block = site.block;
  if (block.prefix != site.blocks.prefix) return {block.prefix};
  if (block.modules != block.prefix) return {block.modules};
  if (site.ledger.store().gguf && site.role != Role::shared) return {block.prefix + "ffn_"};
  std::vector<std::string> scopes;
  for (const std::string_view leaf : {block.naming->gate, block.naming->up, block.naming->down}) {
    if (!leaf.empty()) scopes.push_back(block.module(leaf, 0));
  }
  return scopes;
}

void refuse_leftovers(const Site& site) {
  for (const std::string& scope : scopes_of(site)) {
    for (const StoredTensor* tensor : site.ledger.left_under(scope)) {
      fail(quote(site.block.name()), " cannot run: the part of ", tensor->label(),
           " in it is not known");
    }
  }
}

}  // namespace

Site::Site(const Store& store, const LayerBlocks& its_blocks, const Block& its_block)
    : blocks(its_blocks),
      block(its_block),
      role(&block != &blocks.main ? Role::shared
           : block.routed         ? Role::routed
                                  : Role::dense),
      type(type_of(store, blocks)),
      known(find_architecture(type, store.gguf) != nullptr),
      architecture(known ? *find_architecture(type, store.gguf) : plain_architecture),
      settings(store.config.settings(blocks.tower, blocks.number)),
      ledger(store) {}

std::string Site::model() const {
  return type.empty() ? "a model of no stated type" : "the model type " + quote(type);
}

bool Site::turns_stacks() const {
  return architecture.turns_stacks && block.naming->up == "gate_up_proj";
}

void Site::refuse_to_guess(std::string_view what, std::string_view example) const {
  fail(what, " is not known for ", model(), ". Supply the setting, as in ", supplying(example),
       ", or supply a model_type that computes the same");
}

Matrices resolve_matrices(Site& site) {
  const Block& block = site.block;
  const Naming& naming = *block.naming;
  const bool gated = naming.gated && site.architecture.gated;
  const std::string_view gate = gated ? naming.gate : "";
  if (!site.known && !gate.empty() &&
      site.ledger.store().find(block.module(gate, 0), weight_suffixes) == nullptr) {
    fail("the weights of ", quote(block.module(gate, 0)), " are missing from the checkpoint, and ",
         site.model(), " is not known to do without a gate");
  }
  // The settings know of experts whose tensors are all missing.
  const std::int64_t numbered =
      block.numbered_experts == 0
          ? 0
          : std::max(block.numbered_experts, site.settings.count(expert_count_keys).value_or(0));
  const std::string order = site.settings.text(row_order_keys).value_or("");
  if (!is_one_of(order, {"", "halves", "interleaved"})) {
    fail(site.settings.quoted(row_order_keys), ", and must be halves or interleaved");
  }
  const bool interleaved =
      gate.empty() && (order.empty() ? naming.interleaved || site.architecture.interleaved
                                     : order == "interleaved");
  Matrices matrices{Projection(site.ledger, block, {gate, naming.up}, numbered),
                    Projection(site.ledger, block, {naming.down}, numbered),
                    !gated        ? Gated::none
                    : interleaved ? Gated::interleaved
                                  : Gated::halves,
                    site.known || !gated || !gate.empty() || interleaved || !order.empty()};
  orient(site, matrices.gate_up, matrices.down, gate.empty(), gated);
  matrices.gate_up.check_biases();
  matrices.down.check_biases();
  if (const std::string_view name = site.architecture.output_bias; !name.empty()) {
    const StoredTensor* bias = site.ledger.store().find(block.prefix + std::string(name));
    if (bias == nullptr)
      fail("the bias of ", quote(block.name()), " is missing from the checkpoint");
    matrices.down.share_bias(*site.ledger.take(bias));
  }
  return matrices;
}

void check_row_order(const Site& site, const Matrices& matrices) {
  if (matrices.knows_rows) return;
  site.refuse_to_guess(concatenate("whether gate and up are halves or interleaved in ",
                                   quote(matrices.gate_up.first().data->name)),
                       "gate_up_order=halves");
}

Layer resolve_layer(const Store& store, const LayerBlocks& blocks, const Block& block,
                    const std::optional<Activation>& activation) {
  Site site(store, blocks, block);
  if (site.role == Role::routed && !site.architecture.other_experts.empty()) {
    fail(quote(block.name()), " cannot run: the model ", site.architecture.other_experts);
  }
  Layer layer{
      resolve_matrices(site), {}, site.role == Role::routed && site.architecture.weighs_inputs, {}};
  LayerInfo& info = layer.info;
  info.name = block.name();
  info.expert_count = layer.down.shape().matrices;
  info.hidden_size = layer.down.shape().rows;
  info.intermediate_size = layer.down.shape().columns;
  info.gate_up_format = traits(layer.gate_up.first().format).packs_to;
  info.down_format = traits(layer.down.first().format).packs_to;
  for (const Projection& part : layer.gate_up.by_format())
    info.dtypes.push_back(part.first().data->dtype);
  info.dtypes.push_back(layer.down.first().data->dtype);
  info.gated = layer.gated;
  info.has_bias = layer.gate_up.has_bias() || layer.down.has_bias();
  info.size_bytes = layer.gate_up.size_bytes() + layer.down.size_bytes();
  check_sizes(info);
  if (site.role == Role::shared && layer.down.first().shape.rank != 2) {
    fail(layer.down.first().data->label(), " is a stack, whose weights are not known");
  }

  info.activation = activation ? *activation : resolve_activation(site, layer.gated != Gated::none);
  layer.router = resolve_router(site, info);
  if (site.role != Role::shared) take_neighbours(site, info);
  if (site.role == Role::routed) resolve_shared(site, info);
  refuse_leftovers(site);
  if (const StoredTensor* ignored = site.ledger.ignored()) {
    info.notes.push_back("static scales for activations, such as " + quote(ignored->name) +
                         ", are ignored: each token gets scales of its own");
  }

  if (!site.known) {
    info.assumptions.push_back(
        (site.type.empty() ? "no setting names the model's type" : site.model() + " is not known") +
        ", so the layer is taken to have no step that its tensors and settings do not show");
    info.notes.push_back(info.assumptions.back());
  }
  return layer;
}

}  // namespace tilefold::detail
