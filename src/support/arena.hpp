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

  /// The bytes that all requests so far need, in memory of any alignment.
  Index size() const { return used_ + cache_line; }

 private:
  std::byte* base_ = nullptr;
  Index used_ = 0;
};

}  // namespace tilefold::detail
