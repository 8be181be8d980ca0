#include "cli/run/layer.hpp"

#include "bench/workloads.hpp"
#include "checkpoint/fingerprint.hpp"
#include "checkpoint/weights.hpp"
#include "cli/names.hpp"
#include "cli/output.hpp"
#include "support/fail.hpp"

namespace tilefold::cli {
namespace {

using detail::fail;

/// Applies --top-k, if it was given.
void choose_top_k(std::int64_t top_k, LayerInfo& info) {
  if (top_k > info.expert_count) {
    fail("--top-k is ", top_k, ", and the layer has ", counted(info.expert_count, "expert"));
  }
  if (top_k > 0) info.top_k = top_k;
}

Router generate_router(const LayerInfo& info) {
  constexpr std::uint64_t seed = 7;
  const Tensor weights = bench::generate(Format::float32, {info.expert_count, info.hidden_size},
                                         {.scale = bench::weight_scale, .seed = seed});
  return {weights, {}, {.top_k = info.top_k}};
}

LoadOptions load_options(const LayerChoice& choice, Format default_format, ProgressBar& bar) {
  LoadOptions options;
  options.format = choice.format.empty() ? default_format : parse_format(choice.format);
  options.group = choice.group;
  options.input_format = parse_input_format(choice.input_format);
  if (!choice.scale_rule.empty()) options.scale_rule = parse_scale_rule(choice.scale_rule);
  options.progress = [&bar](std::int64_t done, std::int64_t total) { bar.update(done, total); };
  return options;
}

Subject generate(const LayerChoice& choice, const Common& common, const Ranks& ranks) {
  using bench::Projection;
  if (choice.layer >= 0 || !choice.stack.empty() || !choice.settings.pairs.empty())
    fail("--layer, --stack and --set need a CHECKPOINT");
  const bench::Model& model =
      choice.model.empty() ? bench::gpt_oss_20b : bench::find_model(choice.model);
  ProgressBar bar("generating", common);
  const LoadOptions options = load_options(choice, Format::mxfp4, bar);
  const Format format = *options.format;
  detail::check_format_options("run", format, options.group);
  const std::int64_t group = detail::group_or_default(format, options.group);
  const ScaleRule rule = options.scale_rule.value_or(ScaleRule::floor);
  const ScaleRule input_rule = rule == ScaleRule::search ? ScaleRule::floor : rule;

  LayerInfo info;
  info.expert_count = model.experts;
  info.hidden_size = model.hidden;
  info.intermediate_size = model.intermediate;
  info.gate_up_format = info.down_format = format;
  info.top_k = model.top_k;
  choose_top_k(choice.top_k, info);
  info.activation =
      model.name.starts_with("gpt-oss") ? ActivationKind::swiglu_clamped : ActivationKind::swiglu;
  Router router = generate_router(info);

  const auto floats = [&model](Projection projection, std::int64_t expert) {
    return bench::generate_expert(model, projection, expert, Format::bfloat16);
  };
  const detail::Range share = ranks.share(model.experts);
  std::int64_t done = 0;
  const auto packed = [&](Projection projection, Gated gated) {
    Tensor matrix;
    const auto next = [&](std::int64_t expert) -> View {
      matrix =
          quantize(floats(projection, share.begin + expert), format, group, {.scale_rule = rule});
      options.progress(done += projection == Projection::gate_up ? 2 : 1, 3 * share.size());
      return matrix;
    };
    if (!share.empty()) return pack(share.size(), next, {gated});
    const Shape shape = floats(projection, 0).shape();
    return pack(Tensor(format, {0, shape.rows, shape.columns}, group), {gated});
  };
  Experts experts{packed(Projection::gate_up, Gated::halves),
                  packed(Projection::down, Gated::none),
                  {info.activation, {}, {}, options.input_format, input_rule}};
  const auto original = [floats](std::int64_t expert) {
    return ExpertWeights{
        floats(Projection::gate_up, expert), floats(Projection::down, expert), {}, {}};
  };
  return {{info, std::move(experts), std::move(router), original, rule},
          std::string(model.name),
          {},
          true,
          "generated layer"};
}

/// Settles `info.top_k`. A layer whose router cannot run gets a generated one.
Router choose_router(const Checkpoint& checkpoint, std::int64_t layer, std::int64_t top_k,
                     LayerInfo& info) {
  choose_top_k(top_k, info);
  if (info.top_k == 0) fail("no setting gives the experts per token: choose them with --top-k");
  if (info.has_router) {
    Router router = checkpoint.load_router(layer, info.top_k);
    if (router.hidden_size() == info.hidden_size) return router;
    info.has_router = false;
    info.notes.emplace_back("the router takes tokens of another size than the experts do");
  }
  info.notes.emplace_back("a generated router stands in, so the output is not the model's");
  return generate_router(info);
}

Part load_part(const Checkpoint& checkpoint, std::int64_t layer, std::int64_t top_k, LayerInfo info,
               const LoadOptions& options) {
  Router router = choose_router(checkpoint, layer, top_k, info);
  Experts experts = checkpoint.load_experts(layer, options);
  info.gate_up_format = experts.gate_up().format();
  info.down_format = experts.down().format();
  const auto original = [checkpoint, layer](std::int64_t expert) {
    return checkpoint.read_expert(layer, expert, true);
  };
  const ScaleRule rule = options.scale_rule.value_or(experts.options().scale_rule);
  return {info, std::move(experts), std::move(router), original, rule};
}

Subject load_subject(const LayerChoice& choice, const Common& common, const Ranks& ranks) {
  if (!choice.model.empty()) fail("--model generates a layer, so it takes no CHECKPOINT");
  const Checkpoint checkpoint(choice.checkpoint, choice.stack, choice.settings.parsed());
  const std::vector<std::int64_t> layers = checkpoint.layers();
  const std::int64_t layer = choice.layer >= 0 ? choice.layer : layers.empty() ? 0 : layers.front();
  const LayerInfo info = checkpoint.describe(layer);
  ProgressBar bar("loading", common);
  LoadOptions options = load_options(choice, Format::int8, bar);
  options.first_expert = ranks.share(info.expert_count).begin;
  options.expert_count = ranks.share(info.expert_count).size();
  const bool other_format = !choice.format.empty() && options.format != info.gate_up_format;
  if ((other_format || choice.group > 0) && is_quantized(info.gate_up_format) &&
      is_quantized(info.down_format)) {
    fail(other_format ? "--format " + choice.format : "--group",
         " is for float weights: this layer is ", info.gate_up_format,
         " already, and is never rounded again");
  }

  Subject subject{load_part(checkpoint, layer, choice.top_k, info, options), choice.checkpoint,
                  layer};
  subject.identity = detail::fingerprint(checkpoint, layer);
  subject.generated_router = !subject.info.has_router;
  if (!info.has_shared_expert || ranks.index() > 0) return subject;
  const Checkpoint shared = checkpoint.shared_experts();
  const LayerInfo shared_info = shared.describe(layer);
  if (shared_info.hidden_size != info.hidden_size) {
    subject.info.has_shared_expert = false;
    subject.info.lacks_shared_expert = true;
    subject.info.notes.emplace_back(
        "the shared expert takes tokens of another size, and is left out");
    return subject;
  }
  options.first_expert = 0;
  options.expert_count = 1;
  subject.shared = load_part(shared, layer, 0, shared_info, options);
  return subject;
}

}  // namespace

void LayerChoice::declare(Arguments& arguments) {
  std::vector<std::string> targets;
  for (const Format each : formats()) {
    if (each != Format::int32 && !is_blocks(each)) targets.emplace_back(to_string(each));
  }

  arguments.option("CHECKPOINT", checkpoint, "A model's folder, or a .safetensors or .gguf file")
      .shown_as("PATH");
  arguments.option("--layer", layer, "The layer's number (default: the first)").at_least(0);
  arguments.option("--stack", stack, "Which stack of layers, such as 'decoder'").shown_as("NAME");
  settings.declare(arguments);
  arguments.option("--model", model, "With no CHECKPOINT, the shape (default: gpt-oss-20b)")
      .one_of(names_in(bench::models));
  arguments
      .option("--format", format, "What float weights become (default: int8; mxfp4 if generated)")
      .one_of(targets);
  arguments.option("--group", group, "The values per scale (default: a row; 128 in int4 and uint4)")
      .at_least(1);
  arguments.option("--input-format", input_format, "What the activations become")
      .one_of(names_of<InputFormat>());
  arguments
      .option("--scale-rule", scale_rule,
              "How scales are chosen (default: the checkpoint's, or floor)")
      .one_of(names_of<ScaleRule>());
  arguments.option("--top-k", top_k, "Experts per token (default: the model's)").at_least(1);
}

Subject prepare(const LayerChoice& choice, const Common& common, const Ranks& ranks) {
  return choice.checkpoint.empty() ? generate(choice, common, ranks)
                                   : load_subject(choice, common, ranks);
}

}  // namespace tilefold::cli
