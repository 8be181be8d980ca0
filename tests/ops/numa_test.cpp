// Each NUMA node's workers multiply their own slice of the weights, whose pages lie on that node.
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <iostream>
#include <mutex>
#include <set>
#include <thread>

#include "cpu/crew.hpp"
#include "plan/order.hpp"
#include "tests/ops/common.hpp"

namespace tilefold::test {
namespace {

using detail::Index;

constexpr Index page = 4096;

/// Runs a Program's function on a Crew whose workers are said to be on so many nodes.
void on_described_nodes(const Context& context, int nodes,
                        std::function<void(const Context&)> function) {
  detail::CrewState crew(context, [nodes](Index task) { return int(task % nodes); });
  ASSERT_EQ(crew.nodes().count(), nodes);
  detail::CallList calls(crew);
  calls.add({.with_operators = std::move(function), .uses = detail::Uses::alone()});
  calls.run();
}

TEST(Numa, SlicesChangeNoBit) {
  for (const auto& [workers, nodes] : {std::pair{2, 2}, {7, 3}, {24, 8}}) {
    TestExecutor executor(workers, workers == 7 ? Order::fresh_threads : Order::reversed);
    for (const Pairing& pairing : {precise_mxfp4, Pairing{{}, {Format::q8_0}}}) {
      for (const Index n : {34, 1030}) {
        const Trial trial({.pairing = pairing,
                           .m = 21,
                           .n = n,
                           .k = 320,
                           .split = Split::along_m,
                           .list = {1, 0, 17, 3},
                           .gated = Gated::halves,
                           .activation = ActivationKind::swiglu});
        const Array out = trial.new_output();
        on_described_nodes({.executor = &executor}, nodes,
                           [&](const Context& context) { trial.call(out, context); });
        EXPECT_TRUE(same(View(trial.run()), out)) << workers << " workers, " << trial.describe();
      }
    }
  }
}

TEST(Numa, AWorkerStealsWithinItsNodeFirst) {
  for (const auto& [workers, nodes] : {std::pair<Index, Index>{1, 1}, {7, 3}, {96, 8}, {1, 2}}) {
    for (Index worker = 0; worker < workers; ++worker) {
      std::vector<Index> victims(workers);
      for (Index turn = 0; turn < workers; ++turn)
        victims[turn] = detail::Victims(worker, workers, nodes).at(turn);
      EXPECT_EQ(victims[0], worker);
      EXPECT_EQ(std::ssize(std::set(victims.begin(), victims.end())), workers);
      EXPECT_TRUE(std::ranges::is_partitioned(victims, [&, w = workers, n = nodes](Index victim) {
        return victim * n / w == worker * n / w;
      }));
    }
  }
}

struct Matrices {
  const char* name;
  Index count;
  Index n;
  Index k;
};

/// Of Llama 3.1 8B, Qwen3.5 35B and gpt-oss 20B. Each matrix gets one token.
constexpr Matrices published[] = {{"dense", 1, 4096, 4096},
                                  {"small experts", 8, 512, 2048},
                                  {"experts of 90 panels", 8, 2880, 2880}};

/// Zeros of Q4_0, which begin in the middle of a page as a file's tensors do.
class MappedWeights {
 public:
  explicit MappedWeights(const Matrices& shape, int file = -1)
      : shape_(shape), row_bytes_(shape.k / 32 * 18), size_(shape.count * shape.n * row_bytes_) {
    const int flags = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED | MAP_POPULATE;
    const std::vector<char> zeros(file < 0 ? 0 : size_ + page);
    EXPECT_TRUE(file < 0 || write(file, zeros.data(), zeros.size()) == std::ssize(zeros));
    memory_ = static_cast<std::byte*>(mmap(nullptr, size_ + page, PROT_READ, flags, file, 0));
    EXPECT_NE(memory_, MAP_FAILED);
  }
  MappedWeights(const MappedWeights&) = delete;
  MappedWeights& operator=(const MappedWeights&) = delete;
  ~MappedWeights() { munmap(memory_, size_ + page); }

  const std::byte* row(Index matrix, Index index) const {
    return memory_ + 1312 + (matrix * shape_.n + index) * row_bytes_;
  }

  void multiply(const Context& context) const {
    const std::vector<Index> counts(shape_.count, 1);
    const std::vector<float> a(shape_.count * shape_.k, 1);
    std::vector<float> out(shape_.count * shape_.n);
    grouped_matmul(View(a.data(), {shape_.count, shape_.k}),
                   borrow(View(Format::q4_0, {shape_.count, shape_.n, shape_.k}, row(0, 0))),
                   Groups::counts(counts), MutableView(out.data(), {shape_.count, shape_.n}), {},
                   context);
  }

