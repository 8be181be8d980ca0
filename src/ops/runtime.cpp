// The process-wide settings.
#include <atomic>
#include <charconv>
#include <cstdlib>

#include "cpu/pool.hpp"
#include "cpu/team.hpp"
#include "support/fail.hpp"

#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || __FINITE_MATH_ONLY__
#error "Tilefold's results need IEEE arithmetic: compile it without -ffast-math and its parts"
#endif

namespace tilefold {
namespace {

using detail::fail;

constexpr int unset = -1;
std::atomic<int> chosen_isa = unset;
std::atomic<int> chosen_threads = 0;

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

Isa default_isa() {
  const std::string_view name = variable("TILEFOLD_ISA");
  if (name.empty()) return supported_isas().back();
  Isa named{};
  try {
    named = parse_isa(name);
  } catch (const Error& error) {
    fail("TILEFOLD_ISA: ", error.what());
  }
  detail::require_kernels("TILEFOLD_ISA", named);
  return named;
}

/// 0 if the environment does not say.
int default_threads() {
  const std::string_view text = variable("TILEFOLD_THREADS");
  if (text.empty()) return 0;
  int count = unset;
  const char* end = std::from_chars(text.begin(), text.end(), count).ptr;
  if (end != text.end() || count < 0 || count > max_threads) {
    fail("TILEFOLD_THREADS must be a number from 0 to ", max_threads, ", not '", text, "'");
  }
  return count;
}

}  // namespace

std::vector<Isa> supported_isas() {
  std::vector<Isa> found;
  for (const Isa each : {Isa::portable, Isa::neon, Isa::avx2, Isa::avx2_vnni, Isa::avx512,
                         Isa::avx512_vbmi, Isa::avx512_bf16, Isa::amx}) {
    if (detail::find_kernels(each) != nullptr) found.push_back(each);
  }
  return found;
}

Isa isa() {
  if (const int chosen = chosen_isa.load(); chosen != unset) return Isa(chosen);
  static const Isa usual = default_isa();
  return usual;
}

void set_isa(Isa isa) {
  detail::require_kernels("set_isa", isa);
  chosen_isa = int(isa);
}

int threads() {
  if (const int chosen = chosen_threads.load(); chosen > 0) return chosen;
  static const int usual = default_threads();
  return usual > 0 ? usual : detail::openmp_threads();
}

void set_threads(int count) {
  if (count < 0 || count > max_threads) {
    fail("set_threads: the count must be from 0 to ", max_threads, ", not ", count);
  }
  chosen_threads = count;
}

}  // namespace tilefold
