#include "cli/simulate/simulate.hpp"

#include <nlohmann/json.hpp>

#include "ascend/host/launches.hpp"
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
  /// Whether any input that could be multiplied has a file.
  bool has_data = false;

  KernelFiles(const std::filesystem::path& folder, const host::Manifest& manifest,
              const SimulateRequest& request) {
    const auto keep_safe = [&](const std::string& name) {
      for (const std::string& output : {request.timeline, request.roofline}) {
        if (!output.empty()) detail::check_distinct(folder / name, output);
      }
    };
    const auto read = [&](const host::Argument& argument, const std::string& name) {
      std::string contents = host::contents_of(folder / name);
      const std::int64_t copies = copies_in_file(manifest, argument);
      if (std::ssize(contents) / copies != argument.bytes() || std::ssize(contents) % copies != 0) {
        detail::fail(name, " has ", contents.size(), " bytes, and the manifest gives '",
                     argument.name, "' ", argument.bytes(), copies > 1 ? " on each rank" : "");
      }
      return contents;
    };
    keep_safe(host::manifest_name);
    keep_safe(manifest.source);
    for (const host::Argument& argument : manifest.arguments) {
      inputs.emplace_back();
      expected.emplace_back();
      if (copies_in_file(manifest, argument) == 0 || argument.role == host::Role::scratch) continue;
      // One launch of an all-to-all has all the weights, and a chunk of the rest.
      const bool is_chunked = manifest.exchange && !argument.name.starts_with('w');
      bytes += double(argument.bytes()) / double(is_chunked ? manifest.exchange->chunks : 1);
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
        has_data |= is_input && !steers;
        (is_input ? inputs : expected).back() = read(argument, name);
      } else if (request.verify || steers) {
        detail::fail("the folder has no ", name, ", which 'tilefold emit --data' writes");
      } else if (is_input) {
        absent_inputs.push_back(argument.name);
      }
    }
  }
};

std::vector<ascend::Fault> faults_of(const host::HostRun& run) {
  std::vector<ascend::Fault> faults = check(run.program);
  // After a hang, the waits that would have cleared these were never issued.
  std::erase_if(faults, [&](const ascend::Fault& fault) {
    return !run.ended && fault.kind == ascend::FaultKind::flag_left_set;
  });
  return faults;
}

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
  // Of an all-to-all, the first launch is the one that is timed.
  SimulatedKernel kernel{chip, manifest.entry, Format::float16, 0, files.bytes, {}};
  std::int64_t launches = 0;
  std::int64_t instructions = 0;
  bool ended = true;
  const auto examine = [&](const host::HostRun& run) {
    ended = run.ended;
    instructions += std::ssize(run.program.internals().code);
    if (ended && launches++ == 0) {
      kernel.format = run.format;
      kernel.multiply_adds = run.multiply_adds;
      kernel.simulation = simulate(run.program, {.timeline = !request.timeline.empty()});
    }
    if (!ended) kernel.simulation.reset();
    // The first launch with faults stands for the rest.
    if (!ended || (request.check && (!kernel.faults || kernel.faults->empty())))
      kernel.faults = faults_of(run);
  };
  const bool multiplies = files.has_data || request.verify || !saved.empty();
  const std::vector<std::string> contents =
      run_launches(loaded, chip, files.inputs, {.multiplies = multiplies}, examine);
  const int orders = !request.verify || !ended ? 0
                     : compiled.orders == 0    ? usual_orders
                                               : compiled.orders;
  Agreement agreement;
  for (int order = 0; order < orders; ++order) {
    agreement.add(
        manifest,
        order == 0 ? contents : run_launches(loaded, chip, files.inputs, {std::uint64_t(order)}),
        files.expected);
    kernel.agreement = agreement;
  }
  write_simulation_files(kernel, request);
  for (std::size_t i = 0; i < manifest.arguments.size() && ended && !saved.empty(); ++i) {
    if (manifest.arguments[i].role == host::Role::input) continue;
    detail::write_file(saved / manifest.arguments[i].file(), contents[i]);
  }

  if (common.json) {
    Json json = {{"chip", chip.name},
                 {"target", manifest.target},
                 {"kernel", manifest.entry},
                 {"compiler_notes", lowered.notes},
                 {"instructions", instructions},
                 {"launches", launches},
                 {"vendor_library", loaded.is_linked()},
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
  print_field("library",
              loaded.is_linked() ? "the vendor's" : "Tilefold's reading of the vendor's");
  if (launches > 1)
    print_field("launches", std::to_string(launches) + ", of which the first is timed");
  if (!files.absent_inputs.empty())
    print_field("zeros", "for want of a file: " + joined(files.absent_inputs));
  print_simulation(kernel);
  return kernel.passed() ? 0 : 1;
}

}  // namespace tilefold::cli
