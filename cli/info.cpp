// tilefold info: this machine, or what a checkpoint holds and whether it can run.
#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "checkpoint/stored_tensor.hpp"
#include "cli/names.hpp"
#include "cli/output.hpp"
#include "cli/settings.hpp"
#include "integrations/llama.cpp/weight_types.hpp"

namespace tilefold::cli {
namespace {

void show_machine(const Common& common) {
  std::vector<std::string> supported;
  for (const Isa each : supported_isas()) supported.emplace_back(to_string(each));
  const std::string chosen(to_string(isa()));
  const int thread_count = threads();
  if (common.json) {
    return print_json({{"version", version()},
                       {"isa", chosen},
                       {"supported_isas", supported},
                       {"threads", thread_count}});
  }
  print_field("version", version());
  print_field("isa", chosen + " (this processor runs " + joined(supported) + ')');
  print_field("threads", std::to_string(thread_count));
}

/// A layer, or why it cannot run.
struct Finding {
  std::int64_t layer = 0;
  std::optional<LayerInfo> info;
  std::string refusal;

  std::string text() const { return info ? summary(*info) : "cannot run: " + refusal; }
  /// Refusals name their own layer's tensors, so they all count as alike.
  bool is_like(const Finding& other) const {
    return info && other.info ? text() == other.text() && info->routing == other.info->routing &&
                                    info->dtypes == other.info->dtypes
                              : !info && !other.info;
  }
};

std::vector<Finding> examine(const Checkpoint& checkpoint) {
  std::vector<Finding> findings;
  for (const std::int64_t layer : checkpoint.layers()) {
    try {
      findings.push_back({layer, checkpoint.describe(layer), ""});
    } catch (const Error& error) {
      findings.push_back({layer, std::nullopt, error.what()});
    }
  }
  return findings;
}

Json to_json(const Finding& finding) {
  Json entry = {{"layer", finding.layer}, {"can_run", finding.info.has_value()}};
  if (!finding.info) {
    entry["reason"] = finding.refusal;
    return entry;
  }
  const LayerInfo& info = *finding.info;
  entry.update({{"name", info.name},
                {"experts", info.expert_count},
                {"top_k", info.top_k > 0 ? Json(info.top_k) : Json()},
                {"hidden_size", info.hidden_size},
                {"intermediate_size", info.intermediate_size},
                {"format", to_string(info.gate_up_format)},
                {"down_format", to_string(info.down_format)},
                {"dtypes", info.dtypes},
                {"gated", to_string(info.gated)},
                {"activation", to_string(info.activation.kind)},
                {"bias", info.has_bias},
                {"router", info.has_router},
                {"routing", info.routing},
                {"shared_expert", info.has_shared_expert},
                {"bytes", info.size_bytes},
                {"notes", info.notes}});
  return entry;
}

/// Neighbours that are alike share a line.
void print_layers(const std::vector<Finding>& findings, bool with_types) {
  for (auto first = findings.begin(); first != findings.end();) {
    auto last = first;
    while (last + 1 != findings.end() && last[1].layer == last->layer + 1 &&
           last[1].is_like(*first)) {
      ++last;
    }
    const std::string number = std::to_string(first->layer);
    print_field(
        last == first ? "layer " + number : "layers " + number + '-' + std::to_string(last->layer),
        first->text());
    if (first->info) {
      if (with_types) print_field("stored as", joined(first->info->dtypes));
      if (!first->info->routing.empty()) print_field("router", first->info->routing);
      for (const std::string& note : first->info->notes) print_field("note", note);
    }
    first = last + 1;
  }
}

class Report {
 public:
  Report(const std::string& path, const std::string& stack, const ModelSettings& settings)
      : checkpoint_(path, stack, settings),
        tensors_(checkpoint_.tensors()),
        findings_(examine(checkpoint_)) {
    for (const TensorInfo& tensor : tensors_) {
      bytes_ += tensor.size_bytes;
      bytes_by_type_[tensor.dtype] += tensor.size_bytes;
    }
  }

