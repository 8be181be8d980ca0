// How a source file under this folder adds a subcommand:
//
//   class Greet : public Command {
//     void declare(Arguments& arguments) override { arguments.option("--name", name_, "Whom"); }
//     int run(const Common& common) override { ...; return 0; }
//     std::string name_ = "world";
//   };
//   const Registration<Greet> greet_command("greet", "Say hello");
//
// The parser stays behind Arguments, so that only main.cpp pays for compiling it. A command reports
// bad input by throwing: main prints the one message and exits with 2.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace tilefold::cli {

/// The options that every subcommand takes. --threads and --isa are applied before it runs.
struct Common {
  bool json = false;   ///< Print one JSON document to stdout, and nothing else.
  bool quiet = false;  ///< Show no progress.
  int threads = 0;     ///< As given, or 0.
};

/// What a subcommand accepts.
struct Arguments {
  /// A bool is a flag, and a vector takes a list separated by commas.
  using Target = std::variant<bool*, int*, std::int64_t*, double*, std::string*,
                              std::vector<std::int64_t>*, std::vector<std::string>*>;

  struct Option {
    std::string name;  ///< "--tokens", "-o,--output", or "CHECKPOINT" for a positional.
    Target target;
    std::string help;
    bool is_required = false;
    std::string value_name = {};
    std::vector<std::string> choices = {};
    std::optional<int> least = {};

    Option& required() {
      is_required = true;
      return *this;
    }
    /// What --help calls the value, such as FILE.
    Option& shown_as(const std::string& text) {
      value_name = text;
      return *this;
    }
    /// Refuses smaller numbers. A default below it stands for "not given".
    Option& at_least(int value) {
      least = value;
      return *this;
    }
    Option& one_of(const std::vector<std::string>& values) {
      choices = values;
      return *this;
    }
  };

  /// The target's present value is the default, and --help shows it unless it is zero or empty.
  template <typename T>
  Option& option(const std::string& name, T& target, const std::string& help) {
    return options.emplace_back(Option{name, &target, help});
  }

  std::vector<Option> options;
  /// If set, it receives all the words from the first one that is none of the options.
  std::vector<std::string>* rest = nullptr;
  /// Text for the end of --help, such as examples.
  std::string footer;
};

class Command {
 public:
  virtual ~Command() = default;
  virtual void declare(Arguments& arguments) = 0;
  /// Returns the exit status.
  virtual int run(const Common& common) = 0;
};

struct Subcommand {
  std::string name;
  const char* summary;
  std::unique_ptr<Command> (*create)();
};

inline std::vector<Subcommand>& subcommands() {
  static std::vector<Subcommand> registered;
  return registered;
}

template <typename T>
struct Registration {
  Registration(const char* name, const char* summary) {
    subcommands().push_back(
        {name, summary, []() -> std::unique_ptr<Command> { return std::make_unique<T>(); }});
  }
};

}  // namespace tilefold::cli
