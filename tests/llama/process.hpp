// What llama_logits can tell of its own process: its allocations, and its threads.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

namespace process {

/// Those of every thread and library.
inline std::atomic<long> allocations = 0;

/// The value of a key in the file `status` of a folder under /proc.
inline std::string status(const std::filesystem::path& folder, const std::string& key) {
  std::ifstream file(folder / "status");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key + ":")) return line.substr(key.size() + 2);
  }
  return "";
}

/// Writes a line for each thread but the caller, once they all sleep or the patience has run out.
inline void list_threads(std::chrono::milliseconds patience) {
  std::vector<std::filesystem::path> others;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    if (task.path().filename() != std::to_string(gettid())) others.push_back(task.path());
  }
  const auto sleeps = [](const auto& task) { return status(task, "State").starts_with('S'); };
  const auto limit = std::chrono::steady_clock::now() + patience;
  while (!std::ranges::all_of(others, sleeps) && std::chrono::steady_clock::now() < limit)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  for (const auto& task : others) {
    std::fprintf(
        stderr, "thread: on %s, policy %d, %s\n", status(task, "Cpus_allowed_list").c_str(),
        sched_getscheduler(std::stoi(task.filename())), sleeps(task) ? "asleep" : "polling");
  }
}

}  // namespace process

// `new` and `new` with an alignment call these. One file includes this header.
// NOLINTBEGIN(misc-definitions-in-headers)
extern "C" {

void* __libc_malloc(std::size_t size);
void* __libc_memalign(std::size_t alignment, std::size_t size);

void* malloc(std::size_t size) noexcept { return ++process::allocations, __libc_malloc(size); }

void* aligned_alloc(std::size_t alignment, std::size_t size) noexcept {
  return ++process::allocations, __libc_memalign(alignment, size);
}
}
// NOLINTEND(misc-definitions-in-headers)
