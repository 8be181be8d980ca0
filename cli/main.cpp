// Parses the command line, runs one subcommand, and turns any failure into one message.
#include <CLI/CLI.hpp>
#include <charconv>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <list>
#include <new>
#include <type_traits>

#include "checkpoint/atomic_file.hpp"
#include "checkpoint/text.hpp"
#include "cli/command.hpp"
#include "cli/output.hpp"
#include "tilefold/error.hpp"
#include "tilefold/runtime.hpp"

namespace tilefold::cli {
namespace {

constexpr int failure_status = 2;

/// The parser alone would read 010 as octal, and a number that is too large as the largest.
template <typename T>
std::string as_decimal(const std::string& text) {
  T value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) {
    throw CLI::ValidationError(detail::quote(text) + " is not a whole number in range");
  }
  return std::to_string(value);
}

std::string check_least(const std::string& text, int least) {
  if (std::strtod(text.c_str(), nullptr) >= least) return "";
  return "must be at least " + std::to_string(least) + ", not " + detail::quote(text);
}

/// An unset shell variable must not pass for an option that was left out.
std::string check_not_empty(const std::string& text) { return text.empty() ? "it is empty" : ""; }

template <typename T>
CLI::Option* add(CLI::App& app, const Arguments::Option& option, T& target) {
  if constexpr (std::is_same_v<T, bool>) {
    return app.add_flag(option.name, target, option.help);
  } else {
    CLI::Option* added = app.add_option(option.name, target, option.help);
    bool has_default = target != T{};
    if constexpr (std::is_arithmetic_v<T>) has_default &= target >= option.least.value_or(target);
    if constexpr (std::is_integral_v<T>) added->transform(as_decimal<T>);
    if (has_default) added->capture_default_str();
    if constexpr (requires { target.emplace_back(); }) added->delimiter(',');
    return added;
  }
}

void add(CLI::App& app, const Arguments::Option& option) {
  CLI::Option* added =
      std::visit([&](auto* target) { return add(app, option, *target); }, option.target);
  added->required(option.is_required)->check(check_not_empty);
  if (!option.value_name.empty()) added->type_name(option.value_name);
  if (!option.choices.empty()) {
    // The choices go under the description, where they do not crowd the column of names.
    added->check(CLI::IsMember(option.choices).description(""))->type_name("NAME");
    added->description(option.help + "\nOne of " + joined(option.choices));
  }
  if (option.least) {
    added->check(
        [least = *option.least](const std::string& text) { return check_least(text, least); });
  }
}

/// One subcommand, with the variables that the parser fills.
class Invocation {
 public:
  Invocation(CLI::App& parent, const Subcommand& subcommand)
      : app_(parent.add_subcommand(subcommand.name, subcommand.summary)),
        command_(subcommand.create()) {
    Arguments arguments;
    command_->declare(arguments);
    arguments
        .option("--threads", common_.threads,
                "Threads to use (default: TILEFOLD_THREADS, or the usable cores)")
        .at_least(1);
    arguments.option("--isa", isa_, "Instruction set (default: TILEFOLD_ISA, or the fastest)")
        .shown_as("NAME");
    arguments.option("--json", common_.json, "Print the result as JSON");
    arguments.option("-q,--quiet", common_.quiet, "Show no progress");
    for (const Arguments::Option& option : arguments.options) add(*app_, option);
    app_->footer(arguments.footer);
    rest_ = arguments.rest;
    app_->prefix_command(rest_ != nullptr);
  }

  bool chosen() const { return app_->parsed(); }

  int run() {
    if (rest_ != nullptr) *rest_ = app_->remaining();
    if (common_.threads != 0) set_threads(common_.threads);
    if (!isa_.empty()) set_isa(parse_isa(isa_));
    return command_->run(common_);
  }

 private:
  CLI::App* app_;
  std::unique_ptr<Command> command_;
  Common common_;
  std::vector<std::string>* rest_ = nullptr;
  std::string isa_;
};

/// The parser would only call the word unexpected.
void check_subcommand(std::string_view word) {
  const std::vector<std::string> names = names_in(subcommands());
  if (std::ranges::find(names, word) != names.end()) return;
  if (detail::is_one_of(word, {"-h", "--help", "--version"})) return;
  throw Error(detail::quote(word) + " is not a subcommand: start with one of " + joined(names) +
              " (see --help)");
}

int dispatch(int argc, char** argv) {
  std::ranges::sort(subcommands(), {}, &Subcommand::name);
  if (argc > 1) check_subcommand(argv[1]);
  CLI::App app("Exact low-bit matrix multiplication for LLM inference.", "tilefold");
  app.set_version_flag("--version", std::string(version()));
  app.require_subcommand(0, 1);
  app.footer("'tilefold SUBCOMMAND --help' lists its options. 'tilefold run' needs no model.");
  std::list<Invocation> invocations;
  for (const Subcommand& subcommand : subcommands()) invocations.emplace_back(app, subcommand);

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    throw Error(std::string(error.what()) + " (see --help)");
  }
  for (Invocation& invocation : invocations) {
    if (invocation.chosen()) return invocation.run();
  }
  std::cout << app.help();
  return 0;
}

/// The process still ends by the signal, so that its parent learns why.
void clean_up_on_signals() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
    const auto before = std::signal(number, [](int caught) {
      detail::remove_partial_files();
      std::signal(caught, SIG_DFL);
      std::raise(caught);
    });
    if (before == SIG_IGN) std::signal(number, SIG_IGN);  // as under nohup
  }
}

int report(std::string_view message) {
  std::cerr << "tilefold: " << detail::printable(message) << '\n';
  return failure_status;
}

/// The JSON library takes memory in its destructors, from which no exception can be caught.
void report_lack_of_memory_anywhere() {
  static const std::terminate_handler usual = std::set_terminate([] {
    try {
      if (const std::exception_ptr error = std::current_exception()) std::rethrow_exception(error);
    } catch (const std::bad_alloc&) {
      detail::remove_partial_files();
      std::fputs("tilefold: out of memory\n", stderr);
      std::_Exit(failure_status);
    } catch (...) {
      usual();
    }
    usual();
  });
}

}  // namespace
}  // namespace tilefold::cli

int main(int argc, char** argv) {
  using tilefold::cli::report;
  // A write beyond `ulimit -f` then fails as on a full disk, and the partial output is removed.
  std::signal(SIGXFSZ, SIG_IGN);
  tilefold::cli::clean_up_on_signals();
  tilefold::cli::report_lack_of_memory_anywhere();
  try {
    const int status = tilefold::cli::dispatch(argc, argv);
    if (!std::cout.flush() || std::fflush(stdout) != 0) return report("cannot write to stdout");
    return status;
  } catch (const std::bad_alloc&) {
    return report("out of memory");
  } catch (const std::exception& error) {
    return report(error.what());
  }
}
