#include <algorithm>
#include <csignal>
#include <numeric>
#include <thread>

#include "distributed/chunks.hpp"
#include "distributed/exchange.hpp"
#include "reference/matmul.hpp"
#include "tests/distributed/world.hpp"
#include "tests/support/executors.hpp"

namespace tilefold::test {
namespace {

using distributed::all_to_all_matmul;
using distributed::matmul_all_to_all;
using distributed::Pipeline;
using std::int64_t;

struct Formats {
  Format x = Format::int8;
  Format w = Format::int8;
  int64_t group = 0;
};

constexpr Formats format_pairs[] = {
    {Format::int8, Format::int8},         {Format::int8, Format::int8, 32},
    {Format::int8, Format::mxfp4},        {Format::mxfp4, Format::mxfp4},
    {Format::mxfp8_e4m3, Format::mxfp4},  {Format::mxfp8_e5m2, Format::mxfp8_e4m3},
    {Format::bfloat16, Format::bfloat16}, {Format::bfloat16, Format::mxfp4},
    {Format::float16, Format::float16},   {Format::float32, Format::int8}};

/// With 11 rows: the plan's, serial, a short last chunk, a ring that wraps, and more chunks than
/// rows.
constexpr Pipeline pipelines[] = {{}, {1}, {3}, {6, 1}, {11, 2}, {1000, 4}, {2, INT64_MAX}};

/// The `x` of every rank, and this rank's weights.
struct Operands {
  Operands(const Formats& formats, const Shape& x_shape, const Shape& w_shape) {
    Random random(x_shape.rows * 1000 + x_shape.columns);
    for (int source = 0; source < ranks(); ++source) {
      all_x.push_back(random_tensor(random, formats.x, x_shape, Texture::mixed, formats.group));
      all_w.push_back(random_tensor(random, formats.w, w_shape));
    }
  }

  View x() const { return all_x[rank()]; }
  View w() const { return all_w[rank()]; }

  /// The A of all_to_all_matmul, from its definition.
  Tensor gathered() const {
    const int64_t rows = x().shape.rows / ranks();
    const int64_t width = x().shape.columns;
    const int64_t group = x().format != Format::int8 ? 0 : x().group > 0 ? x().group : width;
    Tensor a(x().format, {rows, ranks() * width}, group);
    for (int source = 0; source < ranks(); ++source) {
      reference::copy(all_x[source].view().rows(rank() * rows, rows),
                      a.view().columns(source * width, width));
    }
    return a;
  }

  /// The result of matmul_all_to_all, from its definition.
  Tensor scattered(Format format, const MatmulOptions& options = {}) const {
    const int64_t rows = x().shape.rows;
    const int64_t width = w().shape.rows / (is_gated(options.activation.kind) ? 2 : 1) / ranks();
    Tensor y(format, {ranks() * rows, width});
    Tensor c(format, {rows, ranks() * width});
    for (int source = 0; source < ranks(); ++source) {
      matmul(all_x[source], pack(all_w[source]), c, options);
      reference::copy(c.view().columns(rank() * width, width), y.view().rows(source * rows, rows));
    }
    return y;
  }

