// tilefold gain: what the plug-in does for one model in the user's own llama.cpp, by its
// llama-bench and llama-perplexity.
#include <algorithm>
#include <array>
#include <cstring>
#include <nlohmann/json.hpp>
#include <sstream>

#include "checkpoint/atomic_file.hpp"
#include "checkpoint/locate.hpp"
#include "checkpoint/text.hpp"
#include "cli/llama/programs.hpp"
#include "cli/output.hpp"
#include "tilefold/error.hpp"
#include "tilefold/runtime.hpp"

namespace tilefold::cli {
namespace {

using Words = std::vector<std::string>;

Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// What follows `mark` in the last line that has it, or nothing.
std::string last_line_after(const std::string& text, const std::string& mark) {
  std::istringstream lines(text);
  std::string found;
  for (std::string line; std::getline(lines, line);) {
    const std::size_t at = line.find(mark);
    if (at != std::string::npos && !line.empty()) found = line.substr(at + mark.size());
  }
  return found;
}

std::string failure_of(const std::string& program, const Outcome& outcome) {
  if (outcome.signal != 0) return program + " was stopped: " + strsignal(outcome.signal);
  const std::string error = last_line_after(outcome.errors, "error: ");
  return program + " failed: " + (error.empty() ? last_line_after(outcome.errors, "") : error);
}

/// llama-bench takes a comma for the start of another model. So such a model gets links without
/// commas, in a temporary folder, where llama.cpp also finds its other shards.
class Alias {
 public:
  explicit Alias(const std::filesystem::path& model) : folder_(place()) {
    const std::vector<std::filesystem::path> shards = detail::locate(model).files;
    for (const std::filesystem::path& shard : shards) create_symlink(absolute(shard), of(shard));
  }

  std::filesystem::path of(const std::filesystem::path& file) const {
    std::string name = file.filename();
    std::ranges::replace(name, ',', '_');
    return folder_.path() / name;
  }

  static bool is_needed(const std::string& path) { return path.find(',') != std::string::npos; }

 private:
  static std::filesystem::path place() {
    const std::filesystem::path usual = canonical(std::filesystem::temp_directory_path());
    return (is_needed(usual) ? "/tmp" : usual) / "tilefold-gain";
  }

  /// It is never committed, so it is removed at the end, or on a signal.
  detail::AtomicFolder folder_;
};

constexpr std::array<const char*, 2> phases = {"prompt", "decode"};

/// One way to run llama.cpp, and the most tokens per second that it has reached in each phase.
struct Contender {
  bool plugin;
  Words options;
  std::array<double, 2> speeds = {};
  std::string failure = {};

  std::string name() const {
    std::string text;
    for (const std::string& word : options) text += (text.empty() ? "" : " ") + word;
    return text;
  }
};

/// Whether logits are the same at two batch sizes, or why that is not known.
struct Sameness {
  std::optional<bool> same;
  std::string obstacle = {};

  std::string text() const { return !same ? "not checked: " + obstacle : *same ? "yes" : "no"; }
  Json json() const { return same ? Json(*same) : Json(); }
};

class Gain : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.option("MODEL", model_, "A .gguf file").shown_as("PATH").required();
    arguments.option("--program", program_, "Any program of your llama.cpp, if it is not on PATH")
        .shown_as("PATH");
    arguments.option("--prompt", prompt_, "Tokens in the prompt").at_least(1);
    arguments.option("--decode", decode_, "Tokens to decode").at_least(1);
    arguments.option("--rounds", rounds_, "Runs of each, of which the best counts").at_least(1);
    arguments.rest = &options_;
    arguments.footer =
        "Any other options go to llama-bench and llama-perplexity:\n"
        "  tilefold gain model.gguf -ngl 99 -ncmoe 99";
  }

