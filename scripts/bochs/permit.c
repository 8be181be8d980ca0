// Preloaded in the guest of scripts/emulate-avx512, whose Linux does not know that AMX is on. It
// answers the request for permission as Linux would: yes, unless the signal stack is too small.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <sys/syscall.h>

enum { tile_data = 18, signal_frame = 11 << 10 };

long answer(long number, long a, long b, long c, long d, long e, long f) __asm__("syscall");

long answer(long number, long a, long b, long c, long d, long e, long f) {
  if (number != SYS_arch_prctl || a != ARCH_REQ_XCOMP_PERM || b != tile_data) {
    long (*next)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    return next(number, a, b, c, d, e, f);
  }
  stack_t stack;
  sigaltstack(0, &stack);
  if (stack.ss_flags == SS_DISABLE || stack.ss_size >= signal_frame) return 0;
  errno = ENOSPC;
  return -1;
}
