// tilefold simulate: one of the kernels on the model of the Ascend AI core.
#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>

#include "bench/data.hpp"
#include "checkpoint/atomic_file.hpp"
#include "names.hpp"
#include "plan_chip.hpp"
#include "simulate_published.hpp"
#include "simulate_report.hpp"
#include "support/arithmetic.hpp"
#include "support/fail.hpp"
#include "tilefold/tilefold.hpp"

namespace tilefold::cli {
namespace {

double stored_bytes(const View& view) {
  const Shape& shape = view.shape;
  return double(shape.matrices) * double(shape.rows) *
         double(elements_per_row(view.format, shape.columns) * element_size(view.format) +
                scales_per_row(view.format, shape.columns) * scale_size(view.format));
}

/// How the model's result stands to the library's.
struct Agreement {
  std::int64_t values = 0;
  std::int64_t different = 0;
  std::int64_t wrong = 0;
};

/// W8A8 has to be exact. L0C adds MX products in float32, which can move a bfloat16 by one step,
/// and the model's SwiGLU has an exponential of its own, which can move an int8 by one.
Agreement agreement_of(const View& model, const View& library, Format operands) {
  const auto floats = [](const View& view) {
    std::vector<float> values(view.shape.rows * view.shape.columns);
    const MutableView out(values.data(), view.shape);
    is_float(view.format) ? quantize(view, out) : dequantize(view, out);
    return values;
  };
  const std::vector<float> actual = floats(model);
  const std::vector<float> expected = floats(library);
  float largest = 0;
  for (const float value : expected) largest = std::max(largest, std::abs(value));
  Agreement agreement{std::ssize(actual)};
  for (std::int64_t i = 0; i < agreement.values; ++i) {
    float tolerance = is_mx(operands) ? std::abs(expected[i]) * 0x1p-7F + largest * 0x1p-18F : 0;
    if (library.format == Format::int8) {
      tolerance = 1.001F * static_cast<const float*>(library.scales)[i / library.shape.columns];
    }
    agreement.different += actual[i] == expected[i] ? 0 : 1;
    agreement.wrong += std::abs(actual[i] - expected[i]) <= tolerance ? 0 : 1;
  }
  return agreement;
}

class Simulate : public Command {
  void declare(Arguments& arguments) override {
    arguments.option("--chip", chip_, "The chip to model").one_of(chip_choices());
    arguments.option("--format", format_, "Of both operands (default: the kernel's or the chip's)")
        .one_of(names_of(Format::int8, Format::mxfp8_e5m2));
    arguments.option("--m", shape_.m, "Rows of A").at_least(1);
    arguments.option("--n", shape_.n, "Rows of the weights").at_least(1);
    arguments.option("--k", shape_.k, "Columns of both").at_least(1);
    arguments.option("--step", step_, "Optimizations up to this step (default: the plan's choice)")
        .one_of({"0", "1", "2", "3", "4", "5", "6", "7"});
    arguments.option("--kernel", kernel_, "swiglu is grouped, and quantizes its rows")
        .one_of({"matmul", "swiglu", "all-to-all"});
    arguments.option("--tile", tile_, "The base tile, and optionally the L1 depth")
        .shown_as("ROWS,COLUMNS[,DEPTH]");
    arguments.option("--scale-depth", scale_depth_, "Values along K whose scales travel together");
    arguments.option("--residency", residency_, "Of A, whatever the step")
        .one_of({"resident", "streamed"});
    arguments.option("--counts", counts_, "swiglu: the rows of each group (default: one group)");
    arguments.option("--schedule", schedule_, "swiglu: how rows are shared out (default: planned)")
        .one_of({"row_blocks", "split_columns"});
    arguments.option("--ranks", ranks_, "all-to-all: the ranks, which share K equally");
    arguments.option("--link", link_, "all-to-all: what a rank can send, in GB/s");
    arguments.option("--chunks", chunks_, "all-to-all: pieces of M (default: one for each round)");
    arguments.option("--check", check_, "Check the kernel's synchronization");
    arguments.option("--verify", verify_, "Run it on random data, against the library's result");
    arguments.option("--timeline", timeline_, "Write a trace for Perfetto").shown_as("FILE.json");
    arguments.option("--roofline", roofline_, "Draw a roofline").shown_as("FILE.svg");
    arguments.option("--published", published_, "Compare the model with the published figures");
    arguments.option("--refit", refit_, "The same with a fresh fit, and leave-one-out errors");
    arguments.footer =
        "Example: tilefold simulate --chip ascend950 --format mxfp4 --m 128 --n 4096 --k 8192\n"
        "The times are a model's, which has been compared with published figures only.";
  }

