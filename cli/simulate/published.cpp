#include "cli/simulate/simulate.hpp"

#include <cmath>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "ascend/published.hpp"
#include "cli/output.hpp"
#include "support/fail.hpp"

namespace tilefold::cli {
namespace {

Json published_json(const ascend::Chip& original, bool refit) {
  using namespace ascend::detail;
  const Refit fit = refit ? ascend::detail::refit(original) : Refit{original, {}, {}};
  Json json = {{"chip", original.name}};
  for (const Constant& constant : fitted_constants(original.name)) {
    json["fitted_constants"][constant.name] = fit.chip.*constant.member;
  }
  Json& figures = json["figures"];
  for (const PublishedRun& run : published_runs()) {
    if (run.chip != original.name) continue;
    const std::vector<double> values = measure(run, program_of(run, fit.chip));
    for (std::size_t i = 0; i < values.size(); ++i) {
      const auto [quantity, published] = run.figures[i];
      Json figure = {{"format", to_string(run.shape.format)},
                     {"m", run.shape.m},
                     {"n", run.shape.n},
                     {"k", run.shape.k},
                     {"step", run.step},
                     {"quantity", to_string(quantity)},
                     {"published", published},
                     {"model", values[i]},
                     {"error", values[i] / published - 1}};
      if (refit) {
        figure["error_without_run"] = fit.without_run[figures.size()];
        figure["error_without_pair"] = fit.without_pair[figures.size()];
      }
      figures.push_back(figure);
    }
  }
  return json;
}

void print_published_table(const Json& chip) {
  std::printf("%s\n", chip["chip"].get<std::string>().c_str());
  for (const auto& [name, value] : chip["fitted_constants"].items()) {
    std::printf("  %-18s %.3g\n", name.c_str(), value.get<double>());
  }
  const Json& figures = chip["figures"];
  std::vector<const char*> errors = {"error"};
  if (figures.front().contains("error_without_run")) {
    errors.insert(errors.end(), {"error_without_run", "error_without_pair"});
  }
  std::printf("\n%6s %6s %6s %4s  %-17s %9s %9s", "M", "N", "K", "step", "quantity", "published",
              "model");
  for (const char* error : errors) std::printf(" %18s", error);
  for (const Json& row : figures) {
    std::printf("\n%6d %6d %6d %4d  %-17s %9.2f %9.2f", row["m"].get<int>(), row["n"].get<int>(),
                row["k"].get<int>(), row["step"].get<int>(),
                row["quantity"].get<std::string>().c_str(), row["published"].get<double>(),
                row["model"].get<double>());
    for (const char* error : errors) std::printf(" %+17.1f%%", 100 * row[error].get<double>());
  }
  std::printf("\n%64s", "mean magnitude");
  for (const char* error : errors) {
    double total = 0;
    for (const Json& row : figures) total += std::abs(row[error].get<double>());
    std::printf(" %17.1f%%", 100 * total / double(figures.size()));
  }
  std::printf("\n\n");
}

}  // namespace

void print_published(const std::string& chip, bool refit, const Common& common) {
  Json all = Json::array();
  for (const ascend::Chip& each : ascend::chips()) {
    if (ascend::detail::fitted_constants(each.name).empty()) continue;
    if (chip.empty() || chip == each.name) all.push_back(published_json(each, refit));
  }
  if (all.empty()) detail::fail("no times are published for ", chip);
  if (common.json) return print_json({{"chips", all}});
  for (const Json& each : all) print_published_table(each);
}

}  // namespace tilefold::cli
