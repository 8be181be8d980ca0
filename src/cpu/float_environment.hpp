#pragma once

#include <cfenv>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace tilefold::detail {

/// Gives this thread IEEE arithmetic while it lives: rounding to nearest, subnormals kept, and no
/// traps. A host may have asked for anything else, and gets it back.
class FloatEnvironment {
 public:
  FloatEnvironment(const FloatEnvironment&) = delete;
  FloatEnvironment& operator=(const FloatEnvironment&) = delete;

#ifdef __x86_64__
  // The portable calls below also save the x87 state, which takes longer than a tiny matmul.
  FloatEnvironment() : saved_(_mm_getcsr()) {
    if (differs()) _mm_setcsr(standard);
  }
  ~FloatEnvironment() {
    if (differs()) _mm_setcsr(saved_);
  }

 private:
  static constexpr unsigned standard = 0x1f80;
  static constexpr unsigned status_flags = 0x3f;
  bool differs() const { return (saved_ & ~status_flags) != standard; }
  unsigned saved_;
#else
  FloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~FloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

/// While it lives, subnormal operands and results count as zero on x86, where each would otherwise
/// cost Intel's processors over a hundred cycles. It must lie within a FloatEnvironment.
class SubnormalsAsZero {
 public:
  SubnormalsAsZero(const SubnormalsAsZero&) = delete;
  SubnormalsAsZero& operator=(const SubnormalsAsZero&) = delete;

#ifdef __x86_64__
  explicit SubnormalsAsZero(bool is_wanted) : saved_(is_wanted ? _mm_getcsr() : 0) {
    if (is_wanted) _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | denormals_are_zero);
  }
  ~SubnormalsAsZero() {
    if (saved_ != 0) _mm_setcsr(saved_);
  }

 private:
  static constexpr unsigned denormals_are_zero = 0x40;
  unsigned saved_;
#else
  explicit SubnormalsAsZero(bool /*is_wanted*/) {}
#endif
};

}  // namespace tilefold::detail
