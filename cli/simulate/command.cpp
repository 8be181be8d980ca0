// tilefold simulate: one of the kernels, or a compiled one, on the model of the Ascend AI core.
#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "bench/checks.hpp"
#include "bench/workloads.hpp"
#include "cli/chip.hpp"
#include "cli/simulate/simulate.hpp"
#include "support/arithmetic.hpp"
#include "support/fail.hpp"
#include "tilefold/tilefold.hpp"

namespace tilefold::cli {
namespace {

using ascend::KernelKind;

double stored_bytes(const View& view) { return bench::checkpoint_bytes(view.format, view.shape); }

std::vector<float> all_floats(const View& view) {
  std::vector<float> all;
  for (std::int64_t i = 0; i < view.shape.matrices; ++i) {
    std::ranges::copy(bench::floats_of(view.matrix(i)), std::back_inserter(all));
  }
  return all;
}

/// W8A8 has to be exact. L0C adds MX products in float32, which can move a bfloat16 by one step,
/// and the model's SwiGLU has an exponential of its own, which can move an int8 by one.
Agreement agreement_of(const View& model, const View& library, Format operands) {
  const std::vector<float> actual = all_floats(model);
  const std::vector<float> expected = all_floats(library);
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
    kernel_.declare(arguments);
    arguments.option("--link", link_, "all-to-all: what a rank can send, in GB/s");
    arguments.option("--compiled", compiled_.folder, "Compile this folder's kernel, and run that")
        .shown_as("DIR");
    arguments.option("--orders", compiled_.orders, "compiled: orders of the pipes to verify (3)")
        .at_least(1);
    arguments.option("--save", compiled_.save, "compiled: keep the last IR, outputs and workspaces")
        .shown_as("DIR");
    arguments.option("--check", request_.check, "Check the kernel's synchronization");
    arguments.option("--verify", request_.verify, "Run it on data, against the expected result");
    arguments.option("--timeline", request_.timeline, "Write a trace for Perfetto")
        .shown_as("FILE.json");
    arguments.option("--roofline", request_.roofline, "Draw a roofline").shown_as("FILE.svg");
    arguments.option("--published", published_, "Compare the model with the published figures");
    arguments.option("--refit", refit_, "The same with a fresh fit, and leave-one-out errors");
    arguments.footer =
        "Example: tilefold simulate --chip ascend950 --format mxfp4 --m 128 --n 4096 --k 8192\n"
        "The times are a model's, which has been compared with published figures only.";
  }

  int run(const Common& common) override {
    if (!compiled_.folder.empty()) {
      if (kernel_ != ChipKernel() || link_ != 0 || published_ || refit_) {
        detail::fail("--compiled takes the chip and the kernel from the folder's manifest");
      }
      return simulate_compiled(compiled_, request_, common);
    }
    if (compiled_.orders != 0 || !compiled_.save.empty()) {
      detail::fail("--orders and --save need --compiled");
    }
    if (published_ || refit_) {
      print_published(kernel_.chip, refit_, common);
      return 0;
    }
    settle_arguments();
    ascend::Chip chip = ascend::find_chip(kernel_.chip);
    chip.link_bandwidth = link_ * 1e9;
    const ascend::Tiling tiling = plan_tiling(chip, kernel_.shape, kernel_.tiling_options());

    const auto [format, m, n, k] = kernel_.shape;
    const std::vector<std::int64_t>& counts = kernel_.counts;
    const bool is_fused = kernel_.kind() == KernelKind::swiglu;
    // Each rank's int8 rows have scales of their own.
    const View a(format, {m, k}, nullptr, nullptr,
                 kernel_.ranks > 1 && !is_mx(format) ? k / kernel_.ranks : 0);
    const View w(format, kernel_.has_experts() ? Shape{std::ssize(counts), n, k} : Shape{n, k},
                 nullptr);
    const MutableView out(is_fused ? Format::int8 : kernel_.float_format(),
                          kernel_.kind() == KernelKind::grouped_k ? Shape{std::ssize(counts), m, n}
                                                                  : Shape{m, is_fused ? n / 2 : n},
                          nullptr);
    const ascend::Program program = record(chip, tiling, a, w, out);
    const auto used =
        kernel_.has_experts() ? std::ranges::count_if(counts, [](auto c) { return c > 0; }) : 1;
    SimulatedKernel kernel{
        chip,
        detail::concatenate("M ", m, ", N ", n, ", K ", k),
        format,
        double(m) * double(n) * double(k),
        stored_bytes(a) + stored_bytes(w.matrix(0)) * double(used) + stored_bytes(out),
        simulate(program, {.timeline = !request_.timeline.empty()})};
    if (request_.check) kernel.faults = check(program);
    if (request_.verify) kernel.agreement = verify(chip, tiling, a, w, out);
    write_simulation_files(kernel, request_);
    if (common.json) {
      Json json = chip_plan_json(chip, kernel_.shape, tiling);
      json["kernel"] = kernel_.kernel;
      json["step"] = kernel_.step.empty() ? Json() : Json(std::stoi(kernel_.step));
      add_simulation(json, kernel);
      print_json(json);
    } else {
      print_problem(chip, kernel_.shape, tiling);
      print_simulation(kernel);
    }
    return kernel.passed() ? 0 : 1;
  }

