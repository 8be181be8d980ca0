// tilefold quantize: a float checkpoint in, a quantized one out.
#include <algorithm>
#include <csignal>
#include <nlohmann/json.hpp>

#include "checkpoint/atomic_file.hpp"
#include "checkpoint/stored_tensor.hpp"
#include "names.hpp"
#include "output.hpp"

namespace tilefold::cli {
namespace {

volatile std::sig_atomic_t interrupted = 0;

/// Lets the work stop at its next step and remove what it has written. A second signal ends it at
/// once.
void catch_interruptions() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
    const auto before = std::signal(number, [](int caught) {
      if (interrupted != 0 && caught != SIGPIPE) {
        detail::remove_partial_files();
        std::signal(caught, SIG_DFL);
        std::raise(caught);
      }
      interrupted = 1;
    });
    if (before == SIG_IGN) std::signal(number, SIG_IGN);  // as under nohup
  }
}

class Quantize : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.option("INPUT", input_, "A float model's folder, or a .safetensors file")
        .shown_as("PATH")
        .required();
    arguments.option("OUTPUT", output_, "A new or empty folder, or a .safetensors file")
        .shown_as("PATH")
        .required();
    std::vector<std::string> written;
    for (const Format format : formats()) {
      if (is_quantized(format) && !is_blocks(format)) written.emplace_back(to_string(format));
    }
    arguments.option("--format", format_, "What the weights become").one_of(written);
    arguments
        .option(
            "--group", options_.group,
            "The values per scale (default: a row for int8 and fp8_e4m3, 128 for int4 and uint4)")
        .at_least(1);
    arguments
        .option("--linear-format", linear_format_,
                "What all but the routed experts become (default: as --format)")
        .one_of(written);
    arguments.option("--linear-group", options_.linear_group, "As --group, for --linear-format")
        .at_least(1);
    arguments
        .option("--scale-rule", scale_rule_,
                "How MX scales are chosen; search also applies to nvfp4, int4 and uint4")
        .one_of(names_of<ScaleRule>());
    arguments.option("--keep", options_.keep, "Tensors whose names contain these stay floats")
        .shown_as("TEXT,...");
    arguments.option("--tilefold-only", options_.tilefold_only,
                     "Allow gpt-oss in another format than mxfp4");
    arguments.footer =
        "Quantizes the feed-forward and attention weights, in the layout of compressed-tensors.\n"
        "Embeddings, norms, routers and the output head are copied.\n\n"
        "Examples:\n"
        "  tilefold quantize SmolLM2-135M SmolLM2-135M-int8\n"
        "  tilefold quantize Qwen3-30B-A3B Qwen3-mxfp4 --format mxfp4 --keep self_attn\n"
        "  tilefold quantize Qwen3-30B-A3B Qwen3-nvfp4 --format nvfp4 --keep self_attn "
        "--scale-rule search";
  }

  int run(const Common& common) override {
    ProgressBar bar("quantizing", common);
    options_.format = parse_format(format_);
    if (!linear_format_.empty()) options_.linear_format = parse_format(linear_format_);
    options_.scale_rule = parse_scale_rule(scale_rule_);
    options_.progress = [&](std::int64_t done, std::int64_t total) {
      if (interrupted != 0) detail::fail("interrupted; nothing was written");
      bar.update(done, total);
    };
    options_.report = [&](const TensorReport& tensor) {
      if (common.json || common.quiet) return;
      bar.clear();
      print_field("error", percent(tensor.error) + " in " + tensor.name + ' ' +
                               detail::to_text(tensor.shape));
    };
    catch_interruptions();
    const QuantizeCheckpointResult result = quantize_checkpoint(input_, output_, options_);
    bar.clear();
    if (common.json) {
      print_json(to_json(result));
    } else {
      print_summary(result);
    }
    return 0;
  }

 private:
  void print_summary(const QuantizeCheckpointResult& result) const {
    const TensorReport& worst = *std::ranges::max_element(result.tensors, {}, &TensorReport::error);
    std::string counts;
    for (const Format format : formats()) {
      const auto count = std::ranges::count(result.tensors, format, &TensorReport::format);
      if (count == 0) continue;
      counts += (counts.empty() ? "" : " and ") + counted(count, "tensor") + " to ";
      counts += to_string(format);
    }
    print_field("quantized", counts + ", in the layout of " +
                                 (result.layout == "mxfp4" ? "gpt-oss" : result.layout));
    print_field("worst error", percent(worst.error) + " in " + worst.name);
    print_field("output", output_ + ", " + byte_size(result.output_bytes) + " from " +
                              byte_size(result.input_bytes));
    for (const std::string& note : result.notes) print_field("note", note);
  }

  Json to_json(const QuantizeCheckpointResult& result) const {
    Json tensors = Json::array();
    for (const TensorReport& tensor : result.tensors) {
      tensors.push_back({{"name", tensor.name},
                         {"shape", tensor.shape},
                         {"format", to_string(tensor.format)},
                         {"error", tensor.error}});
    }
    return {{"output", output_},
            {"format", format_},
            {"linear_format", linear_format_.empty() ? format_ : linear_format_},
            {"layout", result.layout},
            {"tilefold_only", result.tilefold_only},
            {"input_bytes", result.input_bytes},
            {"output_bytes", result.output_bytes},
            {"notes", result.notes},
            {"tensors", tensors}};
  }

  std::string input_;
  std::string output_;
  std::string format_ = "int8";
  std::string linear_format_;
  std::string scale_rule_ = "floor";
  QuantizeCheckpointOptions options_;
};

const Registration<Quantize> quantize_command("quantize", "Quantize a float checkpoint");

}  // namespace
}  // namespace tilefold::cli
