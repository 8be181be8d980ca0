// The programs that turn a kernel into something to run here, and a folder for their files.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace tilefold::ascend::detail {

/// On the PATH. Throws Error, saying what to install, if it is not there.
std::filesystem::path find_tool(const std::string& name);

/// A temporary folder, in which the tools run.
class Workshop {
 public:
  Workshop();
  Workshop(const Workshop&) = delete;
  Workshop& operator=(const Workshop&) = delete;
  ~Workshop();

  struct Outcome {
    bool succeeded;
    std::string output;
  };

  Outcome attempt(const std::vector<std::string>& command) const;
  /// Throws Error, with the tool's output, if it fails.
  void run(const std::vector<std::string>& command) const;

  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

std::string contents_of(const std::filesystem::path& file);

}  // namespace tilefold::ascend::detail
