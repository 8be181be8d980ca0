#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <list>
#include <optional>
#include <utility>
#include <vector>

#include "tests/cuda/emulator.hpp"
#include "tests/cuda/platform.hpp"
#include "tests/support/guarded.hpp"

namespace tilefold {
namespace {

using detail::Index;

struct Allocation {
  test::Guarded memory;
  int device;
  bool of_graph;
};

struct State {
  std::map<const std::byte*, Allocation> allocations;
  Index allocated = 0;
  std::list<cuda::Status> statuses;
  std::optional<std::vector<std::function<void()>>> graph;
  /// Memory that the graph being captured will own.
  std::vector<std::shared_ptr<void>> graph_memory;
};

/// Never destroyed, since weights may outlive everything else.
State& state() {
  static auto* const instance = new State;
  return *instance;
}

void protect(const Allocation& allocation, int access) {
  const std::span<std::byte> bytes = allocation.memory.bytes();
  const std::size_t offset = reinterpret_cast<std::uintptr_t>(bytes.data()) % getpagesize();
  test::require(mprotect(bytes.data() - offset, bytes.size() + offset, access) == 0, "mprotect");
}

}  // namespace

namespace test {

Emulator& emulator() {
  static Emulator instance;
  return instance;
}

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "The emulated GPU faulted: %s\n", what);
  std::abort();
}

void submit(const std::function<void()>& kernel, cuda::Stream stream) {
  if (state().graph) {
    require(stream == test_stream(), "work that escapes the capture");
    return state().graph->push_back(kernel);
  }
  for (const auto& entry : state().allocations) protect(entry.second, PROT_READ | PROT_WRITE);
  kernel();
  for (const auto& entry : state().allocations) protect(entry.second, PROT_NONE);
}

std::string missing_gpu() { return {}; }

cuda::Stream test_stream() { return reinterpret_cast<cuda::Stream>(&state()); }

std::function<void()> capture(const std::function<void()>& work) {
  state().graph.emplace();
  try {
    work();
  } catch (...) {
    state().graph.reset();
    throw;
  }
  return [kernels = *std::exchange(state().graph, {}),
          memory = std::exchange(state().graph_memory, {})] {
    for (const auto& kernel : kernels) submit(kernel, test_stream());
  };
}

}  // namespace test

namespace detail::gpu {

int current_device(std::string& why_none) {
  why_none = "the emulator is switched off";
  return test::emulator().present ? test::emulator().device.ordinal : -1;
}

Device describe_device(int /*ordinal*/) { return test::emulator().device; }

Index free_memory() {
  return std::max<Index>(test::emulator().device.memory - state().allocated, 0);
}

void* allocate_in_order(Index bytes, cuda::Stream stream) {
  test::require(!state().graph || is_capturing(stream), "an allocation that escapes the capture");
  if (bytes > free_memory()) return nullptr;
  const Allocation allocation{test::Guarded(round_up(bytes, 16)), test::emulator().device.ordinal,
                              state().graph.has_value()};
  protect(allocation, PROT_NONE);
  const std::span<std::byte> memory = allocation.memory.bytes();
  state().allocations.emplace(memory.data(), allocation);
  state().allocated += std::ssize(memory);
  return memory.data();
}

void* allocate(Index bytes) { return allocate_in_order(bytes, nullptr); }

void release(void* memory) noexcept {
  const auto node = state().allocations.extract(static_cast<std::byte*>(memory));
  test::require(!node.empty(), "a release of unknown memory");
  protect(node.mapped(), PROT_READ | PROT_WRITE);
  state().allocated -= std::ssize(node.mapped().memory.bytes());
}

void release_in_order(void* memory, cuda::Stream stream) noexcept {
  std::shared_ptr<void> owner(memory, release);
  if (is_capturing(stream)) state().graph_memory.push_back(std::move(owner));
}

void release_kept_memory() { test::require(!state().graph, "a release during capture"); }

cuda::Status* allocate_status() { return &state().statuses.emplace_back(cuda::Status::ok); }

void wait(cuda::Stream /*stream*/) { test::require(!state().graph, "a wait during capture"); }

void copy(void* to, const void* from, Index bytes, cuda::Stream stream) {
  test::require(!state().graph, "a wait during capture");
  if (bytes > 0) test::submit([=] { std::memcpy(to, from, bytes); }, stream);
}

Residence residence(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  auto found = state().allocations.upper_bound(byte);
  if (found != state().allocations.begin()) {
    const auto& [memory, device, of_graph] = (--found)->second;
    if (!of_graph && std::less()(byte, std::to_address(memory.bytes().end()))) {
      return device == test::emulator().device.ordinal ? Residence::accessible
                                                       : Residence::other_device;
    }
  }
  return test::emulator().shares_host_memory ? Residence::accessible : Residence::host;
}

bool is_capturing(cuda::Stream stream) { return state().graph && stream == test::test_stream(); }

}  // namespace detail::gpu
}  // namespace tilefold
