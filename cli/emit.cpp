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
    kernel_.declare(arguments, "grouped");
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
    using ascend::KernelKind;
    kernel_.settle();
    const KernelKind kind = kernel_.kernel == "matmul"    ? KernelKind::matmul
                            : kernel_.kernel == "grouped" ? KernelKind::grouped
                                                          : KernelKind::swiglu;
    std::vector<ascend::EmittedFile> files =
        emit(ascend::find_chip(kernel_.chip), kernel_.shape,
             {kind, std::ssize(kernel_.counts), kernel_.row_schedule(), kernel_.tiling_options(),
              target_});
    detail::AtomicFolder folder(output_);
    if (data_) {
      std::ranges::move(ascend::detail::sample_data(kind, kernel_.shape, kernel_.counts),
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
      print_json({{"description", manifest.description}, {"output", output_}, {"files", names}});
      return 0;
    }
    std::string command = "bishengir-compile " + manifest.source + " --target=" + manifest.target;
    for (const std::string& flag : manifest.flags) command.append(" ").append(flag);
    print_field("kernel", manifest.description);
    print_field("wrote", output_ + ": " + joined(names));
    print_field("compile", command + " -o kernel");
    return 0;
  }

  ChipKernel kernel_;
  std::string target_;
  bool data_ = false;
  std::string output_;
};

const Registration<Emit> emit_registration("emit", "Write a kernel for Huawei's Ascend compiler");

}  // namespace
}  // namespace tilefold::cli
