#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "support/arithmetic.hpp"

namespace tilefold::detail {

/// Carves a workspace into arrays, each on its own cache lines. An Arena without memory only
/// counts, so the code that lays out a workspace also answers the query for its size.
class Arena {
 public:
  Arena() = default;
  explicit Arena(std::span<std::byte> memory)
      : base_(memory.data() + (-reinterpret_cast<std::uintptr_t>(memory.data()) % cache_line)) {}

  /// Room for `count` values, uninitialized.
  template <typename T>
  T* take(Index count) {
    static_assert(std::is_trivially_destructible_v<T>);
    T* result = base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + used_);
    used_ += round_up(count * Index{sizeof(T)}, cache_line);
    return result;
  }

  bool only_counts() const { return base_ == nullptr; }

  /// The bytes that all requests so far need, in memory of any alignment.
  Index size() const { return used_ + cache_line; }

 private:
  std::byte* base_ = nullptr;
  Index used_ = 0;
};

/// The same scratch memory once for each worker.
class WorkerMemory {
 public:
  WorkerMemory() = default;
  WorkerMemory(Arena& arena, Index workers, Index size)
      : size_(round_up(size, cache_line)), memory_(arena.take<std::byte>(workers * size_)) {}

  Arena of(Index worker) const { return Arena({memory_ + worker * size_, std::size_t(size_)}); }

 private:
  Index size_ = 0;
  std::byte* memory_ = nullptr;
};

/// The bytes that `T(arena, arguments...)` takes.
template <typename T, typename... Arguments>
Index scratch_size(const Arguments&... arguments) {
  Arena counter;
  [[maybe_unused]] const T counted(counter, arguments...);
  return counter.size();
}

}  // namespace tilefold::detail
