#include "ascend/host/tools.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <fstream>

#include "ascend/recording.hpp"

namespace tilefold::ascend::detail {

std::filesystem::path find_tool(const std::string& name) {
  const char* path = std::getenv("PATH");
  std::istringstream folders(path == nullptr ? "" : path);
  for (std::string folder; std::getline(folders, folder, ':');) {
    const auto file = std::filesystem::path(folder) / name;
    if (access(file.c_str(), X_OK) == 0) return std::filesystem::absolute(file);
  }
  fail(name,
       " is not on the PATH. Compiled kernels need the folder ascendnpuir/bin of the Python "
       "package ascendnpu-ir, LLVM and MLIR 19, and cc: scripts/ascend-tools provides them");
}

Workshop::Workshop() {
  std::string name = std::filesystem::temp_directory_path() / "tilefold-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) fail("cannot make ", name, ": ", std::strerror(errno));
  path_ = std::filesystem::absolute(name);
}

Workshop::~Workshop() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

Workshop::Outcome Workshop::attempt(const std::vector<std::string>& command) const {
  // posix_spawn itself can change the folder only from glibc 2.29 on.
  std::vector<std::string> words = {"/bin/sh", "-c", R"(cd "$0" && exec "$@")", path_,
                                    find_tool(command.front())};
  words.insert(words.end(), command.begin() + 1, command.end());
  const std::filesystem::path log = path_ / "log";
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(),
                                   O_WRONLY | O_CREAT | O_TRUNC, S_IRUSR | S_IWUSR);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawn(&child, pointers[0], &actions, nullptr, pointers.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail("cannot start ", words.front(), ": ", std::strerror(error));
  int status = -1;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return {status == 0, contents_of(log)};
}

void Workshop::run(const std::vector<std::string>& command) const {
  constexpr std::size_t shown = 1000;
  const Outcome outcome = attempt(command);
  if (!outcome.succeeded) fail(command.front(), " failed: ", outcome.output.substr(0, shown));
}

std::string contents_of(const std::filesystem::path& file) {
  std::error_code error;
  const auto size = std::filesystem::file_size(file, error);
  if (error) fail("cannot read '", file.string(), "': ", error.message());
  std::string contents(size, 0);
  if (!std::ifstream(file, std::ios::binary).read(contents.data(), std::ssize(contents))) {
    fail("cannot read '", file.string(), "'");
  }
  return contents;
}

}  // namespace tilefold::ascend::detail
