// The kernel for many rows. TMA loads, their pipeline and the wgmma loop are CUTLASS's collective
// main loop, driven as its ping-pong kernel drives it: one warp loads, and two warp groups take
// tiles in turn, so that one multiplies while the other runs the epilogue.
//
// Dense and grouped products are one kernel. All groups lie in one array of rows and all matrices
// in another, so a tile is only a pair of offsets into two fixed tensor maps.
#include <cuda.h>

// CUTLASS 4.3 calls this directly, and a program linked to the driver cannot start without one.
#define cuDriverGetVersion(version) CUresult(cudaDriverGetVersion(version))

#include <cutlass/arch/reg_reconfig.h>
#include <cutlass/gemm/collective/collective_builder.hpp>

#include "cuda/hopper/status.hpp"
#include "cuda/kernels/wide_product.hpp"

namespace tilefold::detail::gpu {
namespace {

using Sums = WideProduct::Sums;
using ClusterShape = cute::Shape<cute::_1, cute::Int<WideProduct::cluster>, cute::_1>;

constexpr int team_size = cutlass::NumThreadsPerWarpGroup;
constexpr int consumers = 2;
constexpr int block_size = (1 + consumers) * team_size;
constexpr int stages = 5;
constexpr int stage_row_bytes = 128;
/// Each thread starts with 168 registers, and the consumers take those that the producer gives up.
constexpr int producer_registers = 56;
constexpr int consumer_registers = 224;
static_assert(producer_registers + consumers * consumer_registers == (1 + consumers) * 168);
static_assert(team_size == Product::tile_threads && team_size == Sums::width);

/// Both operands run along K, which CUTLASS calls row-major for A and column-major for B.
template <typename Element, typename Sum, int Alignment = row_alignment / sizeof(Element)>
using MainLoop = typename cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element, cutlass::layout::RowMajor,
    Alignment, Element, cutlass::layout::ColumnMajor, Alignment, Sum,
    cute::Shape<cute::Int<Sums::height>, cute::Int<Sums::width>,
                cute::Int<stage_row_bytes / sizeof(Element)>>,
    ClusterShape, cutlass::gemm::collective::StageCount<stages>,
    cutlass::gemm::KernelTmaWarpSpecializedPingpong>::CollectiveOp;

struct Int8Loop : MainLoop<std::int8_t, std::int32_t> {};
struct Bfloat16Loop : MainLoop<cutlass::bfloat16_t, float> {};

/// Passes the tensor cores, and then the tile of sums, from one consumer to the other.
using Baton = cutlass::OrderedSequenceBarrier<2, consumers>;

template <typename Loop>
struct Storage {
  typename Loop::TensorStorage operands;
  Sums sums;
  alignas(16) typename Loop::PipelineStorage pipeline;
  alignas(16) Baton::SharedStorage baton;
};

/// CUTLASS 4.2 does not tell the compiler that its barriers order memory, and those that guard the
/// tile of sums must.
template <typename Barrier>
__device__ __forceinline__ void ordering(const Barrier& barrier) {
  asm volatile("" ::: "memory");
  barrier();
  asm volatile("" ::: "memory");
}

/// A consumer's warp group.
struct Team {
  int number;
  int thread;

