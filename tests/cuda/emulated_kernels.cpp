#include <array>
#include <climits>
#include <typeinfo>
#include <vector>

#include "cuda/kernels/kernel.hpp"
#include "cuda/kernels/wide_product.hpp"
#include "tests/cuda/emulator.hpp"
#include "tests/support/guarded.hpp"

namespace tilefold::detail::gpu {
namespace {

using test::require;

/// Item `i` of `count`, forwards or backwards. A result that depends on which shows a race.
Index in_order(Index i, Index count, bool backwards) { return backwards ? count - 1 - i : i; }

bool toss() {
  static std::uint32_t state = 1;
  state = state * 1664525 + 1013904223;
  return (state & sign_bit) != 0;
}

template <int Threads>
struct HostBlock {
  /// No kernel reads a sum in the phase that adds to it, so the operands are kept until then.
  class Mma {
   public:
    void add(int thread, const Fragments& fragments) { issued_[thread].push_back(fragments); }

    std::int32_t sum(int thread, int item) const {
      const auto* warp = &issued_[thread / warp_size * warp_size];
      const int lane = thread % warp_size;
      require(warp[lane].size() == warp[0].size(), "a divergent mma");
      const int row = lane / 4 + item / 2 * 8;
      const int column = lane % 4 * 2 + item % 2;
      std::int32_t total = 0;
      for (int k = 0; k < 32; k += 4) {
        const auto& a = warp[row % 8 * 4 + k % 16 / 4];
        const auto& b = warp[column * 4 + k % 16 / 4];
        for (std::size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
          total = dot4(a[i].a[row / 8 + k / 16 * 2], b[i].b[k / 16], total);
        }
      }
      return total;
    }

   private:
    std::array<std::vector<Fragments>, Threads> issued_;
  };

  Index index = 0;

  template <typename Phase>
  void each(const Phase& phase) {
    const bool backwards = toss();
    for (int i = 0; i < Threads; ++i) phase(int(in_order(i, Threads, backwards)));
  }

  template <typename Phase>
  std::uint32_t max(const Phase& phase) {
    std::uint32_t result = 0;
    each([&](int thread) { result = std::max<std::uint32_t>(result, phase(thread)); });
    return result;
  }
};

template <typename Shared>
Shared poisoned() {
  Shared shared;
  std::memset(static_cast<void*>(&shared), int(test::poison), sizeof shared);
  return shared;
}

template <typename Body>
void run_grid(const Body& body) {
  const bool backwards = toss();
  for (Index i = 0; i < body.blocks(); ++i) {
    auto shared = poisoned<typename Body::Shared>();
    HostBlock<Body::threads> block{in_order(i, body.blocks(), backwards)};
    body(block, shared);
  }
}

/// What cuTensorMapEncodeTiled demands.
void check_tensor_map(const Rows& rows, Index row_bytes) {
  require(rows.data != nullptr && is_aligned(rows.data, 16), "a misaligned tensor map");
  require(rows.pitch % 16 == 0 && rows.pitch >= row_bytes && rows.pitch < Index{1} << 40,
          "a tensor map with a bad stride");
  require(row_bytes > 0 && rows.count > 0 && rows.count <= INT_MAX, "a tensor map of a bad size");
}

std::uint32_t plain_sum(const WideProduct& job, Index a_row, Index b_row) {
  const Rows& a = job.product.a;
  require(0 <= a_row && a_row < a.count && 0 <= b_row && b_row < job.b.count, "a row out of range");
  const Index k = job.product.w.values.shape.columns;
  const auto* x = static_cast<const std::int8_t*>(a.data) + a_row * a.pitch;
  const auto* y = static_cast<const std::int8_t*>(job.b.data) + b_row * job.b.pitch;
  if (job.integers) {
    std::int32_t sum = test::emulator().faulty ? 1 : 0;
    for (Index i = 0; i < k; ++i) sum += x[i] * y[i];
    return sum;
  }
  float sum = 0;
  for (Index i = 0; i < 2 * k; i += 2) {
    sum += from_bfloat16(load<std::uint16_t>(x + i)) * from_bfloat16(load<std::uint16_t>(y + i));
  }
  return bits_of(sum);
}

/// Sums that the kernel must drop are left poisoned.
void run_tile(const WideProduct& job, const WideProduct::Place& at) {
  using Sums = WideProduct::Sums;
  auto sums = poisoned<Sums>();
  const Index columns = std::min<Index>(Sums::width, job.product.w.n - at.first_column);
  require(at.tile.rows * job.product.planes <= Sums::height, "too high a tile");
  for (Index row = 0; row < at.tile.rows * job.product.planes; ++row) {
    for (Index column = 0; column < columns; ++column) {
      sums.at(int(row), int(column)) = plain_sum(job, job.a_row(at) + row, job.b_row(at) + column);
    }
  }
  HostBlock<Product::tile_threads> team;
  team.each([&](int thread) {
    sums.put_factors(thread, job.product.factors(thread, at.tile, at.first_column));
  });
  const auto share = [&](int thread) { return job.share(thread, at); };
  if (job.integers) return job.complete<std::int32_t>(team, at, sums, share);
  job.complete<float>(team, at, sums, share);
}

void run_grid(const WideProduct& job) {
  const Index row_bytes = job.product.w.values.shape.columns * (job.integers ? 1 : 2);
  check_tensor_map(job.product.a, row_bytes);
  check_tensor_map(job.b, row_bytes);
  require(job.product.gather == nullptr, "rows that TMA would have to gather");
  require(job.product.tiles.max_count * job.cluster_columns() > 0, "an empty grid");
  const Index tile_count = job.product.tiles.count();
  require(tile_count <= job.product.tiles.max_count, "more tiles than there is room for");
  for (Index turn = 0; turn < tile_count * job.cluster_columns(); ++turn) {
    for (int rank = 0; rank < WideProduct::cluster; ++rank) {
      run_tile(job, job.place(turn, tile_count, rank));
    }
  }
}

template <typename Body>
void launch_on_host(const Body& body, cuda::Stream stream) {
  ++test::emulator().launches[typeid(Body).name()];
  test::submit([body] { run_grid(body); }, stream);
}

}  // namespace

void launch(const Kernel& kernel, cuda::Stream stream) {
  std::visit([stream](const auto& body) { launch_on_host(body, stream); }, kernel);
}

void launch(const WideProduct& kernel, cuda::Stream stream) {
  test::emulator().unrolled_epilogues += kernel.unrolled ? 1 : 0;
  launch_on_host(kernel, stream);
}

}  // namespace tilefold::detail::gpu
