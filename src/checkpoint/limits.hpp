// What the readers accept, far above any real model. docs/checkpoints.md states the same.
#pragma once

#include <cstdint>

namespace tilefold::detail::limits {

/// Of a safetensors or GGUF header, and of a JSON file.
inline constexpr std::int64_t header_bytes = 100'000'000;
/// Of JSON objects and arrays, and of GGUF arrays.
inline constexpr std::int64_t nesting = 64;
inline constexpr std::int64_t json_values = 4'000'000;
inline constexpr std::int64_t gguf_keys = 65'536;
inline constexpr std::int64_t gguf_key_bytes = 65'535;
inline constexpr std::int64_t tensors = 1'000'000;
inline constexpr std::int64_t files = 10'000;
inline constexpr std::int64_t name_bytes = 1024;
inline constexpr std::int64_t rank = 16;
/// Of a tensor, counting an empty dimension as 1.
inline constexpr std::int64_t elements = std::int64_t{1} << 48;

}  // namespace tilefold::detail::limits