  template <typename Phase>
  __device__ __forceinline__ void each(const Phase& phase) const {
    ordering([&] { cutlass::arch::NamedBarrier::sync(team_size, std::uint32_t(number)); });
    phase(thread);
  }
};

/// The turns of this block's cluster.
struct Turns {
  Index tile_count;
  Index first;
  Index end;
  Index step;
  int rank;
  int k_tiles;
};

template <typename Loop>
__device__ __forceinline__ void produce(const WideProduct& job, const typename Loop::Params& params,
                                        const Turns& turns,
                                        typename Loop::MainloopPipeline& pipeline,
                                        Storage<Loop>& storage) {
  using namespace cute;
  Loop loop;
  const auto shape = make_shape(int(job.product.a.count), int(job.b.count),
                                int(job.product.w.values.shape.columns), 1);
  const auto whole = loop.load_init(shape, params);  // each is (row, k, tile, k tile, batch)
  auto state = cutlass::make_producer_start_state<typename Loop::MainloopPipeline>();
  for (Index turn = turns.first; turn < turns.end; turn += turns.step) {
    const WideProduct::Place at = job.place(turn, turns.tile_count, turns.rank);
    const auto from_row = [](const auto& tiles, Index row) {
      return domain_offset(make_coord(int(row), _0{}, _0{}, _0{}, _0{}), tiles);
    };
    const auto tiles = cute::make_tuple(from_row(get<0>(whole), job.a_row(at)),
                                        from_row(get<1>(whole), job.b_row(at)));
    loop.load(params, pipeline, state, tiles, make_coord(0, 0, _, 0),
              make_coord_iterator(turns.k_tiles), turns.k_tiles, cutlass::canonical_lane_idx(),
              turns.rank, storage.operands);
    state.advance(turns.k_tiles);
  }
  loop.load_tail(pipeline, state);  // the other block may still signal this one
}

template <typename Loop>
__device__ __forceinline__ void consume(const WideProduct& job, const typename Loop::Params& params,
                                        const Turns& turns, const Team& team,
                                        typename Loop::MainloopPipeline& pipeline, Baton& baton,
                                        Storage<Loop>& storage) {
  using namespace cute;
  Loop loop;
  typename Loop::TiledMma mma;
  const auto tile_shape = take<0, 2>(typename Loop::TileShape{});
  const auto places = mma.get_slice(team.thread).partition_C(make_identity_tensor(tile_shape));
  typename Loop::PipelineState state;
  state.advance(team.number * turns.k_tiles);
  for (Index turn = turns.first + team.number * turns.step; turn < turns.end;
       turn += consumers * turns.step) {
    const WideProduct::Place at = job.place(turn, turns.tile_count, turns.rank);
    const Factors factors = job.product.factors(team.thread, at.tile, at.first_column);
    const WideProduct::Share share = job.share(team.thread, at);
    auto sums = partition_fragment_C(mma, tile_shape);
    baton.wait();
    loop.mma(pipeline, state, sums, turns.k_tiles, team.thread, storage.operands, params);
    baton.arrive();
    loop.mma_tail(pipeline, state, turns.k_tiles);
    state.advance(consumers * turns.k_tiles);

    ordering([&] { baton.wait(); });
    TILEFOLD_UNROLLED
    for (int i = 0; i < size(sums); i += 2) {  // each pair is two neighbours in a row
      const auto pair = Pack<typename Loop::ElementAccumulator, 2>{{sums(i), sums(i + 1)}};
      store(&storage.sums.at(get<0>(places(i)), get<1>(places(i))), pair);
    }
    storage.sums.put_factors(team.thread, factors);
    job.complete<typename Loop::ElementAccumulator>(team, at, storage.sums,
                                                    [&](int) { return share; });
    ordering([&] { baton.arrive(); });
  }
}

template <typename Loop>
__global__ void __launch_bounds__(block_size, 1)
    wide_product(const __grid_constant__ typename Loop::Params params,
                 const __grid_constant__ WideProduct job) {
  using Pipeline = typename Loop::MainloopPipeline;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& storage = *reinterpret_cast<Storage<Loop>*>(memory);
  const Team team{cutlass::canonical_warp_group_idx() - 1, int(threadIdx.x) % team_size};
  const bool loads = cutlass::canonical_warp_idx_sync() == 0;
  if (loads && cute::elect_one_sync()) Loop::prefetch_tma_descriptors(params);

  typename Pipeline::Params roles;
  if (loads) roles.role = Pipeline::ThreadCategory::Producer;
  if (team.number >= 0) roles.role = Pipeline::ThreadCategory::Consumer;
  roles.is_leader = team.thread == 0;
  roles.num_consumers = team_size;  // only one of the two reads each stage
  roles.num_producers = Loop::NumProducerThreadEvents;
  roles.transaction_bytes = params.tma_transaction_bytes;
  Pipeline pipeline(storage.pipeline, roles, ClusterShape{});
  Baton baton(storage.baton, {std::uint32_t(team.number), team_size});
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();  // every barrier of the cluster is now initialized

  const Index tile_count = job.product.tiles.count();
  const Turns turns{tile_count,
                    blockIdx.x,
                    tile_count * job.cluster_columns(),
                    gridDim.x,
                    int(cute::block_rank_in_cluster()),
                    int(divide_up(job.product.w.values.shape.columns,
                                  cute::size<2>(typename Loop::TileShape{})))};
  if (team.number < 0) {
    cutlass::arch::warpgroup_reg_dealloc<producer_registers>();
    if (loads) produce<Loop>(job, params, turns, pipeline, storage);
  } else {
    cutlass::arch::warpgroup_reg_alloc<consumer_registers>();
    consume<Loop>(job, params, turns, team, pipeline, baton, storage);
  }
}

/// The clusters that the current device runs at once, which odd-sized groups of multiprocessors
/// can make fewer than half of them.
template <typename Loop>
int resident_clusters(cudaLaunchConfig_t config) {
  thread_local int known_device = -1;
  thread_local int clusters = 0;
  int device = 0;
  require_success(cudaGetDevice(&device), "find the current device");
  if (device == known_device) return clusters;
  require_success(
      cudaFuncSetAttribute(wide_product<Loop>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                           int(config.dynamicSmemBytes)),
      "reserve shared memory");
  config.stream = nullptr;
  require_success(cudaOccupancyMaxActiveClusters(&clusters, wide_product<Loop>, &config),
                  "count the clusters");
  known_device = device;
  return clusters;
}

/// If the driver refuses a tensor map, CUTLASS prints why and carries on with an empty one.
void require_encoded(const cute::TmaDescriptor& map) {
  const cute::TmaDescriptor empty{};
  if (std::memcmp(&map, &empty, sizeof map) != 0) return;
  throw cuda::DeviceError("CUDA failed to encode a tensor map");
}

template <typename Loop>
void launch_with(const WideProduct& job, cuda::Stream stream) {
  using Element = typename Loop::ElementA;
  static_assert(sizeof(Storage<Loop>) <=
                cutlass::gemm::collective::detail::sm90_smem_capacity_bytes);
  const Rows& a = job.product.a;
  const auto stride = [](const Rows& rows) {
    return cute::make_stride(rows.pitch / Index{sizeof(Element)}, cute::_1{}, Index{0});
  };
  const typename Loop::Arguments arguments{static_cast<const Element*>(a.data), stride(a),
                                           static_cast<const Element*>(job.b.data), stride(job.b)};
  const auto shape =
      cute::make_shape(int(a.count), int(job.b.count), int(job.product.w.values.shape.columns), 1);

  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {1, WideProduct::cluster, 1};
  cudaLaunchConfig_t config{
      dim3(1, WideProduct::cluster), dim3(block_size), sizeof(Storage<Loop>), stream, &cluster, 1};
  // This also makes the device's context current, which encoding a tensor map needs.
  const Index clusters = resident_clusters<Loop>(config);
  config.gridDim.x = std::min(clusters, job.product.tiles.max_count * job.cluster_columns());
  const auto params = Loop::to_underlying_arguments(shape, arguments, nullptr);
  require_encoded(*params.tma_load_a.get_tma_descriptor());
  require_encoded(*params.tma_load_b.get_tma_descriptor());
  require_success(cudaLaunchKernelEx(&config, wide_product<Loop>, params, job), "launch a product");
}

}  // namespace

void launch(const WideProduct& kernel, cuda::Stream stream) {
  if (kernel.integers) return launch_with<Int8Loop>(kernel, stream);
  launch_with<Bfloat16Loop>(kernel, stream);
}

}  // namespace tilefold::detail::gpu
