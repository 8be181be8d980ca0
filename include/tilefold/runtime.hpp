// Where operators run: instruction set, threads and workspace. Every operator may be called from
// several threads at once, and in a child after fork.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "tilefold/tuning.hpp"

namespace tilefold {

/// The library's version, as "major.minor.patch".
std::string_view version();

enum class Isa : std::uint8_t {
  portable,
  avx2,         ///< AVX2, FMA and F16C.
  avx2_vnni,    ///< The same with AVX-VNNI.
  avx512,       ///< AVX-512 F, BW, DQ, VL and VNNI.
  avx512_bf16,  ///< The same with VBMI and BF16.
  neon,         ///< 64-bit Arm with the dot-product extension.
  /// `avx512_bf16` with AMX for many rows, and for borrowed bfloat16. The first such call asks
  /// Linux for permission, which raises the least size of the process's signal stacks. If that is
  /// denied, it does without.
  amx,
  avx512_vbmi,  ///< `avx512` with VBMI, but without BF16.
};

std::string_view to_string(Isa isa);
Isa parse_isa(std::string_view name);

/// The instruction sets that this processor runs, from the slowest to the fastest.
std::vector<Isa> supported_isas();

/// The instruction set in use: that of `set_isa`, else of TILEFOLD_ISA, else the fastest.
/// Naming one that the processor lacks is an Error.
Isa isa();
void set_isa(Isa isa);

inline constexpr int max_threads = 4096;

/// The thread count in use: that of `set_threads`, else of TILEFOLD_THREADS, else OpenMP's if the
/// host chose one, else the cores that the process may use. `set_threads(0)` restores the default.
int threads();
void set_threads(int count);

/// Lets a host engine run Tilefold's work on its own threads instead of OpenMP's.
class Executor {
 public:
  virtual ~Executor() = default;

  /// The number of tasks that can run at the same time.
  virtual int workers() const = 0;

  /// Calls `task(0)` to `task(count - 1)` and returns when all have returned. Tasks never wait for
  /// each other and never throw, so they may run in any order, even one after another.
  virtual void run(int count, const std::function<void(int)>& task) = 0;
};

/// Settings for one call. The defaults follow the process-wide settings above.
struct Context {
  /// 0 means `threads()`, or the executor's `workers()`.
  int threads = 0;
  Executor* executor = nullptr;
  std::optional<Isa> isa = {};
  /// At least `workspace_size` bytes, with any contents and alignment. When it is empty, the
  /// calling thread keeps a workspace that grows to its largest call.
  std::span<std::byte> workspace = {};
  Tuning tuning = {};
  /// Called by the workers, concurrently, after each piece of work.
  std::function<void(const TraceEvent&)> trace = {};
};

/// Frees the workspace that the calling thread keeps.
void release_workspace();

}  // namespace tilefold