  int run(const Common& common) override {
    if (published_ || refit_) {
      print_published(chip_, refit_, common);
      return 0;
    }
    settle_arguments();
    ascend::Chip chip = ascend::find_chip(chip_);
    chip.link_bandwidth = link_ * 1e9;
    const ascend::Tiling tiling = ascend::plan_tiling(chip, shape_, tiling_options());

    const auto [format, m, n, k] = shape_;
    const bool grouped = kernel_ == "swiglu";
    const View a(format, {m, k}, nullptr);
    const View w(format, grouped ? Shape{std::ssize(counts_), n, k} : Shape{n, k}, nullptr);
    const MutableView out(grouped ? Format::int8 : Format::bfloat16, {m, grouped ? n / 2 : n},
                          nullptr);
    const ascend::Program program = record(chip, tiling, a, w, out);
    const auto used = grouped ? std::ranges::count_if(counts_, [](auto c) { return c > 0; }) : 1;
    const SimulatedKernel kernel{
        chip, shape_, tiling,
        stored_bytes(a) + stored_bytes(w.matrix(0)) * double(used) + stored_bytes(out),
        simulate(program, {.timeline = !timeline_.empty()})};
    const auto faults = check_ ? check(program) : std::vector<ascend::Fault>();
    const Agreement agreement = verify_ ? verify(chip, tiling, a, w, out) : Agreement();
    write_files(kernel);
    report(kernel, faults, agreement, common);
    return faults.empty() && agreement.wrong == 0 ? 0 : 1;
  }

  void settle_arguments() {
    if (chip_.empty()) detail::fail("--chip is required: ", joined(chip_choices()));
    if (shape_.m == 0 || shape_.n == 0 || shape_.k == 0) {
      detail::fail("--m, --n and --k are required");
    }
    if (kernel_ != "swiglu" && (!counts_.empty() || !schedule_.empty())) {
      detail::fail("--counts and --schedule need --kernel swiglu");
    }
    if (kernel_ != "all-to-all" && (ranks_ != 0 || link_ != 0 || chunks_ != 0)) {
      detail::fail("--ranks, --link and --chunks need --kernel all-to-all");
    }
    if (kernel_ == "all-to-all" && (ranks_ < 1 || !(link_ >= 1e-3 && link_ <= 1e6))) {
      detail::fail(
          "--kernel all-to-all needs --ranks of 1 or more, and --link of 0.001 to 1000000");
    }
    if (tile_.size() == 1 || tile_.size() > 3) detail::fail("--tile takes ROWS,COLUMNS[,DEPTH]");
    if (counts_.empty()) counts_ = {shape_.m};
    shape_.format = !format_.empty()          ? parse_format(format_)
                    : kernel_ == "all-to-all" ? Format::mxfp8_e4m3
                    : kernel_ == "matmul"     ? default_format(ascend::find_chip(chip_))
                                              : Format::int8;
  }

  ascend::TilingOptions tiling_options() const {
    const auto tile = [&](std::size_t i) { return i < tile_.size() ? tile_[i] : 0; };
    ascend::TilingOptions options{
        .rows = tile(0), .columns = tile(1), .l1_depth = tile(2), .scale_depth = scale_depth_};
    if (!step_.empty()) options.step = std::stoi(step_);
    if (!residency_.empty() || kernel_ == "all-to-all") {
      options.resident_a = residency_ == "resident";
    }
    return options;
  }

