// `tilefold bench-mpi`: every rank measures, and rank 0 reports.
#include <cmath>
#include <nlohmann/json.hpp>

#include "bench/mpi/overlap.hpp"
#include "bench/mpi/spread_layer.hpp"
#include "bench/report/present.hpp"
#include "checkpoint/atomic_file.hpp"
#include "cli/names.hpp"
#include "cli/output.hpp"
#include "support/fail.hpp"
#include "tilefold/distributed.hpp"

namespace tilefold::cli {
namespace {

constexpr std::int64_t projected_ranks[] = {8, 16, 32, 64, 128, 256};

std::string in_ms(double seconds) { return fixed(seconds * 1e3, 2) + " ms"; }

std::string in_parts(const bench::Forecast& forecast) {
  return in_ms(forecast.seconds) + " (arithmetic " + in_ms(forecast.compute) + ", messages " +
         in_ms(forecast.transfer) + ")";
}

Json json_of(const bench::Forecast& forecast) {
  return {{"seconds", forecast.seconds},
          {"compute_seconds", forecast.compute},
          {"transfer_seconds", forecast.transfer}};
}

class BenchMpi : public Command {
  void declare(Arguments& arguments) override {
    arguments.option("OPERATOR", operator_, "What to time")
        .one_of({"all_to_all_matmul", "matmul_all_to_all", "experts"});
    arguments.option("--m", shape_.m, "Matmuls: the rows that each rank multiplies").at_least(1);
    arguments.option("--n", shape_.n, "Matmuls: rows of the weights").at_least(1);
    arguments.option("--k", shape_.k, "Matmuls: columns of the weights").at_least(1);
    arguments.option("--chunks", chunks_, "Matmuls: chunk counts to time, with 0 for the plan's");
    arguments.option("--format", format_, "Of the operands (default: int8; mxfp4 for experts)")
        .shown_as("NAME");
    arguments.option("--model", model_, "Experts: the layer's shape").shown_as("NAME");
    arguments.option("--tokens", tokens_, "Experts: the tokens of each rank");
    arguments.option("--rank-speed", rank_speed_, "Projection: a rank is this many times as fast");
    arguments.option("--link", gigabytes_, "Projection: GB/s that each rank can send");
    arguments.option("--latency", microseconds_, "Projection: microseconds that a message takes")
        .at_least(0);
    arguments.option("--seconds", seconds_, "Time budget").at_least(0);
    arguments.option("--trace", trace_, "Write a Chrome/Perfetto timeline of one call")
        .shown_as("FILE");
    arguments.option("--svg", svg_, "Draw rank 0's timeline of that call").shown_as("FILE");
    arguments.footer =
        "Examples:\n"
        "  mpirun -n 2 tilefold bench-mpi all_to_all_matmul --chunks 0,1,4,16 --trace trace.json\n"
        "  mpirun -n 2 tilefold bench-mpi experts --tokens 8,128 --rank-speed 24 --link 12.5";
  }

  int run(const Common& common) override {
    const bench::Job job;
    prints_ = job.rank() == 0 && !common.json;
    try {
      measure(job);
    } catch (const std::exception&) {
      if (job.rank() == 0) throw;  // all have the same failure
    }
    if (job.rank() == 0 && common.json) print_json(document_);
    return 0;
  }

  void measure(const bench::Job& job) {
    std::optional<detail::AtomicFile> trace_file;
    std::optional<detail::AtomicFile> svg_file;
    distributed::together(MPI_COMM_WORLD, [&] {
      check(job);
      if (job.rank() == 0 && !trace_.empty()) trace_file.emplace(trace_);
      if (job.rank() == 0 && !svg_.empty()) svg_file.emplace(svg_);
    });
    document_ = {{"operator", operator_},
                 {"format", format_},
                 {"ranks", job.ranks()},
                 {"threads", threads()},
                 {"isa", to_string(isa())}};
    say("machine", counted(job.ranks(), "rank") + " of " + counted(threads(), "thread") + ", " +
                       std::string(to_string(isa())));
    const std::vector<bench::Trace> traces = operator_ == "experts" ? experts(job) : matmul(job);
    if (trace_file) {
      trace_file->write(bench::trace_json(traces).dump());
      trace_file->commit();
    }
    if (svg_file) {
      bench::Report report{counted(job.ranks(), "rank"), std::string(to_string(isa())), threads()};
      report.traces = {traces.front()};
      svg_file->write(bench::draw_charts(report).back().svg);
      svg_file->commit();
    }
  }

  bool traces_a_call() const { return !trace_.empty() || !svg_.empty(); }

  void check(const bench::Job& job) {
    if (job.ranks() < 2) detail::fail("bench-mpi needs two ranks or more: start it with mpirun");
    if (format_.empty()) format_ = operator_ == "experts" ? "mxfp4" : "int8";
    for (const double value : {rank_speed_, gigabytes_, 1 + microseconds_, 1 + seconds_}) {
      if (value > 0 && std::isfinite(value)) continue;
      detail::fail("--rank-speed and --link must be above 0, and every number finite");
    }
    for (const std::int64_t tokens : tokens_) {
      if (tokens < 1 || tokens > 1 << 16) detail::fail("--tokens must be 1 to 65536, not ", tokens);
    }
  }

