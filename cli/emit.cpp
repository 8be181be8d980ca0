// tilefold emit: a kernel as source for Huawei's compiler.
#include "tilefold/ascend/emit.hpp"

#include <nlohmann/json.hpp>

#include "ascend/emit/manifest.hpp"
#include "ascend/host/sample.hpp"
#include "checkpoint/atomic_file.hpp"
#include "cli/chip.hpp"
#include "cli/output.hpp"

namespace tilefold::cli {
namespace {

class Emit : public Command {
  void declare(Arguments& arguments) override {
    kernel_.declare(arguments);
    arguments.option("--bias", bias_, "Add a float32 bias to each column");
    arguments.option("--weights", weights_, "The layout of int8 weights").one_of({"nd", "nz"});
    arguments.option("--target", target_, "The compiler's name for a device like the chip")
        .shown_as("NAME");
    arguments.option("--data", data_, "Also write random inputs, and the CPU's results for them");
    arguments.option("-o,--output", output_, "A folder that is absent or empty")
        .shown_as("DIR")
        .required();
    arguments.footer =
        "Example: tilefold emit --chip ascend910b1 --m 512 --n 4096 --k 1024 --output w8a8\n"
        "A grouped kernel takes only the number of --counts: it reads its groups on the device.\n"
        "'tilefold simulate --compiled DIR' compiles the kernel and runs it on this machine.";
  }

  int run(const Common& common) override {
    kernel_.settle();
    const ascend::EmitOptions options{
        .kind = kernel_.kind(),
        .groups = std::ssize(kernel_.counts),
        .schedule = kernel_.row_schedule(),
        .tiling = kernel_.tiling_options(),
        .target = target_,
        .output_format = kernel_.float_format(),
        .bias = bias_,
        .weights = weights_ == "nz" ? ascend::WeightLayout::nz : ascend::WeightLayout::nd,
        .exchange = {kernel_.ranks, kernel_.chunks}};
    std::vector<ascend::EmittedFile> files =
        emit(ascend::find_chip(kernel_.chip), kernel_.shape, options);
    detail::AtomicFolder folder(output_);
    if (data_) {
      std::ranges::move(ascend::detail::sample_data(kernel_.shape, options, kernel_.counts),
                        std::back_inserter(files));
    }
    std::vector<std::string> names;
    ascend::detail::Manifest manifest;
    for (const auto& [name, contents] : files) {
      detail::write_file(folder.path() / name, contents);
      names.push_back(name);
      if (name == ascend::detail::manifest_name)
        manifest = ascend::detail::parse_manifest(contents);
    }
    folder.commit();

    if (common.json) {
      print_json({{"description", manifest.description},
                  {"output", output_},
                  {"files", names},
                  {"notes", manifest.notes}});
      return 0;
    }
    std::string command = "bishengir-compile " + manifest.source + " --target=" + manifest.target;
    for (const std::string& flag : manifest.flags) command.append(" ").append(flag);
    print_field("kernel", manifest.description);
    for (const std::string& note : manifest.notes) print_field("note", note);
    print_field("wrote", output_ + ": " + joined(names));
    print_field("compile", command + " -o kernel");
    return 0;
  }

  ChipKernel kernel_;
  bool bias_ = false;
  std::string weights_ = "nd";
  std::string target_;
  bool data_ = false;
  std::string output_;
};

const Registration<Emit> emit_registration("emit", "Write a kernel for Huawei's Ascend compiler");

}  // namespace
}  // namespace tilefold::cli