  /// The slice that holds the middle of the page of an address.
  Index owner(const std::byte* address, Index nodes) const {
    const Index middle = detail::round_down(address - memory_, page) + page / 2;
    const Index index =
        std::clamp<Index>(middle - (row(0, 0) - memory_), 0, size_ - 1) / row_bytes_;
    const Index panels = detail::divide_up(shape_.n, 32);
    Index node = 0;
    while (detail::node_slice(panels, index / shape_.n, node, nodes).end <= index % shape_.n / 32)
      ++node;
    return node;
  }

 private:
  Matrices shape_;
  Index row_bytes_;
  Index size_;
  std::byte* memory_;
};

/// Gathers the rows that each task multiplies.
class Reads {
 public:
  Context watch(Context context) {
    context.tuning.work_stealing = false;
    context.trace = [this](const TraceEvent& event) {
      const std::scoped_lock lock(mutex_);
      if (event.phase == std::string_view("multiply")) events_.push_back(event);
      if (event.phase == std::string_view("phase")) tasks_ = event.rows;
    };
    return context;
  }

  /// The share of them whose middle is on the node of their task.
  double local_share(const MappedWeights& weights, Index nodes,
                     const std::function<Index(const std::byte*)>& node_of) const {
    double local = 0;
    double all = 0;
    for (const TraceEvent& event : events_) {
      for (Index row = event.first_column; row < event.first_column + event.columns; ++row, ++all) {
        const std::byte* begin = weights.row(event.group, row);
        const std::byte* middle = begin + (weights.row(event.group, row + 1) - begin) / 2;
        local += node_of(middle) == event.worker * nodes / tasks_ ? 1 : 0;
      }
    }
    return local / all;
  }

 private:
  std::mutex mutex_;
  std::vector<TraceEvent> events_;
  Index tasks_ = 1;
};

TEST(Numa, WorkersReadTheirOwnNodesPagesOnADescribedTopology) {
  for (const auto& [workers, nodes] : {std::pair{16, 2}, {96, 2}, {96, 8}}) {
    for (const Matrices& shape : published) {
      const MappedWeights weights(shape);
      TestExecutor executor(workers, Order::forward);
      Reads reads;
      on_described_nodes(reads.watch({.executor = &executor}), nodes,
                         [&](const Context& context) { weights.multiply(context); });
      const double share = reads.local_share(
          weights, nodes, [&, n = nodes](const std::byte* at) { return weights.owner(at, n); });
      std::cout << shape.name << ", " << workers << " on " << nodes << ": " << share << '\n';
      EXPECT_GE(share, 0.95);
    }
  }
}

/// Gives task i the processor i.
class Pinned final : public Executor {
 public:
  int workers() const override { return int(std::thread::hardware_concurrency()); }

  void run(int count, const std::function<void(int)>& task) override {
    std::vector<std::jthread> pool;
    pool.reserve(count);
    for (int index = 0; index < count; ++index) {
      pool.emplace_back([&task, index] {
        cpu_set_t one{};
        CPU_SET(index, &one);
        sched_setaffinity(0, sizeof one, &one);
        task(index);
      });
    }
  }
};

/// scripts/check-builds runs this in a guest that has two nodes.
TEST(Numa, MappedPagesMoveToTheNodeThatReadsThem) {
  Pinned executor;
  Reads reads;
  Crew crew(reads.watch({.executor = &executor}));
  if (crew.nodes() == 1) GTEST_SKIP() << "this machine has one NUMA node";
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::tmpfile(), std::fclose);
  const MappedWeights weights(published[1], fileno(file.get()));
  const auto node_of = [](const std::byte* address) {
    int node = -1;
    syscall(SYS_move_pages, 0, 1, &address, nullptr, &node, 0);
    return Index{node};
  };
  std::vector<Index> before(8 * 512);
  for (Index row = 0; row < std::ssize(before); ++row) before[row] = node_of(weights.row(0, row));
  Program program(crew);
  program.call([&](const Context& context) { weights.multiply(context); });
  program.run();
  const double share_before = reads.local_share(weights, crew.nodes(), [&](const std::byte* at) {
    return before[(at - weights.row(0, 0)) / (weights.row(0, 1) - weights.row(0, 0))];
  });
  const double share = reads.local_share(weights, crew.nodes(), node_of);
  std::cout << "Read from the reader's node: " << share << ", from " << share_before << '\n';
  EXPECT_LT(share_before, 0.7);
  EXPECT_GE(share, 0.95);
}

}  // namespace
}  // namespace tilefold::test
