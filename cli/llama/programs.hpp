// Starting the user's llama.cpp programs, with the plug-in or without it.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace tilefold::cli {

/// The plug-in that was installed with this command.
std::filesystem::path plugin_path();

/// Sets the environment so that every program started from now on loads the plug-in.
void preload_plugin();

/// Replaces this process. `words[0]` is looked for as a shell would.
[[noreturn]] void become(const std::vector<std::string>& words);

/// A file without a name, which children inherit.
class MemoryFile {
 public:
  MemoryFile();
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile();

  int descriptor() const { return descriptor_; }
  std::string path() const { return "/proc/self/fd/" + std::to_string(descriptor_); }
  std::string text() const;

 private:
  int descriptor_;
};

struct Outcome {
  bool succeeded;
  /// The one that ended it, or 0.
  int signal;
  std::string output;
  std::string errors;
};

/// Runs a program to its end, with no input.
Outcome run_program(const std::vector<std::string>& words);

}  // namespace tilefold::cli
