// libtilefold-preload.so, which `tilefold llama` puts in LD_PRELOAD. A native build of llama.cpp
// ignores GGML_BACKEND_PATH, and Ollama overwrites it. So this stands in for the two functions that
// programs start with, and loads the plug-in after them. It reaches every child process too, so it
// uses only the C library, and does nothing until one of the two is called.
#include <dlfcn.h>
#include <link.h>

#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstring>

namespace {

/// The definition that another library has, even one that was opened with RTLD_LOCAL.
void* find_theirs(const char* name) {
  if (void* next = dlsym(RTLD_NEXT, name)) return next;
  struct Search {
    const char* name;
    void* found;
  } search = {name, nullptr};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* data) {
        if (!std::strstr(library->dlpi_name, "libllama") &&
            !std::strstr(library->dlpi_name, "libggml"))
          return 0;
        auto& its = *static_cast<Search*>(data);
        if (void* handle = dlopen(library->dlpi_name, RTLD_LAZY | RTLD_NOLOAD))
          its.found = dlsym(handle, its.name);
        return its.found != nullptr ? 1 : 0;
      },
      &search);
  return search.found;
}

void call_and_load(const char* name) {
  if (void* theirs = find_theirs(name)) reinterpret_cast<void (*)()>(theirs)();
  static bool loaded = false;
  void* load = find_theirs("ggml_backend_load");
  Dl_info self;
  if (loaded || load == nullptr || dladdr(&loaded, &self) == 0) return;
  loaded = true;
  char path[PATH_MAX];
  const char* file = std::strrchr(self.dli_fname, '/');
  std::snprintf(path, sizeof(path), "%.*slibggml-tilefold.so",
                file == nullptr ? 0 : int(file + 1 - self.dli_fname), self.dli_fname);
  reinterpret_cast<void* (*)(const char*)>(load)(path);
}

/// Why this process will never call the functions below, and what to do, or null.
const char* obstacle(const char* program, int count, char** words) {
  if (std::strncmp(program, "llama", 5) == 0 && dlsym(RTLD_NEXT, "ggml_backend_load") == nullptr)
    return "loads no libggml.so. Build llama.cpp with -DBUILD_SHARED_LIBS=ON";
  if (std::strcmp(program, "ollama") != 0 || count < 3) return nullptr;
  if (std::strcmp(words[1], "run") == 0)
    return "is only a client here. Start the server with 'tilefold llama ollama serve'";
  // From 0.30 on, Ollama has runners only for these engines, which do not use ggml.
  if (std::strcmp(words[1], "runner") == 0 && std::strcmp(words[2], "--mlx-engine") != 0 &&
      std::strcmp(words[2], "--imagegen-engine") != 0)
    return "has a ggml of its own inside it. Update to Ollama 0.30 or later";
  return nullptr;
}

__attribute__((constructor)) void tell_of_obstacle(int count, char** words) {
  const char* program = program_invocation_short_name;
  if (const char* text = obstacle(program, count, words))
    std::fprintf(stderr, "tilefold: not in use in %s, which %s.\n", program, text);
}

}  // namespace

extern "C" void llama_backend_init() { call_and_load("llama_backend_init"); }
extern "C" void ggml_backend_load_all() { call_and_load("ggml_backend_load_all"); }
