#include "host.hpp"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>

namespace tilefold::ggml {
namespace {

template <typename Function>
void bind(Function*& pointer, const char* name, void* address) {
  if (address == nullptr) {
    throw std::runtime_error(std::string("this program's ggml lacks ") + name +
                             ". Use an unmodified llama.cpp, built with -DBUILD_SHARED_LIBS=ON");
  }
  pointer = reinterpret_cast<Function*>(address);
}

/// The handle is never closed. It is null, which is RTLD_DEFAULT, if the address is in no library.
void* library_of(const void* address) {
  Dl_info place{};
  dladdr(address, &place);
  return dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
}

void check_version(bool too_old, bool too_new) {
  const std::string found = std::string("this program has ggml ") + ggml_version();
  if (too_old) throw std::runtime_error(found + ", which is too old. Update llama.cpp");
  if (too_new) throw std::runtime_error(found + ", which is too new. Update Tilefold");
}

}  // namespace

void bind_host(const void* caller) {
  void* library = library_of(caller);
  bind(ggml_version, "ggml_version", dlsym(library, "ggml_version"));
  char* rest = nullptr;
  long version = 100 * std::strtol(ggml_version(), &rest, 10);
  if (*rest == '.') version += std::strtol(rest + 1, nullptr, 10);
  check_version(version < oldest_version, newest_version < version);

#define TILEFOLD_BIND(result, name, ...) bind(name, #name, dlsym(library, #name));
  TILEFOLD_GGML_FUNCTIONS(TILEFOLD_BIND)
#undef TILEFOLD_BIND

  if (cpu_device() == nullptr)
    throw std::runtime_error("ggml has no CPU back end yet. Call ggml_backend_load_all first");
  ggml_backend_reg* cpu = ggml_backend_dev_backend_reg(cpu_device());
  check_version(cpu->api_version < oldest_api, newest_api < cpu->api_version);
#define TILEFOLD_BIND(result, name, ...) \
  bind(name, #name, ggml_backend_reg_get_proc_address(cpu, #name));
  TILEFOLD_GGML_CPU_FUNCTIONS(TILEFOLD_BIND)
#undef TILEFOLD_BIND
  ggml_graph_plan =
      reinterpret_cast<decltype(ggml_graph_plan)>(find_in_cpu_library("ggml_graph_plan"));
}

ggml_backend_device* cpu_device() { return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU); }

void* find_in_cpu_library(const char* name) {
  static void* const library = library_of(reinterpret_cast<void*>(ggml_threadpool_new));
  return dlsym(library, name);
}

Arena make_arena(std::size_t bytes) {
  Arena arena(ggml_init({bytes, nullptr, false}), ggml_free);
  if (!arena) throw std::bad_alloc();
  return arena;
}

Threadpool make_threadpool(int threads) {
  ggml_threadpool_params parameters{};
  ggml_threadpool_params_init(&parameters, threads);
  return {ggml_threadpool_new(&parameters), ggml_threadpool_free};
}

void tell(const char* text) noexcept { std::fprintf(stderr, "tilefold: %s\n", text); }

}  // namespace tilefold::ggml
