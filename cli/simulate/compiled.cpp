#include "cli/simulate/simulate.hpp"

#include <nlohmann/json.hpp>

#include "checkpoint/atomic_file.hpp"
#include "cli/names.hpp"

namespace tilefold::cli {
namespace {

namespace host = ascend::detail;

constexpr int usual_orders = 3;

/// The files of a kernel's folder.
struct KernelFiles {
  /// For each argument.
  std::vector<std::string> inputs;
  std::vector<std::string> expected;
  std::vector<std::string> absent_inputs;
  double bytes = 0;

  KernelFiles(const std::filesystem::path& folder, const host::Manifest& manifest,
              const SimulateRequest& request) {
    const auto keep_safe = [&](const std::string& name) {
      for (const std::string& output : {request.timeline, request.roofline}) {
        if (!output.empty()) detail::check_distinct(folder / name, output);
      }
    };
    const auto read = [&](const host::Argument& argument, const std::string& name) {
      std::string contents = host::contents_of(folder / name);
      if (std::ssize(contents) != argument.bytes()) {
        detail::fail(name, " has ", contents.size(), " bytes, and the manifest gives '",
                     argument.name, "' ", argument.bytes());
      }
      return contents;
    };
    keep_safe(host::manifest_name);
    keep_safe(manifest.source);
    for (const host::Argument& argument : manifest.arguments) {
      inputs.emplace_back();
      expected.emplace_back();
      if (argument.scalar || argument.role == host::Role::scratch) continue;
      bytes += double(argument.bytes());
      const bool is_input = argument.role == host::Role::input;
      const std::string name = is_input ? argument.file() : argument.expected_file();
      keep_safe(name);
      keep_safe(argument.file());
      if (!is_input && exists(folder / argument.file()))
        inputs.back() = read(argument, argument.file());
      // Integers of 32 bits or more steer a kernel, so zeros would make it another.
      const bool steers =
          is_input && argument.type.starts_with("int") && argument.element_bytes() >= 4;
      if (exists(folder / name)) {
        (is_input ? inputs : expected).back() = read(argument, name);
      } else if (request.verify || steers) {
        detail::fail("the folder has no ", name, ", which 'tilefold emit --data' writes");
      } else if (is_input) {
        absent_inputs.push_back(argument.name);
      }
    }
  }
};

}  // namespace

int simulate_compiled(const CompiledRequest& compiled, const SimulateRequest& request,
                      const Common& common) {
  if (compiled.orders != 0 && !request.verify) detail::fail("--orders needs --verify");
  const host::Manifest manifest = host::read_manifest(compiled.folder);
  const ascend::Chip& chip = ascend::find_chip(manifest.chip);
  const KernelFiles files(compiled.folder, manifest, request);
  const host::Lowered lowered = host::lower(compiled.folder, manifest);
  // First, since the errors that follow name its lines.
  const std::filesystem::path saved = compiled.save;
  if (!saved.empty()) {
    detail::AtomicFolder folder(saved);
    detail::write_file(folder.path() / host::lowered_name, lowered.text);
    folder.commit();
  }

  const host::HostKernel loaded(manifest, lowered);
  const host::HostRun run = run_on_host(loaded, chip, files.inputs);
  SimulatedKernel kernel{chip, manifest.entry, run.format, run.multiply_adds, files.bytes, {}};
  if (run.ended) kernel.simulation = simulate(run.program, {.timeline = !request.timeline.empty()});
  if (request.check || !run.ended) kernel.faults = check(run.program);
  if (!run.ended && kernel.faults) {
    // The waits that would have cleared these were never issued.
    std::erase_if(*kernel.faults, [](const ascend::Fault& fault) {
      return fault.kind == ascend::FaultKind::flag_left_set;
    });
  }
  const int orders = !request.verify || !run.ended ? 0
                     : compiled.orders == 0        ? usual_orders
                                                   : compiled.orders;
  Agreement agreement;
  for (int order = 0; order < orders; ++order) {
    agreement.add(manifest,
                  order == 0
                      ? run.contents
                      : run_on_host(loaded, chip, files.inputs, {std::uint64_t(order)}).contents,
                  files.expected);
    kernel.agreement = agreement;
  }
  write_simulation_files(kernel, request);
  for (std::size_t i = 0; i < manifest.arguments.size() && run.ended && !saved.empty(); ++i) {
    if (manifest.arguments[i].role != host::Role::output) continue;
    detail::write_file(saved / manifest.arguments[i].file(), run.contents[i]);
  }

  const auto instructions = std::ssize(run.program.internals().code);
  if (common.json) {
    Json json = {{"chip", chip.name},
                 {"target", manifest.target},
                 {"kernel", manifest.entry},
                 {"compiler_notes", lowered.notes},
                 {"instructions", instructions},
                 {"zero_inputs", files.absent_inputs},
                 {"orders", orders}};
    add_simulation(json, kernel);
    print_json(json);
    return kernel.passed() ? 0 : 1;
  }
  print_field("kernel", manifest.description.empty() ? manifest.entry : manifest.description);
  print_field("compiled", "for " + manifest.target + ", and timed on the model of " + chip.name);
  for (const std::string& note : lowered.notes) print_field("compiler", note);
  print_field("executed",
              counted(instructions, "instruction") + " on the host" +
                  (orders > 1 ? ", in " + counted(orders, "order") + " of the pipes" : ""));
  if (!files.absent_inputs.empty())
    print_field("zeros", "for want of a file: " + joined(files.absent_inputs));
  print_simulation(kernel);
  return kernel.passed() ? 0 : 1;
}

}  // namespace tilefold::cli
