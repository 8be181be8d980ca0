#include "cli/llama/programs.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <sstream>

#include "checkpoint/text.hpp"
#include "tilefold/error.hpp"

namespace tilefold::cli {
namespace {

void append_to_variable(const char* variable, const std::string& item) {
  const char* before = std::getenv(variable);
  setenv(variable, (before == nullptr || *before == '\0' ? item : before + (':' + item)).c_str(),
         1);
}

std::vector<char*> argv_of(const std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

[[noreturn]] void cannot_start(const std::string& program, int error) {
  throw Error("cannot run " + detail::quote(program) + ": " + std::strerror(error) +
              (error == ENOENT ? ". Install llama.cpp, or give the program's path" : ""));
}

}  // namespace

std::filesystem::path plugin_path() {
  const std::filesystem::path prefix =
      std::filesystem::canonical("/proc/self/exe").parent_path().parent_path();
  std::filesystem::path plugin = prefix / "lib/libggml-tilefold.so";
  if (!exists(plugin))
    throw Error("there is no " + plugin.string() + ": build Tilefold with -DTILEFOLD_LLAMA=ON");
  return plugin;
}

void preload_plugin() {
  std::filesystem::path preload = plugin_path().replace_filename("libtilefold-preload.so");
  if (preload.string().find(':') != std::string::npos) {
    throw Error("the system cannot preload from " + preload.parent_path().string() +
                ", which has a colon in its name: install Tilefold elsewhere");
  }
  // LD_PRELOAD cannot hold a space, but the search path can.
  if (preload.string().find(' ') != std::string::npos) {
    append_to_variable("LD_LIBRARY_PATH", preload.parent_path());
    preload = preload.filename();
  }
  append_to_variable("LD_PRELOAD", preload);
}

void become(const std::vector<std::string>& words) {
  std::signal(SIGXFSZ, SIG_DFL);
  execvp(words[0].c_str(), argv_of(words).data());
  cannot_start(words[0], errno);
}

MemoryFile::MemoryFile() : descriptor_(memfd_create("tilefold", 0)) {
  if (descriptor_ < 0) throw Error(std::string("cannot make a file: ") + std::strerror(errno));
}

MemoryFile::~MemoryFile() { close(descriptor_); }

std::string MemoryFile::text() const {
  std::ostringstream all;
  all << std::ifstream(path()).rdbuf();
  return all.str();
}

Outcome run_program(const std::vector<std::string>& words) {
  const MemoryFile output, errors;
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&files, output.descriptor(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, errors.descriptor(), STDERR_FILENO);
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, words[0].c_str(), &files, nullptr, argv_of(words).data(), environ);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) cannot_start(words[0], error);
  int status = -1;
  waitpid(child, &status, 0);
  return {status == 0, WIFSIGNALED(status) ? WTERMSIG(status) : 0, output.text(), errors.text()};
}

}  // namespace tilefold::cli
