// tilefold run: one expert layer, checked and timed.
#include <algorithm>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "bench/workloads.hpp"
#include "cli/names.hpp"
#include "cli/output.hpp"
#include "cli/run/arrays.hpp"
#include "cli/run/check.hpp"
#include "cli/run/speed.hpp"

namespace tilefold::cli {
namespace {

using detail::fail;

constexpr std::int64_t default_tokens = 128;
constexpr std::int64_t max_tokens = std::int64_t{1} << 31;

/// What it took to get the layer ready.
struct LoadCost {
  double seconds = 0;
  /// The most memory that the process has held, mapped files included. 0 if the system has no
  /// /proc.
  std::int64_t peak_bytes = 0;

  static LoadCost since(std::chrono::steady_clock::time_point start) {
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    // getrusage would count the parent process too.
    std::ifstream status("/proc/self/status");
    std::int64_t kibibytes = 0;
    for (std::string word; status >> word;) {
      if (word == "VmHWM:") status >> kibibytes;
    }
    return {elapsed.count(), kibibytes * 1024};
  }
};

void print_check(const Check& check) {
  if (check.tokens > 0) {
    print_field("error", percent(check.error) + " against the float layer, on " +
                             counted(check.tokens, "token") +
                             (check.activation_error ? "" : " (the weights are exact)"));
  }
  if (check.activation_error) {
    print_field("",
                percent(*check.activation_error) + " against the same quantized weights in float");
  }
  print_field("check", check.fault ? "FAILED: " + *check.fault
                                   : "passed: agrees with the scalar reference, and a token gives "
                                     "the same bits alone");
}

Json to_json(const Subject& subject, const Ranks& ranks, std::int64_t packed_bytes) {
  const LayerInfo& info = subject.info;
  return {{"source", subject.source},
          {"generated", !subject.layer},
          {"layer", subject.layer ? Json(*subject.layer) : Json()},
          {"experts", info.expert_count},
          {"top_k", info.top_k},
          {"hidden_size", info.hidden_size},
          {"intermediate_size", info.intermediate_size},
          {"format", to_string(info.gate_up_format)},
          {"down_format", to_string(info.down_format)},
          {"input_format", to_string(subject.experts.options().input_format)},
          {"activation", to_string(info.activation.kind)},
          {"router", subject.generated_router ? "generated" : "checkpoint"},
          {"shared_expert", subject.shared.has_value()},
          {"packed_bytes", packed_bytes},
          {"isa", to_string(isa())},
          {"threads", threads()},
          {"ranks", ranks.count()}};
}

Json to_json(const Check& check) {
  return {{"error", check.error},
          {"activation_error", check.activation_error.value_or(check.error)},
          {"checked_tokens", check.tokens},
          {"fault", check.fault ? Json(*check.fault) : Json()}};
}

class Run : public Command {
 public:
  void declare(Arguments& arguments) override {
    choice_.declare(arguments);
    arguments
        .option("--tokens", tokens_,
                "Tokens to generate, or to take from --input (default: 128, or all)")
        .at_least(1);
    arguments.option("--input", input_, "Floats of [..., hidden], as .npy or safetensors")
        .shown_as("FILE");
    arguments.option("--output", output_, "Write the result as float32 .npy or .safetensors")
        .shown_as("FILE");
    arguments.option("--generated-router", generated_router_,
                     "Allow --output with a generated router, if the checkpoint's cannot run");
    arguments.option("--routed-only", routed_only_,
                     "Allow --output without the shared expert, if that cannot run");
    arguments.option("--seconds", seconds_, "How long to time the layer; 0 leaves timing out")
        .at_least(0);
    arguments.footer =
        "Examples:\n"
        "  tilefold run                                an MXFP4 layer of gpt-oss-20b's shape\n"
        "  tilefold run --model qwen3-30b-a3b --format int8 --tokens 1\n"
        "  tilefold run granite-3.1-1b-a400m --layer 5 --input x.npy --output y.npy\n"
        "  mpirun -n 2 tilefold run                    half of the experts on each rank\n\n"
        "The exit status is 2 for bad input, and 1 if the check fails.";
  }

  int run(const Common& common) override {
    ranks_ = Ranks::join();
    if (ranks_->index() > 0) {
      ranks_->serve([&] { return prepare(choice_, {.quiet = true}, *ranks_).loaded(); });
      return 0;
    }
    return lead(common);
  }

 private:
  int lead(const Common& common) {
    if (!std::isfinite(seconds_)) fail("--seconds must be finite");
    if (tokens_ > max_tokens) fail("--tokens must be at most ", max_tokens);
    if (!output_.empty()) check_output(output_, choice_.checkpoint, input_);
    std::optional<FloatArray> given;
    if (!input_.empty()) given = read_array(input_);
    const auto start = std::chrono::steady_clock::now();
    std::optional<Subject> prepared;
    ranks_->load([&] { return prepared.emplace(prepare(choice_, common, *ranks_)).loaded(); });
    const Subject& subject = *prepared;
    if (!output_.empty() && subject.layer) check_it_is_the_models(subject);
    if (subject.shared) alone_.load([&] { return Ranks::Loaded{subject.shared->experts}; });
    load_ = LoadCost::since(start);
    const std::int64_t hidden = subject.info.hidden_size;
    const FloatArray input =
        given ? take_tokens(std::move(*given), hidden) : generate_tokens(hidden);
    const std::int64_t tokens = std::ssize(input.values) / hidden;
    if (!common.json) print_subject(subject, tokens);

    const View x(input.values.data(), {tokens, hidden});
    std::vector<Pass> passes;
    passes.push_back(run_part(subject, *ranks_, x));
    if (subject.shared) passes.push_back(run_part(*subject.shared, alone_, x));
    FloatArray output{input.shape, bench::floats_of(passes.front().y)};
    if (subject.shared) {
      std::ranges::transform(output.values, bench::floats_of(passes.back().y),
                             output.values.begin(), std::plus());
    }

    const Check checked = check(passes, x, View(output.values.data(), x.shape));
    if (!common.json) print_check(checked);
    if (!output_.empty() && !checked.fault) write_array(output_, output);
    std::optional<Speed> speed;
    if (seconds_ > 0) speed = measure(passes, x, seconds_);
    report(subject, tokens, checked, speed, common);
    return checked.fault ? 1 : 0;
  }

