#include "ascend/host/compiled.hpp"

#include <dlfcn.h>

#include "checkpoint/atomic_file.hpp"

namespace tilefold::ascend::detail {
namespace {

constexpr const char* compiler_name = "bishengir-compile";

/// A line that the compiler prints because hivmc, which comes only with CANN, is missing.
bool is_about_last_stage(const std::string& line) {
  return line.find("hivmc") != line.npos || line == "[ERROR] Failed to run BiShengIR pipeline" ||
         line.starts_with("[ERROR] Executing: ");
}

}  // namespace

Manifest read_manifest(const std::filesystem::path& folder) {
  return parse_manifest(contents_of(folder / manifest_name));
}

Lowered lower(const std::filesystem::path& folder, const Manifest& manifest) {
  const Workshop workshop;
  tilefold::detail::write_file(workshop / manifest.source, contents_of(folder / manifest.source));
  std::vector<std::string> command = {
      compiler_name, manifest.source, "--target=" + manifest.target, "--save-temps=stages",
      "-o",          "device"};
  command.insert(command.end(), manifest.flags.begin(), manifest.flags.end());
  const Workshop::Outcome outcome = workshop.attempt(command);

  Lowered lowered;
  std::vector<std::string> complaints;
  bool has_error = false;
  std::istringstream lines(outcome.output);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("[NOTE] Due to")) lowered.notes.push_back(line.substr(sizeof "[NOTE]"));
    if (line.empty() || line.starts_with("[NOTE]") || is_about_last_stage(line)) continue;
    has_error |= line.find("error") != line.npos || line.starts_with("[ERROR]") ||
                 line.starts_with("Stack dump");
    if (std::ranges::count(complaints, line) == 0) complaints.push_back(line);
  }
  const std::filesystem::path last = workshop / "stages/module.hivm.opt.mlir";
  if (!exists(last) || (has_error && !outcome.succeeded)) {
    constexpr std::size_t shown = 1000;
    std::string message;
    for (const std::string& line : complaints) message += " " + line;
    fail(compiler_name, " refuses the kernel:", message.substr(0, shown));
  }
  lowered.text = contents_of(last);
  return lowered;
}

HostKernel::HostKernel(const Manifest& manifest, const Lowered& lowered) : manifest_(manifest) {
  if (is_linked() && !manifest.target.starts_with("Ascend910B") &&
      !manifest.target.starts_with("Ascend910_93")) {
    fail("the kernel compiles for ", manifest.target,
         ", but only those for the 910B, the A3 and the 950 can run on the host");
  }
  if (lowered.text.find("_infer_sync_block_lock_num") != std::string::npos) {
    fail("the kernel takes locks in global memory, which the runner does not know");
  }
  const HostModule module = retarget_kernel(lowered.text, manifest);
  const auto library = canonical(find_tool(compiler_name)).parent_path().parent_path() / "lib";
  const Workshop workshop;
  tilefold::detail::write_file(workshop / "host.mlir", module.text);
  workshop.run({"bishengir-opt", "host.mlir", "--allow-unregistered-dialect",
                "--expand-strided-metadata", "--lower-affine", "--arith-expand",
                "--convert-scf-to-cf", "--convert-math-to-llvm", "--finalize-memref-to-llvm",
                "--convert-arith-to-llvm", "--convert-func-to-llvm", "--convert-cf-to-llvm",
                "--reconcile-unrealized-casts", "-o", "llvm.mlir"});
  workshop.run({"mlir-translate-19", "llvm.mlir", "--allow-unregistered-dialect",
                "--mlir-to-llvmir", "-o", "kernel.ll"});
  std::vector<std::string> link = {"llvm-link-19", "--only-needed", "-o", "linked.bc", "kernel.ll"};
  if (is_linked())
    link.insert(link.end(), {library / "meta_op.aic.bc", library / "meta_op.aiv.bc"});
  workshop.run(link);
  workshop.run(
      {"opt-19", "--mtriple=unknown", "--passes=sroa", "-S", "linked.bc", "-o", "linked.ll"});
  tilefold::detail::write_file(workshop / "host.ll",
                               retarget_linked(contents_of(workshop / "linked.ll")));
  workshop.run({"llc-19", "-O0", "--relocation-model=pic", "--filetype=obj", "host.ll"});
  workshop.run({"cc", "-shared", "-Wl,-Bsymbolic", "host.o", "-lm", "-o", "host.so"});

  void* handle = dlopen((workshop / "host.so").c_str(), RTLD_NOW);
  if (handle == nullptr) fail("cannot load the kernel: ", dlerror());
  library_.reset(handle, dlclose);
  hook_ = static_cast<Hook*>(dlsym(handle, hook_symbol));
  for (std::size_t kind = 0; kind < entries_.size(); ++kind) {
    if (module.entries[kind].empty()) continue;
    entries_[kind] = reinterpret_cast<Entry>(dlsym(handle, module.entries[kind].c_str()));
  }
  const std::string sizer = manifest.entry + "_infer_workspace_shape_function";
  if (void* function = dlsym(handle, sizer.c_str())) {
    if (lowered.text.find(sizer + "()") == std::string::npos) {
      fail("the size of the kernel's workspace depends on its arguments, and must not");
    }
    workspace_bytes_ = reinterpret_cast<Index (*)()>(function)() * manifest.blocks();
  }
}

}  // namespace tilefold::ascend::detail