  int run(const Common& common) override {
    if (common.threads != 0) options_ = options_ + Words{"-t", std::to_string(common.threads)};
    setenv("TILEFOLD_ISA", std::string(to_string(isa())).c_str(), 1);
    preload_plugin();
    std::optional<Alias> alias;
    if (Alias::is_needed(model_)) model_ = alias.emplace(model_).of(model_);
    std::vector<Contender> all = contenders();
    ProgressBar progress("Measuring", common);
    std::int64_t done = 0;
    const std::int64_t total = std::ssize(all) + 3 * (rounds_ - 1) + 2;
    const auto advance = [&] { progress.update(done++, total); };

    const auto best_stock = [&](int phase) -> Contender& {
      return *std::max_element(all.begin() + 1, all.end(), [&](const auto& a, const auto& b) {
        return a.speeds[phase] < b.speeds[phase];
      });
    };
    for (Contender& each : all) advance(), time(each);
    if (best_stock(0).speeds[0] == 0) throw Error("without the plug-in, " + all[1].failure);
    // Later rounds are for those that are ahead, in turn.
    for (int round = 1; round < rounds_; ++round) {
      const std::array leaders = {all.data(), &best_stock(0), &best_stock(1)};
      for (int i = 0; i < 3; ++i) {
        advance();
        if (i < 2 || leaders[2] != leaders[1]) time(*leaders[i]);
      }
    }
    advance();
    const Sameness ours = check_bits(true);
    advance();
    const Sameness stock = check_bits(false);
    progress.clear();

    Json document = {{"plugin", line_}, {"notes", Json::array()}};
    if (!common.json) print_field("plug-in", line_);
    for (int phase = 0; phase < 2; ++phase) {
      const Contender& rival = best_stock(phase);
      const double with = all[0].speeds[phase], without = rival.speeds[phase];
      document[phases[phase]] = {{"tokens", phase == 0 ? prompt_ : decode_},
                                 {"with", with},
                                 {"without", without},
                                 {"options_without", rival.options}};
      if (common.json) continue;
      print_field(phases[phase], fixed(with / without, 2) + " times as fast: " + fixed(with, 1) +
                                     " tokens/s, against " + fixed(without, 1) + " without it" +
                                     (rival.options.empty() ? "" : " (" + rival.name() + ")"));
    }
    for (const Contender& each : all) {
      if (each.failure.empty()) continue;
      const std::string note = "without the plug-in and with " + each.name() + ", " + each.failure;
      document["notes"].push_back(note);
      if (!common.json) print_field("note", note);
    }
    document["same_bits"] = {{"with", ours.json()}, {"without", stock.json()}};
    if (common.json) {
      print_json(document);
    } else {
      print_field("same bits", ours.text() + (ours.same ? "; without it, " + stock.text() : ""));
    }
    return ours.same == false && line_.ends_with("the same bits in any batch") ? 1 : 0;
  }

 private:
  std::string sibling(const char* name) const {
    const std::filesystem::path program = program_;
    return (is_directory(program) ? program : program.parent_path()) / name;
  }

  /// The user's options override `words`, and `last` overrides them.
  Outcome run_with(bool plugin, const Words& words, const Words& last = {}) const {
    setenv("TILEFOLD_LLAMA", plugin ? "on" : "off", 1);
    return run_program(words + Words{"-m", model_} + options_ + last);
  }

  /// Ours is the first. Stock is tried with each setting that may be its best, unless the user
  /// chose.
  std::vector<Contender> contenders() const {
    const auto is_open = [&](const Words& names) {
      return std::ranges::find_first_of(options_, names) == options_.end();
    };
    std::vector<Words> ways = {{}};
    if (is_open({"-fa", "--flash-attn"})) ways = {{"-fa", "1"}, {"-fa", "0"}};
    std::vector<Contender> all = {{true, ways[0]}};
    const bool can_map = is_open({"--repack"}) &&
                         run_program({sibling("llama-bench"), "--help"}).output.find("--repack") !=
                             std::string::npos;
    for (const Words& way : ways) {
      all.push_back({false, way});
      if (can_map) all.push_back({false, way + Words{"--repack", "0"}});
    }
    return all;
  }

  void time(Contender& contender) {
    const Outcome outcome =
        run_with(contender.plugin, Words{sibling("llama-bench"), "-p", std::to_string(prompt_),
                                         "-n", std::to_string(decode_), "-r", "1", "-o", "json"} +
                                       contender.options);
    // Not all of stock's settings run every model, as `-fa 0` does not with a quantized cache.
    if (!outcome.succeeded) {
      contender.failure = failure_of("llama-bench", outcome);
      if (contender.plugin) throw Error(contender.failure);
      return;
    }
    if (contender.plugin) {
      line_ = last_line_after(outcome.errors, "tilefold: ");
      if (!line_.starts_with("multiplies"))
        throw Error(line_.empty() ? "llama-bench did not load the plug-in" : line_);
    }
    const Json tests = Json::parse(outcome.output, nullptr, false);
    if (!tests.is_array() || tests.size() != phases.size())
      throw Error(
          "llama-bench did not run one prompt and one decoding: give each option one value");
    for (int phase = 0; phase < 2; ++phase)
      contender.speeds[phase] =
          std::max<double>(contender.speeds[phase], tests[phase].at("avg_ts"));
  }

  /// llama-perplexity saves each token's log-probabilities, with a float32 offset and scale.
  Sameness check_bits(bool plugin) const {
    std::string text;
    for (int i = 1; i < 100; ++i) text += std::to_string(i * i) + " is a square. ";
    std::vector<std::string> saved;
    for (const char* batch : {"64", "3"}) {
      const MemoryFile file;
      try {
        const Outcome outcome = run_with(plugin,
                                         {sibling("llama-perplexity"), "-p", text, "--chunks", "1",
                                          "--kl-divergence-base", file.path()},
                                         {"-c", "64", "-b", "64", "-ub", batch});
        saved.push_back(file.text());
        if (!outcome.succeeded || saved.back().size() < 1024)
          return {{}, failure_of("llama-perplexity", outcome)};
      } catch (const Error& error) {
        return {{}, error.what()};
      }
    }
    return {saved[0] == saved[1]};
  }

  std::string model_;
  std::string program_;
  int prompt_ = 512;
  int decode_ = 64;
  int rounds_ = 3;
  Words options_;
  /// What the plug-in said of itself.
  std::string line_;
};

const Registration<Gain> gain_command("gain", "Measure what the plug-in gains in your llama.cpp");

}  // namespace
}  // namespace tilefold::cli