  std::vector<Tensor> all_x;
  std::vector<Tensor> all_w;
};

Operands gather_operands(const Formats& formats = {}, int64_t rows = 11, int64_t width = 64,
                         int64_t n = 38) {
  return {formats, {ranks() * rows, width}, {n, ranks() * width}};
}

Operands scatter_operands(const Formats& formats = {}, int64_t rows = 11, int64_t width = 6) {
  return {formats, {rows, 77}, {ranks() * width, 77}};
}

struct Call {
  Format out = Format::float32;
  Layout layout = Layout::contiguous;
  MatmulOptions options = {};
  Pipeline pipeline = {};
  Context context = {};
  MPI_Comm comm = MPI_COMM_WORLD;
};

void check_gather(const Operands& data, const Call& call) {
  const Tensor a = data.gathered();
  const PackedWeights w = pack(data.w());
  const int64_t n = w.shape().rows / (is_gated(call.options.activation.kind) ? 2 : 1);
  Tensor expected(call.out, {a.shape().rows, n});
  matmul(a, w, expected, call.options);
  const Array out(call.out, expected.shape(), 0, call.layout);
  all_to_all_matmul(Array(data.x(), call.layout), w, out, call.comm, call.options, call.pipeline,
                    call.context);
  expect_same_bits(expected, out);
}

void check_scatter(const Operands& data, const Call& call) {
  const Tensor expected = data.scattered(call.out, call.options);
  const Array out(call.out, expected.shape(), 0, call.layout);
  matmul_all_to_all(Array(data.x(), call.layout), pack(data.w()), out, call.comm, call.options,
                    call.pipeline, call.context);
  expect_same_bits(expected, out);
}

TEST(Matmuls, EqualOneProcessInEveryFormatAndPipeline) {
  for (const Formats& formats : format_pairs) {
    const Operands gather = gather_operands(formats);
    const Operands scatter = scatter_operands(formats);
    for (const Pipeline& pipeline : pipelines) {
      SCOPED_TRACE(testing::Message() << to_string(formats.x) << " by " << to_string(formats.w)
                                      << " in " << pipeline.chunks << " chunks");
      check_gather(gather, {.pipeline = pipeline});
      check_scatter(scatter, {.out = Format::bfloat16, .pipeline = pipeline});
    }
  }
}

TEST(Matmuls, TakeGgmlsTypes) {
  for (const Format x : {Format::float32, Format::int8}) {
    for (const Format w : {Format::q8_0, Format::q4_1, Format::q6_k}) {
      check_gather(gather_operands({x, w}, 5, 256), {.pipeline = {2}});
      check_scatter({{x, w}, {5, 256}, {ranks() * 6, 256}}, {.pipeline = {2}});
    }
  }
}

TEST(Matmuls, AgreeWithTheReference) {
  for (const Formats& formats : format_pairs) {
    const Operands data = gather_operands(formats, 3, 32, 5);
    const Array out(Format::float32, {3, 5});
    all_to_all_matmul(data.x(), pack(data.w()), out, MPI_COMM_WORLD, {}, {2});
    EXPECT_EQ(reference::mismatch(reference::matmul(data.gathered(), data.w()), out), std::nullopt);
  }
}

TEST(Matmuls, TakeAnyLayoutAndADifferentOneOnEachRank) {
  for (std::size_t turn = 0; turn < all_layouts.size(); ++turn) {
    const Layout layout = all_layouts[(turn + rank()) % all_layouts.size()];
    for (const Formats formats : {Formats{}, Formats{Format::mxfp4, Format::mxfp4}}) {
      check_gather(gather_operands(formats), {Format::float16, layout, {}, {4, 2}});
      check_scatter(scatter_operands(formats), {Format::float16, layout, {}, {4, 2}});
    }
  }
}

TEST(Matmuls, TakeOddAndEmptyShapes) {
  for (const int64_t width : {1, 33}) {
    check_gather(gather_operands({}, 5, width, 1), {.pipeline = {2}});
    check_gather(gather_operands({Format::bfloat16, Format::int8}, 5, width), {.pipeline = {2}});
  }
  check_gather(gather_operands({}, 0), {});
  check_gather(gather_operands({}, 4, 64, 0), {});
  check_gather(gather_operands({Format::bfloat16}, 4, 0), {});
  check_scatter(scatter_operands({}, 0), {});
  check_scatter(scatter_operands({}, 4, 0), {});
}

TEST(Matmuls, ConvertFloatsAsWholeRows) {
  const Operands data = gather_operands({Format::float32, Format::mxfp4}, 7, 40);
  for (const InputFormat input :
       {InputFormat::per_token, InputFormat::mxfp4, InputFormat::bfloat16}) {
    check_gather(data, {.options = {.input_format = input}, .pipeline = {3}});
  }
}

TEST(Matmuls, RunTheEpilogueOnceOnEachRow) {
  Random random(1);
  const int64_t n = 4 * int64_t{ranks()};
  const Tensor bias = random_tensor(random, Format::float32, {n}, Texture::normal);
  const Tensor residual = random_tensor(random, Format::bfloat16, {11, n / 2}, Texture::normal);
  const Step add_row_number{Stage::bias, [](const Tile& tile) {
                              for (int64_t i = 0; i < tile.rows * tile.columns; ++i) {
                                const int64_t row = i / tile.columns;
                                tile.at(row, i % tile.columns) += float(tile.first_row + row);
                              }
                            }};
  const MatmulOptions options{.bias = bias,
                              .activation = ActivationKind::swiglu,
                              .residual = residual,
                              .steps = {&add_row_number, 1}};
  for (const Format out : {Format::bfloat16, Format::int8, Format::mxfp4}) {
    check_gather(gather_operands({}, 11, 64, n), {.out = out, .options = options, .pipeline = {4}});
  }
  check_scatter(scatter_operands({}, 11, 4), {.options = options, .pipeline = {4}});
}

TEST(Matmuls, DoNotDependOnThreadsOrOnWhoArrivesFirst) {
  TestExecutor executor(3, Order::fresh_threads);
  const Step dawdle{Stage::sum, [](const Tile& tile) {
                      if (tile.first_row % ranks() != rank() || tile.first_column != 0) return;
                      std::this_thread::sleep_for(std::chrono::microseconds(200));
                    }};
  const Context context{.threads = 1 + rank() % 2, .executor = rank() == 0 ? &executor : nullptr};
  const Operands gather = gather_operands({}, 300, 512 / ranks(), 64);
  const Operands scatter = scatter_operands({}, 300, 24);
  for (const Pipeline pipeline : {Pipeline{}, Pipeline{1}, Pipeline{7, 2}}) {
    const Call call{.options = {.steps = {&dawdle, 1}}, .pipeline = pipeline, .context = context};
    check_gather(gather, call);
    check_scatter(scatter, call);
  }
}

TEST(Matmuls, NeverReadWhatTheBuffersHeldAndSplitLongMessages) {
  const FreshWorld world;
  detail::Communicator& communicator = detail::Communicator::of(world, "test");
  communicator.message_limit = 37;
  for (const Formats formats : {Formats{}, Formats{Format::mxfp4, Format::mxfp4}}) {
    std::ranges::fill(communicator.buffers(1 << 20), std::byte{0xFF});
    check_gather(gather_operands(formats), {.pipeline = {3}, .comm = world});
    std::ranges::fill(communicator.buffers(1 << 20), std::byte{0xFF});
    check_scatter(scatter_operands(formats), {.pipeline = {3}, .comm = world});
  }
}

TEST(Matmuls, LeaveTheCallersOwnMessagesAlone) {
  int letter = 0;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Irecv(&letter, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
  check_gather(gather_operands(), {.pipeline = {3}});
  const int sent = 42;
  MPI_Send(&sent, 1, MPI_INT, rank(), 0, MPI_COMM_WORLD);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  EXPECT_EQ(letter, sent);
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST(Matmuls, RunOnAnyCommunicatorWhateverItsErrorHandler) {
  const FreshWorld world;
  MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);
  check_gather(gather_operands(), {.comm = world});
  MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
  MPI_Comm_get_errhandler(detail::Communicator::of(world, "test").handle(), &handler);
  EXPECT_EQ(handler, MPI_ERRORS_ARE_FATAL);
  MPI_Errhandler_free(&handler);

  const Operands data = scatter_operands();
  const PackedWeights w = pack(data.w());
  Tensor expected(Format::float32, {11, w.shape().rows});
  matmul(data.x(), w, expected);
  const Array out(Format::float32, expected.shape());
  matmul_all_to_all(data.x(), w, out, MPI_COMM_SELF);
  expect_same_bits(expected, out);
}

TEST(Matmuls, KeepBuffersThatDoNotGrowWithTheRows) {
  const FreshWorld world;
  detail::Communicator& communicator = detail::Communicator::of(world, "test");
  const int64_t width = 2048 / ranks();
  const PackedWeights w = pack(Tensor(Format::int8, {64, ranks() * width}));
  const auto buffers_after = [&](int64_t rows) {
    const Tensor row(Format::bfloat16, {1, width});
    View x = row;
    x.shape.rows = ranks() * rows;
    x.strides.row = 0;
    Tensor out(Format::bfloat16, {rows, 64});
    all_to_all_matmul(x, w, out, world, {}, {.depth = 2});
    return communicator.buffer_bytes();
  };
  if (ranks() > 3) GTEST_SKIP() << "the same, only slower";
  communicator.seconds_per_byte = 0;  // on a slow link, the plan reaches its bound only later
  const int64_t first = buffers_after(4100);  // The longest chunk has 4,096 rows.
  EXPECT_EQ(buffers_after(8300), first);
}

TEST(Chunks, HaveABoundAndGetShorterOnASlowLink) {
  const detail::Hardware hardware{{4, 32, 8, 8, Format::int8, 0}, {}, 1};
  const auto rows = [&](int64_t m, int64_t n, double journey_seconds) {
    return detail::plan_chunk_rows({m, n, 4096}, hardware, 2, journey_seconds);
  };
  for (const double journey : {0.0, 1.0}) {
    for (const int64_t n : {0, 1, 4096}) {
      EXPECT_EQ(rows(1 << 20, n, journey), rows(1LL << 40, n, journey));
    }
    EXPECT_EQ(rows(0, 4096, journey), 1);
    EXPECT_EQ(rows(40, 4096, journey), 40);
  }
  EXPECT_EQ(rows(1024, 4096, 1e-3), 64);
  EXPECT_GT(rows(1024, 4096, 1e-6), 64);
}

TEST(Matmuls, TraceChunksThatTravelBeforeTheFirstIsMultiplied) {
  if (ranks() == 1) GTEST_SKIP() << "nothing travels";
  Recorder recorder;
  check_gather(gather_operands({}, 12), {.pipeline = {6, 3}, .context = recorder.context()});
  const auto multiplied = recorder.events("multiply");
  std::vector<int64_t> early;
  std::vector<int64_t> all;
  for (const TraceEvent& event : recorder.events("receive")) {
    all.push_back(event.first_row);
    if (event.begin <= multiplied.front().begin) early.push_back(event.first_row);
  }
  std::ranges::sort(all);
  std::ranges::sort(early);
  EXPECT_EQ(all, (std::vector<int64_t>{0, 2, 4, 6, 8, 10}));
  EXPECT_EQ(early, (std::vector<int64_t>{0, 2, 4}));
  EXPECT_EQ(multiplied.back().first_row, 10);
  EXPECT_EQ(recorder.events("scales").size(), 1);
}

TEST(Matmuls, ComeUpForMessagesWithinAChunkThatHasARowPass) {
  if (ranks() != 2) GTEST_SKIP() << "two ranks are enough";
  Recorder recorder;
  std::byte too_little[1];
  Context context = recorder.context();
  context.workspace = too_little;
  check_gather(gather_operands({}, 48, 512, 1024),
               {.out = Format::int8, .pipeline = {1}, .context = context});
  for (const TraceEvent& tile : recorder.events("multiply")) EXPECT_LT(tile.columns, 1024);
  EXPECT_GT(recorder.events("multiply").size(), 1);
}

/// The arguments of a valid all_to_all_matmul, for one rank to spoil.
struct Arguments {
  Operands data = gather_operands({}, 4);
  View x = data.x();
  PackedWeights w = pack(data.w());
  Array out{Format::float32, {4, 38}};
  MutableView out_view = out;
  MatmulOptions options = {};
  Pipeline pipeline = {2};

  void run() const { all_to_all_matmul(x, w, out_view, MPI_COMM_WORLD, options, pipeline); }
};

void expect_refusal(const std::function<void(Arguments&)>& spoil, std::vector<std::string> words) {
  Arguments arguments;
  if (on_last_rank()) spoil(arguments);
  words.emplace_back("all_to_all_matmul");
  words.push_back("rank " + std::to_string(ranks() - 1));
  expect_shared_error([&] { arguments.run(); }, words);
  EXPECT_TRUE(arguments.out.untouched());
}

TEST(MatmulErrors, OneBadArgumentStopsEveryRank) {
  const Tensor bias(Format::float32, {5});
  expect_refusal([](Arguments& a) { a.x.data = nullptr; }, {"x"});
  expect_refusal([](Arguments& a) { a.x.shape.columns = 63; }, {"63"});
  expect_refusal([](Arguments& a) { a.x.group = 48; }, {"48"});
  expect_refusal([](Arguments& a) { a.out_view.shape.rows = 3; }, {"[3, 38]"});
  expect_refusal([](Arguments& a) { a.out_view.data = const_cast<void*>(a.x.data); }, {"overlap"});
  expect_refusal([&](Arguments& a) { a.options.bias = bias; }, {"bias"});
  expect_refusal([](Arguments& a) { a.pipeline.chunks = -1; }, {"chunks", "-1"});
  expect_refusal([](Arguments& a) { a.pipeline.depth = 0; }, {"depth"});
  check_gather(gather_operands(), {});
}

TEST(MatmulErrors, RanksMustAgree) {
  if (ranks() == 1) GTEST_SKIP() << "one rank agrees with itself";
  const Tensor floats(Format::bfloat16, {4 * ranks(), 64});
  expect_refusal([&](Arguments& a) { a.x = floats; }, {"disagree", "int8", "bfloat16"});
  expect_refusal([](Arguments& a) { a.pipeline.chunks = 4; }, {"disagree", "chunks"});
  expect_refusal(
      [](Arguments& a) {
        a.x.shape.rows -= ranks();
        a.out_view.shape.rows = 3;
      },
      {"disagree"});
  const auto different_operators = [] {
    if (on_last_rank()) return check_scatter(scatter_operands(), {});
    check_gather(gather_operands(), {});
  };
  expect_shared_error(different_operators, {"all_to_all_matmul", "matmul_all_to_all"});
}

TEST(MatmulErrors, SizesMustDivide) {
  expect_shared_error([] { check_scatter(scatter_operands(), {.out = Format::int32}); }, {"float"});
  const auto gather = [](const Operands& data) {
    Tensor out(Format::float32, {data.x().shape.rows / ranks(), 8});
    all_to_all_matmul(data.x(), pack(data.w()), out, MPI_COMM_WORLD);
  };
  expect_shared_error([&] { gather(gather_operands({Format::mxfp4}, 2, 48, 8)); }, {"48", "32"});
  if (ranks() == 1) return;
  expect_shared_error([&] { gather({{}, {ranks() + 1, 8}, {8, 8 * ranks()}}); }, {"divide", "x"});
  const Operands data({}, {2, 8}, {ranks() + 1, 8});
  Tensor out(Format::float32, {2 * ranks(), 1});
  expect_shared_error([&] { matmul_all_to_all(data.x(), pack(data.w()), out, MPI_COMM_WORLD); },
                      {"matmul_all_to_all", "divide"});
}

TEST(MatmulErrors, ARankMayRefuseInPlaceOfTheCall) {
  const auto call = [] {
    if (!on_last_rank()) return Arguments().run();
    distributed::together(MPI_COMM_WORLD, [] { throw Error("no weights here"); });
  };
  expect_shared_error(call, {"no weights here"});
  expect_shared_error([] { distributed::together(MPI_COMM_NULL, [] {}); }, {"MPI_COMM_NULL"});
}

TEST(MatmulErrors, AFailureHalfwayReachesEveryRank) {
  const Step give_up{Stage::sum, [](const Tile& tile) {
                       if (on_last_rank() && tile.first_row > 0) throw std::range_error("gave up");
                     }};
  const Call call{.options = {.steps = {&give_up, 1}}, .pipeline = {11, 2}};
  const auto expect_failure = [&](const Operands& data, const Shape& shape, auto& operation) {
    Tensor out(Format::float32, shape);
    try {
      operation(data.x(), pack(data.w()), out, MPI_COMM_WORLD, call.options, call.pipeline, {});
      ADD_FAILURE() << "nothing was thrown";
    } catch (const std::runtime_error& error) {
      EXPECT_PRED_FORMAT2(testing::IsSubstring, "gave up", error.what());
      EXPECT_EQ(dynamic_cast<const std::range_error*>(&error) != nullptr, on_last_rank());
    }
  };
  expect_failure(gather_operands(), {11, 38}, all_to_all_matmul);
  expect_failure(scatter_operands(), {11 * ranks(), 6}, matmul_all_to_all);
  check_gather(gather_operands(), {});
}

/// ctest runs this one apart, and expects mpirun to fail.
TEST(Matmuls, DISABLED_LoseARankHalfway) {
  Arguments arguments;
  const Step die{Stage::sum, [](const Tile&) { std::raise(SIGKILL); }};
  if (on_last_rank()) arguments.options.steps = {&die, 1};
  arguments.run();
  std::puts("a rank returned");
}

/// And this one.
TEST(Matmuls, DISABLED_LoseTheScheduleHalfway) {
  const Context context;
  detail::Exchange exchange(detail::Communicator::of(MPI_COMM_WORLD, "test"), context, 2);
  char letter = 0;
  exchange.run("test", [&] {
    if (on_last_rank()) throw std::bad_alloc();
    exchange.lane(0).receive(ranks() - 1, &letter, 1);
  });
  std::puts("a rank returned");
}

/// And this one, which needs 5 GB for each of two ranks.
TEST(Matmuls, DISABLED_MoveMoreThanTwoGibibytesInOneChunk) {
  const int64_t width = 1 << 15;
  const int64_t rows = (1 << 16) + 3;
  // Each row of x starts one byte after the row before, so all differ and take little memory.
  Operands data({}, {1, ranks() * rows + width}, {1, ranks() * width});
  const auto overlapping = [&](int source) {
    View x = data.all_x[source];
    x.shape = {ranks() * rows, width};
    x.strides.row = 1;
    x.scale_strides.row = 0;
    return x;
  };
  const PackedWeights w = pack(data.w());
  Tensor out(Format::float32, {rows, 1});
  all_to_all_matmul(overlapping(rank()), w, out, MPI_COMM_WORLD, {}, {1});
  for (const int64_t row : {int64_t{0}, rows / 2, rows - 1}) {
    Tensor a(Format::int8, {1, ranks() * width}, width);
    for (int source = 0; source < ranks(); ++source) {
      reference::copy(overlapping(source).rows(rank() * rows + row, 1),
                      a.view().columns(source * width, width));
    }
    EXPECT_EQ(reference::mismatch(reference::matmul(a, data.w()), out.view().rows(row, 1)),
              std::nullopt);
  }
}

}  // namespace
}  // namespace tilefold::test
