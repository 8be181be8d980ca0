// tilefold llama: runs one of the user's own llama.cpp programs with the plug-in.
#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/llama/programs.hpp"
#include "cli/output.hpp"
#include "tilefold/error.hpp"
#include "tilefold/runtime.hpp"

namespace tilefold::cli {
namespace {

class Llama : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.option("--path", path_, "Print the plug-in's path, for GGML_BACKEND_PATH");
    arguments.rest = &words_;
    arguments.footer =
        "The program and its own arguments come last:\n"
        "  tilefold llama llama-server -m model.gguf\n"
        "'tilefold gain' measures what the plug-in does for a model.";
  }

  int run(const Common& common) override {
    if (path_ == !words_.empty() || (!path_ && words_[0].starts_with('-')))
      throw Error("give a program, as in 'tilefold llama llama-cli -m model.gguf', or --path");
    if (path_ && common.json) {
      print_json({{"path", plugin_path().string()}});
    } else if (path_) {
      std::cout << plugin_path().string() << '\n';
    } else {
      if (common.threads != 0) throw Error("the plug-in uses the program's threads: give it -t");
      setenv("TILEFOLD_ISA", std::string(to_string(isa())).c_str(), 1);
      if (common.quiet) setenv("TILEFOLD_LLAMA", "quiet", 0);
      preload_plugin();
      become(words_);
    }
    return 0;
  }

 private:
  bool path_ = false;
  std::vector<std::string> words_;
};

const Registration<Llama> llama_command("llama", "Run a program of llama.cpp with the plug-in");

}  // namespace
}  // namespace tilefold::cli
