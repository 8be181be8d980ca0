// Under mpirun: each rank drives the emitted all-to-all kernel between real collective calls, as
// its manifest says to, and compares the result with that of the MPI operator.
#include <mpi.h>

#include "tests/ascend/compiled/loaded.hpp"
#include "tests/support/data.hpp"
#include "tilefold/distributed.hpp"

namespace tilefold::ascend::detail {
namespace {

std::string bytes_at(const void* first, Index count) {
  return {static_cast<const char*>(first), std::size_t(count)};
}

void expect_the_operators_result(const Chip& chip, Format format, Index depth) {
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  ASSERT_GE(ranks, 3) << "run this under mpirun";
  const MatmulShape shape{format, 85, 100, ranks * depth};
  const auto [unused, m, n, k] = shape;
  test::Random random(rank);
  const auto operand = [&](const Shape& sizes, float scale) {
    std::vector<float> values(sizes.rows * sizes.columns);
    for (float& value : values) value = scale * float(random.between(-1000, 1000)) / 1000;
    return quantize(View(values.data(), sizes), format);
  };
  const Tensor x = operand({ranks * m, depth}, 1);
  const Tensor w = operand({n, k}, 0.05F);
  Tensor expected(Format::bfloat16, {m, n});
  distributed::all_to_all_matmul(x, pack(w), expected, MPI_COMM_WORLD);

  Emitted emitted(
      chip,
      {KernelKind::all_to_all, shape, {}, {}, {{}, {}, 16, 64, 128}, {.exchange = {ranks, 6}}});
  const Manifest& manifest = emitted.manifest;
  const ExchangePlan plan = manifest.exchange.value_or(ExchangePlan());
  ASSERT_GT(plan.chunks, plan.depth);
  std::vector<std::string> arguments = emitted.contents();
  const auto argument = [&](const char* name) -> std::string& {
    return arguments[manifest.place_of(name)];
  };
  const auto size = [&](const char* name) {
    return manifest.arguments[manifest.place_of(name)].bytes();
  };
  argument("a") = bytes_at(View(x).data, size("a"));
  argument("w") = bytes_at(View(w).data, size("w"));
  for (Index i = 0; i < n * k && is_mx(format); ++i) {
    argument("w")[i % k * n + i / k] = static_cast<const char*>(View(w).data)[i];
  }
  argument("w_scales") = bytes_at(View(w).scales, size("w_scales"));
  argument("received").resize(size("received"));
  argument("a_scales").resize(size("a_scales"));
  const auto scale_bytes = static_cast<int>(size("a_scales") / ranks);
  MPI_Alltoall(View(x).scales, scale_bytes, MPI_BYTE, argument("a_scales").data(), scale_bytes,
               MPI_BYTE, MPI_COMM_WORLD);

  const HostKernel kernel(manifest, emitted.lowered);
  for (int chunk = 0; chunk < plan.chunks; ++chunk) {
    const Index first_row = chunk * plan.chunk_rows;
    std::vector<int> counts(ranks);
    std::vector<int> from(ranks);
    std::vector<int> to(ranks);
    for (int other = 0; other < ranks; ++other) {
      if (other == rank) continue;
      counts[other] = int(std::min(plan.chunk_rows, m - first_row) * depth);
      from[other] = int((other * m + first_row) * depth);
      to[other] = int((chunk % plan.depth * (ranks - 1) + other - int(other > rank)) *
                      plan.chunk_rows * depth);
    }
    MPI_Alltoallv(View(x).data, counts.data(), from.data(), MPI_BYTE, argument("received").data(),
                  counts.data(), to.data(), MPI_BYTE, MPI_COMM_WORLD);
    argument("rank") = bytes_at(&rank, sizeof rank);
    argument("chunk") = bytes_at(&chunk, sizeof chunk);
    arguments = run_on_host(kernel, chip, arguments, {Word(chunk)}).contents;
  }

  std::vector<std::string> wanted(arguments.size());
  wanted[manifest.place_of("out")] = bytes_at(View(expected).data, size("out"));
  Agreement agreement;
  agreement.add(manifest, arguments, wanted);
  EXPECT_EQ(agreement.values, m * n);
  EXPECT_EQ(is_mx(format) ? agreement.wrong : agreement.different, 0);
}

TEST(Exchange, Int8HasTheOperatorsBits) {
  expect_the_operators_result(with_cores(2), Format::int8, 201);
}

TEST(Exchange, Mxfp8IsWithinRounding) {
  expect_the_operators_result(with_cores(2, "ascend950"), Format::mxfp8_e4m3, 192);
}

}  // namespace
}  // namespace tilefold::ascend::detail

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  testing::InitGoogleTest(&argc, argv);
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
