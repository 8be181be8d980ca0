// `tilefold bench`: turns options into the Settings of bench/runner.hpp, and writes out the Report.
#include <algorithm>
#include <filesystem>
#include <iostream>
#include <nlohmann/json.hpp>

#include "bench/peer.hpp"
#include "bench/report/present.hpp"
#include "bench/suites.hpp"
#include "checkpoint/atomic_file.hpp"
#include "checkpoint/text.hpp"
#include "cli/command.hpp"
#include "cli/output.hpp"
#include "support/fail.hpp"

namespace tilefold::cli {
namespace {

using detail::fail;

constexpr int wrong_result_status = 1;
constexpr std::int64_t largest_size = 1 << 24;

std::string footer() {
  std::string text = "Suites (* runs by default):\n";
  for (const bench::Suite& suite : bench::suites()) {
    std::string name = std::string(suite.name) + (suite.by_default ? " *" : "");
    name.resize(20, ' ');
    text.append("  ").append(name).append(suite.summary).append("\n");
  }
  return text +
         "\nExamples:\n"
         "  tilefold bench experts --filter 'gpt-oss even' --tokens 1,512\n"
         "  tilefold bench --m 1,64 --n 4096 --k 4096 --format int8\n"
         "  tilefold bench w8a8 --peer onednn.so --svg charts";
}

void require_sizes(const char* option, const std::vector<std::int64_t>& sizes, std::int64_t most) {
  for (const std::int64_t size : sizes) {
    if (size < 1 || size > most) fail("bench: ", option, " must be 1 to ", most, ", not ", size);
  }
}

class Bench : public Command {
  void declare(Arguments& arguments) override {
    std::vector<std::string> suite_names = names_in(bench::suites());
    suite_names.emplace_back("all");
    arguments.option("SUITE", suites_, "What to run, or 'all'").one_of(suite_names);
    arguments.option("--filter", settings_.filters, "Run cases whose names hold all these words")
        .shown_as("WORDS");
    arguments.option("--seconds", settings_.seconds, "Time budget of one case and its peers");
    arguments.option("--tokens", settings_.tokens, "Batch sizes of the expert layers");
    arguments.option("--peer", peers_, "Plug-in of a library to compare with").shown_as("FILE.so");
    arguments.option("--off", off_, "Optimizations to switch off")
        .one_of(names_in(bench::switches));
    declare_custom(arguments);
    arguments.option("--svg", svg_, "Draw charts into this folder").shown_as("DIR");
    arguments.option("--trace", trace_, "Write a Chrome/Perfetto timeline of one call per case")
        .shown_as("FILE");
    arguments.footer = footer();
  }

  void declare_custom(Arguments& arguments) {
    bench::Custom& custom = settings_.custom;
    arguments.option("--m", custom.m, "Your own matmul: rows of the activations");
    arguments.option("--n", custom.n, "Your own matmul: rows of the weights");
    arguments.option("--k", custom.k, "Your own matmul: columns of both");
    arguments.option("--model", custom.model, "Your own choice of expert layer")
        .one_of(names_in(bench::models));
    arguments.option("--format", format_, "Weights of your own case (default: mxfp4)");
    arguments.option("--group", custom.weights.group, "Its values per scale (default: a row)")
        .at_least(1);
    arguments.option("--input-format", input_, "Activations of your own case (default: precise)");
    arguments.option("--data", data_, "Values of your own matmul (default: normal)")
        .one_of({"normal", "t3", "t4", "random-scales"});
  }

  int run(const Common& common) override {
    read_settings(common);
    // Opened first, so that a bad path does not cost a whole run.
    std::optional<detail::AtomicFile> trace_file;
    for (const std::string& peer : peers_) detail::check_distinct(peer, trace_, "a plug-in");
    if (!trace_.empty()) trace_file.emplace(trace_);
    if (!svg_.empty()) std::filesystem::create_directories(svg_);

    bench::Runner runner(settings_);
    const bench::Report& report = runner.report();
    if (!common.json) std::cout << bench::machine_text(report) << "\n\n" << std::flush;
    run_suites(runner);
    if (report.tables.empty() && report.ladders.empty()) fail("bench: no case matches --filter");

    if (common.json) {
      print_json(bench::report_json(report));
    } else {
      std::cout << "Best ceilings: " << bench::to_text(report.ceilings) << "\n";
    }
    if (trace_file) {
      trace_file->write(bench::trace_json(report.traces).dump());
      trace_file->commit();
    }
    if (!svg_.empty()) write_charts(report);
    const std::vector<std::string> faults = bench::faults(report);
    for (const std::string& fault : faults)
      std::cerr << "tilefold: wrong result: " << fault << "\n";
    return faults.empty() ? 0 : wrong_result_status;
  }

  bool has_shape() const {
    return !settings_.custom.m.empty() || settings_.custom.n != 0 || settings_.custom.k != 0;
  }
  bool has_custom() const { return has_shape() || !settings_.custom.model.empty(); }

  void read_settings(const Common& common) {
    if (!(settings_.seconds >= 0 && settings_.seconds <= 3600)) {
      fail("bench: --seconds must be 0 to 3600, not ", settings_.seconds);
    }
    require_sizes("--tokens", settings_.tokens, largest_size);
    read_custom();
    for (const bench::Switch& step : bench::switches) {
      settings_.tuning.*step.member = std::ranges::find(off_, step.name) == off_.end();
    }
    for (const std::string& file : peers_) settings_.peers.push_back(&bench::load_peer(file));
    settings_.trace = !trace_.empty();
    if (!common.json)
      settings_.print = [](const std::string& text) { std::cout << text << '\n' << std::flush; };
  }

  void read_custom() {
    bench::Custom& custom = settings_.custom;
    if (has_shape()) {
      if (custom.m.empty() || !custom.model.empty()) {
        fail("bench: give either --model, or all of --m, --n and --k");
      }
      require_sizes("--m", custom.m, largest_size);
      require_sizes("--n", {custom.n}, largest_size);
      require_sizes("--k", {custom.k}, max_k);
    }
    if (!has_custom() && !(format_.empty() && input_.empty() && custom.weights.group == 0)) {
      fail("bench: --format, --group and --input-format need --model, or --m, --n and --k");
    }
    if (!has_shape() && !data_.empty()) fail("bench: --data needs --m, --n and --k");
    if (!format_.empty()) custom.weights.format = parse_format(format_);
    if (!input_.empty()) custom.input = parse_input_format(input_);
    if (!data_.empty()) custom.data = bench::parse_distribution(data_);
  }

  void run_suites(bench::Runner& runner) const {
    if (has_custom()) bench::run_custom(runner);
    for (const bench::Suite& suite : bench::suites()) {
      const auto names_it = [&](const std::string& name) {
        return name == suite.name || name == "all";
      };
      const bool by_default = suites_.empty() && !has_custom() && suite.by_default;
      if (by_default || std::ranges::any_of(suites_, names_it)) suite.run(runner);
    }
  }

  void write_charts(const bench::Report& report) const {
    for (const bench::Chart& chart : bench::draw_charts(report)) {
      detail::write_file(std::filesystem::path(svg_) / chart.file_name, chart.svg);
    }
  }

  bench::Settings settings_;
  std::vector<std::string> suites_;
  std::vector<std::string> peers_;
  std::vector<std::string> off_;
  std::string format_;
  std::string input_;
  std::string data_;
  std::string svg_;
  std::string trace_;
};

const Registration<Bench> registration("bench",
                                       "Time the kernels against the machine's limits and peers");

}  // namespace
}  // namespace tilefold::cli