  void say(std::string_view label, const std::string& text) const {
    if (prints_) print_field(label, text);
  }

  std::vector<bench::Trace> matmul(const bench::Job& job) {
    const auto collective = operator_ == "all_to_all_matmul" ? bench::Collective::all_to_all_matmul
                                                             : bench::Collective::matmul_all_to_all;
    const bench::Overlap result = bench::measure_overlap(
        job, {collective, shape_, parse_format(format_), chunks_, seconds_, traces_a_call()});
    say("case", operator_ + ", " + format_ + ", " + bench::label(shape_) + " on each rank");
    say("exchange", in_ms(result.exchange.seconds) + " to send " + byte_size(result.bytes));
    say("matmul", in_ms(result.matmul.seconds));
    say("serial", in_ms(result.serial.seconds) + ", with a spread of " +
                      bench::whole_percent(result.serial.spread));
    document_.update({{"shape", {shape_.m, shape_.n, shape_.k}},
                      {"bytes", result.bytes},
                      {"exchange_seconds", result.exchange.seconds},
                      {"matmul_seconds", result.matmul.seconds},
                      {"serial_seconds", result.serial.seconds}});
    for (std::size_t i = 0; i < chunks_.size(); ++i) {
      const bench::Timing& timing = result.pipelined[i];
      const bool planned = chunks_[i] == 0;
      const std::int64_t chunks = planned ? result.planned_chunks : chunks_[i];
      const double ratio = timing.seconds / result.serial.seconds;
      say(planned ? "planned" : "", counted(chunks, "chunk") + ": " + in_ms(timing.seconds) + ", " +
                                        fixed(ratio, 3) + " of serial, " +
                                        bench::whole_percent(result.hidden(timing)) +
                                        " of the exchange hidden");
      document_["pipelines"].push_back({{"chunks", chunks},
                                        {"planned", planned},
                                        {"seconds", timing.seconds},
                                        {"spread", timing.spread},
                                        {"share_of_serial", ratio},
                                        {"hidden", result.hidden(timing)}});
    }
    return result.traces;
  }

  std::vector<bench::Trace> experts(const bench::Job& job) {
    const bench::Model& model = bench::find_model(model_);
    const bench::SpreadResult result = bench::measure_spread_layer(
        job, {model, parse_format(format_), tokens_, seconds_, traces_a_call()});
    say("case", counted(model.top_k, "expert") + " of " + model_ + " on each rank, " + format_);
    say("link", fixed(result.link.bytes_per_second / 1e9, 3) + " GB/s, " +
                    fixed(result.link.latency * 1e6, 1) + " us");
    document_["link"] = {{"bytes_per_second", result.link.bytes_per_second},
                         {"latency", result.link.latency}};
    for (std::size_t i = 0; i < tokens_.size(); ++i) {
      say("measured", counted(tokens_[i], "token") + " each: " + in_ms(result.timings[i].seconds) +
                          "; the model says " + in_parts(result.forecasts[i]));
      document_["measured"].push_back({{"tokens", tokens_[i]},
                                       {"seconds", result.timings[i].seconds},
                                       {"model", json_of(result.forecasts[i])}});
    }
    if (job.rank() == 0) project(model, result.cost);
    return result.traces;
  }

  void project(const bench::Model& model, bench::ExpertCost cost) {
    for (bench::ExpertCost::Point& point : cost.points) point.seconds /= rank_speed_;
    const bench::Link link = {gigabytes_ * 1e9, microseconds_ * 1e-6};
    say("projected", "not measured: all " + counted(model.experts, "expert") + ", on ranks " +
                         fixed(rank_speed_, 1) + " times as fast, with " + fixed(gigabytes_, 1) +
                         " GB/s and " + fixed(microseconds_, 1) + " us");
    for (const std::int64_t tokens : tokens_) {
      for (const std::int64_t ranks : projected_ranks) {
        if (ranks > model.experts) break;
        const bench::Routes routes =
            bench::generate_routes(model, tokens * ranks, bench::Skew::even);
        const bench::Forecast forecast = bench::forecast(model, routes.ids, ranks, cost, link);
        say("",
            counted(ranks, "rank") + " of " + counted(tokens, "token") + ": " + in_parts(forecast));
        document_["projected"].push_back(
            {{"ranks", ranks}, {"tokens", tokens}, {"model", json_of(forecast)}});
      }
    }
  }

  std::string operator_ = "all_to_all_matmul";
  bench::MatmulShape shape_ = {4096, 1024, 2048};
  std::vector<std::int64_t> chunks_ = {0, 1, 2, 4, 8, 16, 32};
  std::string format_;
  std::string model_ = "deepseek-v3";
  std::vector<std::int64_t> tokens_ = {8, 64};
  double rank_speed_ = 1;
  double gigabytes_ = 12.5;
  double microseconds_ = 5;
  double seconds_ = 10;
  std::string trace_;
  std::string svg_;
  bool prints_ = false;
  Json document_;
};

const Registration<BenchMpi> bench_mpi("bench-mpi", "Time the operators over MPI, under mpirun");

}  // namespace
}  // namespace tilefold::cli
