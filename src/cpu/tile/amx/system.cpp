#include "cpu/tile/amx/system.hpp"

#ifdef __linux__

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>

namespace tilefold::detail {
namespace {

// The numbers of the two parts of the state, among those that XSAVE knows.
constexpr unsigned tile_config = 17;
constexpr unsigned tile_data = 18;

enum class Answer : std::uint8_t { none, granted, denied };

/// Asking twice does no harm, so there is no lock that a fork could catch held.
std::atomic<Answer> answer = Answer::none;

}  // namespace

bool has_amx() {
  constexpr unsigned bfloat16_tile_and_int8 = 1U << 22 | 1U << 24 | 1U << 25;
  constexpr unsigned state = 1U << tile_config | 1U << tile_data;
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  if (__get_cpuid(1, &eax, &ebx, &ecx, &edx) == 0 || (ecx & bit_OSXSAVE) == 0) return false;
  if (__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) == 0) return false;
  if ((edx & bfloat16_tile_and_int8) != bfloat16_tile_and_int8) return false;
  asm volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
  return (eax & state) == state;
}

bool is_amx_permitted() {
  // ARCH_REQ_XCOMP_PERM, which the headers before Linux 5.16 lack.
  constexpr long request_permission = 0x1023;
  if (answer == Answer::none) {
    const bool granted = syscall(SYS_arch_prctl, request_permission, long{tile_data}) == 0;
    answer = granted ? Answer::granted : Answer::denied;
  }
  return answer == Answer::granted;
}

}  // namespace tilefold::detail

#else

bool tilefold::detail::has_amx() { return false; }
bool tilefold::detail::is_amx_permitted() { return false; }

#endif
