// The suites of single dense matmuls.
#include "reference/matmul.hpp"

#include <algorithm>
#include <array>

#include "bench/peer.hpp"
#include "bench/suites/operands.hpp"
#include "bench/suites/parts.hpp"
#include "bench/words.hpp"

namespace tilefold::bench {
namespace {

/// With this many rows or fewer, a real model's weights would not be in cache.
constexpr std::int64_t few_rows = 32;

/// The relative error of the end of the peer's last row.
double peer_error(const PeerWeights& peer, const View& a, const View& w) {
  const std::int64_t row = a.shape.rows - 1;
  const std::int64_t width = std::min<std::int64_t>(w.shape.rows, 64);
  const std::int64_t first = w.shape.rows - width;
  const Tensor expected = reference::matmul(a.rows(row, 1), w.rows(first, width)).values();
  const std::vector<float> got = peer.row(row);
  return relative_error(floats_of(expected), std::span(got).subspan(first));
}

/// Int8 codes drawn evenly from the whole range.
Tensor full_range(const Shape& shape, std::uint64_t seed) {
  Tensor tensor = generate(Format::int8, shape, {});
  Random random(seed);
  std::generate_n(static_cast<std::int8_t*>(tensor.view().data), shape.rows * shape.columns,
                  [&] { return static_cast<std::int8_t>(random.next()); });
  return tensor;
}

/// Sums that saturate hardly show on the timed data, so a peer for int8 operands also gets these.
std::string exactness_caveat(const TilefoldPeer& peer, int threads) {
  constexpr double rounding_to_bfloat16 = 0.02;
  const Tensor a = full_range({128, 1024}, 1);
  const Tensor w = full_range({256, 1024}, 2);
  for (PeerWeights& weights : PeerWeights::load(std::array{&peer}, w)) {
    if (!weights.prepare(a, 0, threads)) continue;
    weights.run();
    if (const double error = peer_error(weights, a, w); error > rounding_to_bfloat16) {
      return "is inexact here: its error on full-range int8 is " + whole_percent(error) + " RMS";
    }
  }
  return {};
}

/// Enters the peers that take the weights of `problem`, and `input` as its activations.
void enter_peers(const Runner& runner, const Matmul& problem, Tensor input,
                 std::vector<Entrant>& entrants) {
  const auto a = std::make_shared<Tensor>(std::move(input));
  const int threads = runner.context().threads;
  for (PeerWeights& loaded : PeerWeights::load(runner.settings().peers, problem.weights())) {
    const auto peer = std::make_shared<PeerWeights>(std::move(loaded));
    const auto path = peer->prepare(*a, 0, threads);
    if (!path) continue;
    Rival rival{.name = peer->name(), .is_peer = true, .path = *path};
    if (a->format() == Format::int8) rival.caveat = exactness_caveat(peer->library(), threads);
    entrants.push_back(
        {rival, [peer] { peer->run(); },
         [peer, a, w = problem.weights()] { return peer_fault(peer_error(*peer, *a, w)); }});
  }
}

using Rivals = std::function<std::vector<Entrant>(Matmul&)>;

/// Adds the case to the table if it is wanted. With rivals, the weights stay in cache as theirs do.
void add_case(Runner& runner, Table& table, const MatmulCase& spec, const Rivals& rivals = {}) {
  if (!runner.wants(label(spec))) return;
  Matmul problem(spec, runner.context(), !rivals && spec.shape.m <= few_rows);
  Result& result = table.results.emplace_back(
      runner.measure(label(spec), problem.work(), std::bind_front(&Matmul::run, &problem),
                     rivals ? rivals(problem) : std::vector<Entrant>()));
  if (rivals) {  // some write to the same output
    problem.out().poison();
    problem.run(runner.context());
  }
  if (!result.fault) result.fault = problem.check();
  result.caption = label(spec.shape);
}

void empty_parallel_region(int threads) {
#pragma omp parallel num_threads(threads)
  asm volatile("");
}

}  // namespace

void run_w8a8(Runner& runner) {
  Table table{"W8A8"};
  for (const MatmulShape& shape : w8a8_shapes) {
    add_case(runner, table, {.shape = shape, .activations = Format::int8}, [&](Matmul& problem) {
      const auto floats =
          std::make_shared<Tensor>(problem.activations_as(Format::bfloat16, runner.context()));
      const auto call = [&, floats] {
        problem.multiply(*floats, problem.next_packed(), runner.context());
      };
      std::vector<Entrant> entrants = {{{"from floats"}, call, [&problem, call] {
                                          call();
                                          return problem.check();
                                        }}};
      enter_peers(runner, problem, problem.activations_as(Format::int8, runner.context()),
                  entrants);
      return entrants;
    });
  }
  runner.add(table);
}

void run_mx_shapes(Runner& runner, const std::string& title, MatmulCase spec) {
  Table table{title};
  for (const MatmulShape& shape : mx_shapes) {
    spec.shape = shape;
    add_case(runner, table, spec);
  }
  runner.add(table);
}

void run_a16(Runner& runner) {
  Table table{"bfloat16 activations"};
  for (const Format weights : {Format::mxfp4, Format::int8, Format::bfloat16}) {
    for (const std::int64_t m : {1, 16, 128, 1024}) {
      add_case(runner, table, {{m, 4096, 4096}, weights, InputFormat::bfloat16});
    }
  }
  runner.add(table);
}

void run_threads(Runner& runner) {
  constexpr MatmulCase cases[] = {{{1024, 4096, 1024}},
                                  {{2048, 4096, 4096}},
                                  {{2048, 4096, 4096}, Format::mxfp4, InputFormat::mxfp4},
                                  {{512, 4096, 4096}, Format::mxfp8_e4m3, InputFormat::mxfp8_e4m3}};
  Table table{"All threads against one", Shown::with_floor};
  Context alone = runner.context();
  alone.threads = 1;
  for (const MatmulCase& spec : cases) {
    add_case(runner, table, spec, [&](Matmul& problem) -> std::vector<Entrant> {
      return {{{"1 thread"}, [&] { problem.run(alone); }, [&] { return problem.check(); }}};
    });
  }
  runner.add(table);
}

void run_tiny(Runner& runner) {
  Table table{"Tiny calls, from floats", Shown::without_floor};
  const Entrant region{{.name = "region"},
                       [&] { empty_parallel_region(runner.context().threads); }};
  for (const Format weights : {Format::int8, Format::mxfp4}) {
    for (const MatmulShape& shape : {MatmulShape{1, 32, 32}, MatmulShape{4, 64, 64}}) {
      add_case(runner, table, {shape, weights, InputFormat::precise},
               [&](Matmul&) { return std::vector{region}; });
    }
  }
  for (Result& result : table.results) {
    result.figures = {{"regions", 1 / result.lead_over(result.rivals.front())}};
  }
  runner.add(table);
}

void run_custom_matmul(Runner& runner) {
  const Custom& custom = runner.settings().custom;
  Table table{"Matmul: " + std::string(to_string(custom.input)) + " activations, " +
              std::string(to_string(custom.data)) + " data"};
  for (const std::int64_t m : custom.m) {
    MatmulCase spec{{m, custom.n, custom.k}, custom.weights, custom.input, custom.data};
    if (custom.data == Distribution::random_scales && custom.input == InputFormat::mxfp4) {
      spec.activations = Format::mxfp4;
    }
    const Rivals peers = [&](Matmul& problem) {
      const Format format = spec.input == InputFormat::per_token ? Format::int8 : Format::float32;
      std::vector<Entrant> entrants;
      enter_peers(runner, problem, problem.activations_as(format, runner.context()), entrants);
      return entrants;
    };
    // A peer has one copy of the weights, which would stay in cache while ours did not.
    add_case(runner, table, spec,
             m <= few_rows || runner.settings().peers.empty() ? nullptr : peers);
  }
  runner.add(table);
}

}  // namespace tilefold::bench