  ascend::Program record(const ascend::Chip& chip, const ascend::Tiling& tiling, const View& a,
                         const View& w, const MutableView& out) const {
    if (kernel_ == "matmul") return matmul_kernel(chip, a, w, out, tiling);
    if (kernel_ == "all-to-all") {
      return all_to_all_kernel(chip, a, w, out, tiling, {ranks_, chunks_});
    }
    const RowSchedule schedule = schedule_.empty()           ? RowSchedule::automatic
                                 : schedule_ == "row_blocks" ? RowSchedule::row_blocks
                                                             : RowSchedule::split_columns;
    return grouped_swiglu_kernel(chip, a, w, counts_, out, tiling, schedule);
  }

  /// The views give formats and shapes only.
  Agreement verify(const ascend::Chip& chip, const ascend::Tiling& tiling, const View& a_like,
                   const View& w_like, const View& out_like) const {
    const auto padded = [](std::int64_t rows) { return double(detail::round_up(rows, 128)); };
    if (padded(shape_.m) * padded(shape_.n) * double(shape_.k) > 0x1p33 ||
        stored_bytes(w_like) + stored_bytes(out_like) > 0x1p28) {
      detail::fail(
          "--verify moves every byte one by one, and needs M * N * K within 2^33, with M "
          "and N rounded up to 128, and operands within 256 MiB");
    }
    const Tensor a = bench::generate(a_like.format, a_like.shape, {.seed = 1});
    Tensor w(w_like.format, w_like.shape);
    for (std::int64_t e = 0; e < w.shape().matrices; ++e) {
      bench::fill(w.view().matrix(e), {.scale = bench::weight_scale, .seed = std::uint64_t(e) + 2});
    }
    Tensor model(out_like.format, out_like.shape);
    Tensor library = model;
    execute(record(chip, tiling, a, w, model));
    if (kernel_ == "swiglu") {
      grouped_matmul(a, pack(w), Groups::counts(counts_), library,
                     {.activation = ActivationKind::swiglu});
    } else {
      matmul(a, pack(w), library);
    }
    return agreement_of(model, library, shape_.format);
  }

  /// Neither is replaced unless both can be written.
  void write_files(const SimulatedKernel& kernel) const {
    std::optional<detail::AtomicFile> timeline;
    std::optional<detail::AtomicFile> roofline;
    if (!roofline_.empty()) roofline.emplace(roofline_).write(simulation_roofline(kernel));
    if (!timeline_.empty()) timeline.emplace(timeline_).write(simulation_timeline(kernel));
    if (timeline) timeline->commit();
    if (roofline) roofline->commit();
  }

  void report(const SimulatedKernel& kernel, const std::vector<ascend::Fault>& faults,
              const Agreement& agreement, const Common& common) const {
    if (common.json) {
      Json json = simulation_json(kernel);
      json["kernel"] = kernel_;
      json["step"] = step_.empty() ? Json() : Json(std::stoi(step_));
      if (check_) json["faults"] = Json::array();
      for (const ascend::Fault& fault : faults) json["faults"].push_back(to_string(fault));
      if (verify_) {
        json["verification"] = {{"values", agreement.values},
                                {"different", agreement.different},
                                {"wrong", agreement.wrong}};
      }
      return print_json(json);
    }
    print_simulation(kernel);
    if (check_ || verify_) std::cout << '\n';
    if (check_) print_field("check", counted(std::ssize(faults), "fault"));
    for (const ascend::Fault& fault : faults) std::cout << to_string(fault) << '\n';
    if (!verify_) return;
    print_field("verify", counted(agreement.values, "value") + ": " +
                              std::to_string(agreement.different) + " differ from the library's, " +
                              std::to_string(agreement.wrong) + " by more than rounding allows");
  }

  std::string chip_;
  std::string format_;
  ascend::MatmulShape shape_;
  std::string step_;
  std::string kernel_ = "matmul";
  std::vector<std::int64_t> tile_;
  std::int64_t scale_depth_ = 0;
  std::string residency_;
  std::vector<std::int64_t> counts_;
  std::string schedule_;
  int ranks_ = 0;
  double link_ = 0;
  std::int64_t chunks_ = 0;
  bool check_ = false;
  bool verify_ = false;
  std::string timeline_;
  std::string roofline_;
  bool published_ = false;
  bool refit_ = false;
};

const Registration<Simulate> simulate_registration(
    "simulate", "Time a kernel on a model of the Ascend AI core");

}  // namespace
}  // namespace tilefold::cli