  void print(bool with_tensors) const {
    std::vector<std::string> types;
    types.reserve(bytes_by_type_.size());
    for (const auto& [type, bytes] : bytes_by_type_) types.push_back(type + ' ' + byte_size(bytes));
    print_field(
        "files",
        counted(std::ssize(checkpoint_.files()), std::string(checkpoint_.container()) + " file") +
            ", " + counted(std::ssize(tensors_), "tensor") + ", " + byte_size(bytes_));
    print_field("types", joined(types));
    if (!checkpoint_.model_type().empty()) print_field("model", checkpoint_.model_type());
    if (!checkpoint_.quantization().empty()) print_field("quantized", checkpoint_.quantization());
    if (checkpoint_.stacks().size() > 1) {
      print_field("stacks", joined(checkpoint_.stacks()) + " (the first is shown: see --stack)");
    }
    print_layers(findings_, checkpoint_.container() == "gguf");
    const double share = plugin_share();
    if (share > 0)
      print_field("llama.cpp",
                  "the plug-in has the types of " + percent(share) + " of the matrices");
    const bool only_there = share > 0 && runnable() == 0;
    print_field("can run", only_there
                               ? "in llama.cpp, with 'tilefold llama', but not with 'tilefold run'"
                               : verdict());
    if (!with_tensors) return;
    for (const TensorInfo& tensor : tensors_) {
      print_field("tensor", tensor.name + ' ' + tensor.dtype + ' ' + detail::to_text(tensor.shape));
    }
  }

  Json json(bool with_tensors) const {
    Json document = {{"container", checkpoint_.container()},
                     {"model_type", checkpoint_.model_type()},
                     {"quantization", checkpoint_.quantization()},
                     {"tensor_count", tensors_.size()},
                     {"bytes", bytes_},
                     {"bytes_by_type", bytes_by_type_},
                     {"stacks", checkpoint_.stacks()},
                     {"can_run", !findings_.empty() && runnable() == std::ssize(findings_)},
                     {"llama_cpp_share", plugin_share()},
                     {"files", Json::array()},
                     {"layers", Json::array()}};
    for (const auto& file : checkpoint_.files()) document["files"].push_back(file.string());
    for (const Finding& finding : findings_) document["layers"].push_back(to_json(finding));
    if (!with_tensors) return document;
    Json& list = document["tensors"] = Json::array();
    for (const TensorInfo& tensor : tensors_) {
      list.push_back({{"name", tensor.name},
                      {"dtype", tensor.dtype},
                      {"shape", tensor.shape},
                      {"bytes", tensor.size_bytes}});
    }
    return document;
  }

 private:
  std::int64_t runnable() const {
    return std::ranges::count_if(findings_, [](const Finding& f) { return f.info.has_value(); });
  }

  /// Of a GGUF file's matrices, by their bytes.
  double plugin_share() const {
    if (checkpoint_.container() != "gguf") return 0;
    double ours = 0, all = 0;
    for (const TensorInfo& tensor : tensors_) {
      if (tensor.shape.size() < 2) continue;
      all += double(tensor.size_bytes);
      if (ggml::format_named(tensor.dtype)) ours += double(tensor.size_bytes);
    }
    return all > 0 ? ours / all : 0;
  }

  std::string verdict() const {
    if (findings_.empty()) return "no: no feed-forward layer has a known name (see --tensors)";
    if (runnable() == std::ssize(findings_)) return "yes";
    if (runnable() == 0) return "no";
    return std::to_string(runnable()) + " of " + counted(std::ssize(findings_), "layer");
  }

  Checkpoint checkpoint_;
  std::vector<TensorInfo> tensors_;
  std::vector<Finding> findings_;
  std::int64_t bytes_ = 0;
  std::map<std::string, std::int64_t> bytes_by_type_;
};

class Info : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.option("CHECKPOINT", path_, "A model's folder, or a .safetensors or .gguf file")
        .shown_as("PATH");
    arguments.option("--stack", stack_, "Which stack of layers, such as 'decoder'")
        .shown_as("NAME");
    settings_.declare(arguments);
    arguments.option("--tensors", tensors_, "List every tensor");
    arguments.footer =
        "With no CHECKPOINT, shows the version, the instruction sets and the threads.";
  }

  int run(const Common& common) override {
    if (path_.empty()) {
      if (tensors_ || !stack_.empty() || !settings_.pairs.empty())
        detail::fail("--tensors, --stack and --set need a CHECKPOINT");
      show_machine(common);
    } else if (common.json) {
      print_json(Report(path_, stack_, settings_.parsed()).json(tensors_));
    } else {
      Report(path_, stack_, settings_.parsed()).print(tensors_);
    }
    return 0;
  }

 private:
  std::string path_;
  std::string stack_;
  SuppliedSettings settings_;
  bool tensors_ = false;
};

const Registration<Info> info_command("info", "Show this machine, or what a checkpoint holds");

}  // namespace
}  // namespace tilefold::cli