  void settle_arguments() {
    kernel_.settle();
    if (kernel_.kind() != KernelKind::all_to_all) {
      if (link_ != 0) detail::fail("--link needs --kernel all-to-all");
    } else if (!(link_ >= 1e-3 && link_ <= 1e6)) {
      detail::fail("--kernel all-to-all needs --link of 0.001 to 1000000");
    }
  }

  ascend::Program record(const ascend::Chip& chip, const ascend::Tiling& tiling, const View& a,
                         const View& w, const MutableView& out) const {
    const std::vector<std::int64_t>& counts = kernel_.counts;
    switch (kernel_.kind()) {
      case KernelKind::matmul:
        break;
      case KernelKind::grouped:
        return grouped_kernel(chip, a, w, counts, out, tiling, kernel_.row_schedule());
      case KernelKind::swiglu:
        return grouped_swiglu_kernel(chip, a, w, counts, out, tiling, kernel_.row_schedule());
      case KernelKind::grouped_k:
        return grouped_k_kernel(chip, a, w, counts, out, tiling);
      case KernelKind::all_to_all:
        return all_to_all_kernel(chip, a, w, out, tiling, {kernel_.ranks, kernel_.chunks});
    }
    return matmul_kernel(chip, a, w, out, tiling);
  }

  /// The views give formats and shapes only.
  Agreement verify(const ascend::Chip& chip, const ascend::Tiling& tiling, const View& a_like,
                   const View& w_like, const View& out_like) const {
    const auto padded = [](std::int64_t rows) { return double(detail::round_up(rows, 128)); };
    if (padded(kernel_.shape.m) * padded(kernel_.shape.n) * double(kernel_.shape.k) > 0x1p33 ||
        stored_bytes(w_like) + stored_bytes(out_like) > 0x1p28) {
      detail::fail(
          "--verify moves every byte one by one, and needs M * N * K within 2^33, with M "
          "and N rounded up to 128, and operands within 256 MiB");
    }
    Tensor a(a_like.format, a_like.shape, a_like.group);
    bench::fill(a.view(), {.seed = 1});
    Tensor w(w_like.format, w_like.shape);
    for (std::int64_t e = 0; e < w.shape().matrices; ++e) {
      bench::fill(w.view().matrix(e), {.scale = bench::weight_scale, .seed = std::uint64_t(e) + 2});
    }
    Tensor model(out_like.format, out_like.shape);
    Tensor library = model;
    execute(record(chip, tiling, a, w, model));
    const Groups groups = Groups::counts(kernel_.counts);
    if (kernel_.has_experts()) {
      const bool is_fused = kernel_.kind() == KernelKind::swiglu;
      grouped_matmul(a, pack(w), groups, library,
                     {.activation = is_fused ? ActivationKind::swiglu : ActivationKind::none});
    } else if (kernel_.kind() == KernelKind::grouped_k) {
      grouped_matmul_k(a, pack(w), groups, library);
    } else {
      matmul(a, pack(w), library);
    }
    return agreement_of(model, library, a_like.format);
  }

  ChipKernel kernel_;
  double link_ = 0;
  CompiledRequest compiled_;
  SimulateRequest request_;
  bool published_ = false;
  bool refit_ = false;
};

const Registration<Simulate> simulate_registration(
    "simulate", "Time a kernel on a model of the Ascend AI core");

}  // namespace
}  // namespace tilefold::cli