  /// A file outlives the notes that say what stood in.
  void check_it_is_the_models(const Subject& subject) const {
    const bool router = subject.generated_router && !generated_router_;
    if (!router && (!subject.info.lacks_shared_expert || routed_only_)) return;
    const auto cause = std::ranges::find_if(subject.info.notes, [&](const std::string& note) {
      return note.starts_with(router ? "the router" : "the shared expert");
    });
    fail("--output would not be the model's result, because ", *cause,
         ". To write it anyway, give ", router ? "--generated-router" : "--routed-only");
  }

  static Pass run_part(const Part& part, Ranks& ranks, const View& x) {
    const std::int64_t slots = x.shape.rows * part.info.top_k;
    Pass pass{part,
              ranks,
              {std::vector<std::int32_t>(slots), std::vector<float>(slots), part.info.top_k},
              Tensor(Format::float32, x.shape)};
    ranks.run(x, part.router(x, pass.routes.ids, pass.routes.weights), pass.y);
    return pass;
  }

  std::int64_t packed_bytes() const { return ranks_->packed_bytes() + alone_.packed_bytes(); }

  FloatArray generate_tokens(std::int64_t hidden) const {
    const std::int64_t tokens = tokens_ > 0 ? tokens_ : default_tokens;
    return {{tokens, hidden}, bench::floats_of(bench::generate_tokens(tokens, hidden))};
  }

  FloatArray take_tokens(FloatArray array, std::int64_t hidden) const {
    if (array.shape.empty() || array.shape.back() != hidden || array.values.empty()) {
      fail(detail::quote(input_), " has the shape ", detail::to_text(array.shape),
           ", and this layer takes [tokens, ", hidden, "] with at least one token");
    }
    const std::int64_t held = std::ssize(array.values) / hidden;
    if (tokens_ > held) {
      fail("--tokens is ", tokens_, ", and ", detail::quote(input_), " holds only ", held);
    }
    if (tokens_ > 0 && tokens_ < held) {
      array.shape = {tokens_, hidden};
      array.values.resize(tokens_ * hidden);
    }
    return array;
  }

  void print_subject(const Subject& subject, std::int64_t tokens) const {
    print_field("source", subject.layer
                              ? "layer " + std::to_string(*subject.layer) + " of " + subject.source
                              : "generated weights in the shape of " + subject.source +
                                    " (name a CHECKPOINT to run real ones)");
    print_field("layer", summary(subject.info) + ", " + byte_size(packed_bytes()) + " packed");
    if (!subject.generated_router && !subject.info.routing.empty()) {
      print_field("router", subject.info.routing);
    }
    print_field("loaded", "in " + fixed(load_.seconds, 2) + " s, with at most " +
                              byte_size(load_.peak_bytes) + " in memory");
    print_field("input", counted(tokens, "token") +
                             (input_.empty() ? ", generated" : " from " + input_) + ", as " +
                             choice_.input_format);
    const std::string each = ranks_->count() > 1 ? counted(ranks_->count(), "rank") + " of " : "";
    print_field("machine",
                std::string(to_string(isa())) + ", " + each + counted(threads(), "thread"));
  }

  void report(const Subject& subject, std::int64_t tokens, const Check& checked,
              const std::optional<Speed>& speed, const Common& common) const {
    std::vector<std::string> notes = subject.info.notes;
    if (checked.spoilt_tokens > 0) {
      notes.push_back("the input holds Inf or NaN in " + counted(checked.spoilt_tokens, "token") +
                      ", which the check leaves out");
    }
    if (speed) notes.insert(notes.end(), speed->notes.begin(), speed->notes.end());
    const bool written = !output_.empty() && !checked.fault;
    if (!common.json) {
      if (speed) print_speed(*speed, tokens);
      if (written) print_field("output", output_);
      for (const std::string& note : notes) print_field("note", note);
      return;
    }
    Json document = to_json(subject, *ranks_, packed_bytes());
    document["load_seconds"] = load_.seconds;
    document["load_peak_bytes"] = load_.peak_bytes;
    document["tokens"] = tokens;
    document.update(to_json(checked));
    if (speed) document.update(to_json(*speed));
    document["output"] = written ? Json(output_) : Json();
    document["notes"] = notes;
    print_json(document);
  }

  LayerChoice choice_;
  std::int64_t tokens_ = 0;
  std::string input_;
  std::string output_;
  bool generated_router_ = false;
  bool routed_only_ = false;
  double seconds_ = 1;
  LoadCost load_;
  std::unique_ptr<Ranks> ranks_;
  /// Runs the shared expert, in this process.
  Ranks alone_;
};

const Registration<Run> run_command("run", "Run an expert layer, check its result and time it");

}  // namespace
}  // namespace tilefold::cli
