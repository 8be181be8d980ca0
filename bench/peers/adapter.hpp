// Turns a C++ class into a plug-in. The class has a constructor, `prepare`, `run` and `read_row`
// that follow interface.h, and declines a problem by throwing.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string_view>

#include "interface.h"

namespace tilefold::peers {

using Tensor = TilefoldPeerTensor;

inline bool has_format(const Tensor& tensor, std::string_view format) {
  return tensor.format == format;
}

inline void decline_unless(bool condition) {
  if (!condition) throw std::runtime_error("declined");
}

/// Gives a peer's weights the pages that Tilefold's have. Call it before they are first written.
inline void ask_for_huge_pages(void* memory, std::size_t bytes) {
  constexpr std::size_t page = 4096;
  const std::size_t offset = reinterpret_cast<std::uintptr_t>(memory) % page;
  madvise(static_cast<std::byte*>(memory) - offset, bytes + offset, MADV_HUGEPAGE);
}

template <typename Adapter>
const TilefoldPeer* describe(const char* name) {
  static const TilefoldPeer peer = {
      tilefold_peer_version,
      name,
      [](const Tensor* weights, const Tensor* down) -> void* {
        try {
          return new Adapter(*weights, down);
        } catch (const std::exception&) {
          return nullptr;
        }
      },
      [](void* handle) { delete static_cast<Adapter*>(handle); },
      [](void* handle, const Tensor* a, std::int64_t top_k, int threads) -> const char* {
        try {
          return static_cast<Adapter*>(handle)->prepare(*a, top_k, threads).c_str();
        } catch (const std::exception&) {
          return nullptr;
        }
      },
      [](void* handle, const std::int32_t* ids) { static_cast<Adapter*>(handle)->run(ids); },
      [](void* handle, std::int64_t row, float* out) {
        static_cast<Adapter*>(handle)->read_row(row, out);
      }};
  return &peer;
}

}  // namespace tilefold::peers
