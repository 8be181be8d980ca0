#include "tests/ops/amx_model.hpp"

#include <cstdio>
#include <cstdlib>

#include "cpu/tile/target.hpp"

#define TILEFOLD_ISA amx_model
#define TILEFOLD_LANES 4

#include "cpu/tile/portable/primitives.hpp"
// These build on the primitives.
#include "cpu/tile/amx/tile.hpp"

namespace tilefold::detail::amx_model {
namespace {

thread_local AmxConfig config;
thread_local std::uint8_t registers[8][16][64];

/// Where the processor would raise an exception.
void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "AMX fault: %s\n", what);
  std::abort();
}

void use(int number) {
  require(test::AmxModel::grants && test::AmxModel::requests > 0, "no permission");
  require(config.palette == 1 && config.rows[number] > 0, "a register is not configured");
}

/// After the operations in Intel's Software Developer's Manual, volume 2.
struct Model {
  static void load_config(const AmxConfig& wanted) {
    require(wanted.palette == 1 && wanted.reserved == AmxConfig{}.reserved, "a bad configuration");
    for (std::size_t i = 0; i < wanted.rows.size(); ++i) {
      require(wanted.rows[i] <= (i < 8 ? 16 : 0) && wanted.row_bytes[i] <= 64 &&
                  (wanted.rows[i] == 0) == (wanted.row_bytes[i] == 0),
              "a bad shape");
    }
    release();
    config = wanted;
  }

  static void store_config(AmxConfig& to) { to = config; }

  static void release() {
    config = {};
    std::memset(registers, 0, sizeof registers);
  }

  template <int To>
  static void load(const void* from, Index stride) {
    use(To);
    for (Index row = 0; row < config.rows[To]; ++row) {
      std::memcpy(registers[To][row], static_cast<const char*>(from) + row * stride,
                  config.row_bytes[To]);
    }
  }

  template <int To>
  static void stream(const void* from, Index stride) {
    load<To>(from, stride);
  }

  template <int From>
  static void store(void* to, Index stride) {
    use(From);
    for (Index row = 0; row < config.rows[From]; ++row) {
      std::memcpy(static_cast<char*>(to) + row * stride, registers[From][row],
                  config.row_bytes[From]);
    }
  }

  /// The portable instruction set stages bfloat16 as float32, so it never comes here.
  template <int Sums, int A, int W>
  static void multiply_pairs() {
    require(false, "the model has no bfloat16");
  }

  template <int Sums>
  static void zero() {
    use(Sums);
    std::memset(registers[Sums], 0, sizeof registers[Sums]);
  }

  template <int Sums, int A, int W>
  static void multiply_signed() {
    multiply<Sums, A, W, std::int8_t>();
  }

  template <int Sums, int A, int W, typename Weight = std::uint8_t>
  static void multiply() {
    static_assert(Sums != A && A != W && W != Sums);
    for (const int number : {Sums, A, W}) use(number);
    require(config.rows[Sums] == config.rows[A] && config.row_bytes[Sums] == config.row_bytes[W] &&
                config.row_bytes[A] == 4 * config.rows[W],
            "the shapes do not match");
    for (Index row = 0; row < config.rows[Sums]; ++row) {
      for (Index column = 0; column < config.row_bytes[Sums]; column += 4) {
        auto sum = read<Word>(&registers[Sums][row][column]);
        for (Index k = 0; k < config.row_bytes[A]; ++k) {
          sum += std::int8_t(registers[A][row][k]) * Weight(registers[W][k / 4][column + k % 4]);
        }
        write(&registers[Sums][row][column], sum);
      }
    }
  }
};

bool ask() {
  ++test::AmxModel::requests;
  return test::AmxModel::grants;
}

constexpr AmxTable table = make_amx<Model, IntegerDot, ShiftingExpander>(ask);

}  // namespace
}  // namespace tilefold::detail::amx_model

namespace tilefold::test {

AmxModel::AmxModel() : kernels_(*detail::find_kernels(Isa::portable)) {
  isa();  // settles the default before the model could become it
  grants = true;
  requests = 0;
  kernels_.amx = &detail::amx_model::table;
  detail::substitute_amx(&kernels_);
}

AmxModel::~AmxModel() { detail::substitute_amx(nullptr); }

}  // namespace tilefold::test
