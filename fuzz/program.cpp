// Makes up a Program whose calls read and write rows of one array, and so depend on each other in
// any pattern. It must refuse just the calls that the operators refuse, and on any Crew it must
// give the bits of making the calls one after another.
#include "tilefold/program.hpp"

#include <cmath>
#include <deque>
#include <utility>

#include "fuzz/fuzz.hpp"
#include "reference/expected.hpp"
#include "tests/support/array.hpp"
#include "tests/support/data.hpp"
#include "tests/support/executors.hpp"
#include "tilefold/tilefold.hpp"

namespace tilefold::fuzz {
namespace {

constexpr std::int64_t pool_rows = 48;
constexpr std::int64_t pool_width = 96;

/// What the calls work on. Those of the Program have one, and those made in turn have another.
struct Pool {
  Tensor values;
  std::array<std::int32_t, 2 * pool_rows> ids{};
  std::array<float, 2 * pool_rows> weights{};

  MutableView rows(std::int64_t first, std::int64_t count) {
    return values.view().rows(first, count);
  }
  Routing routing(std::int64_t tokens) const {
    return {std::span(ids).first(2 * tokens), std::span(weights).first(2 * tokens), 2};
  }
};

std::span<float> floats_of(const MutableView& rows) {
  return {static_cast<float*>(rows.data), std::size_t(rows.shape.rows * pool_width)};
}

/// Brings values that have grown back to a small size.
void tame(const MutableView& from, const MutableView& to) {
  for (std::size_t i = 0; i < floats_of(to).size(); ++i) {
    const float value = floats_of(from)[i];
    floats_of(to)[i] = std::isfinite(value) ? std::sin(value) : 1;
  }
}

class Programmer {
 public:
  Programmer(Choices& choose, const Context& context)
      : choose_(choose),
        random_(choose.seed()),
        alone_{.threads = 1, .isa = context.isa},
        crew_(context) {
    want_.values = got_.values = floats({pool_rows, pool_width});
  }

  void add_a_call() {
    const std::int64_t m = choose_.among({1, 2, 3, 0, 5, 17});
    const std::int64_t from = choose_.below(pool_rows - m + 1);
    const std::int64_t to = choose_.below(pool_rows - m + 1);
    switch (choose_.below(7)) {
      case 0:
        return add_matmul(m, from, to);
      case 1:
        return add_problems(m, from, to);
      case 2:
        return add_experts(m, from, to);
      case 3:
        return add_float_linear(m, from, to);
      case 4:
        return add_route(m, from);
      case 5:
        return add_function_with_operator(m, from, to);
      default:
        return add([=](Pool& pool) { tame(pool.rows(from, m), pool.rows(to, m)); },
                   [=, this] {
                     const MutableView x = got_.rows(from, m);
                     const MutableView out = got_.rows(to, m);
                     program_.call([x, out] { tame(x, out); },
                                   {std::array{std::as_bytes(floats_of(x))},
                                    std::array{std::as_bytes(floats_of(out))}});
                   });
    }
  }

  void run() {
    for (int i = 0; i < 2; ++i) {
      require(succeeds([&] { program_.run(); }), "that accepted calls run");
      require_match(reference::mismatch(std::as_const(want_.values).view(), got_.values));
      for (const auto& call : calls_) call(want_);
    }
  }

 private:
  Tensor floats(const Shape& shape) {
    return test::random_tensor(random_, Format::float32, shape, test::Texture::normal);
  }

  PackedWeights any_weights(const Shape& shape, Gated gated = Gated::none) {
    const Format format =
        choose_.among({Format::q8_0, Format::q4_1, Format::bfloat16, Format::int8, Format::mxfp4});
    const View w =
        kept_.emplace_back(test::random_tensor(random_, format, shape, test::Texture::normal));
    return is_quantized(format) ? pack(w, {gated}, alone_) : borrow(w, {gated});
  }

  /// Makes a call at once, and adds its twin to the Program.
  void add(std::function<void(Pool&)> call, const std::function<void()>& add_twin) {
    const bool accepted = succeeds([&] { call(want_); });
    require(succeeds(add_twin) == accepted, "that a Program refuses what the operator refuses");
    if (accepted) calls_.push_back(std::move(call));
  }

  void add_matmul(std::int64_t m, std::int64_t from, std::int64_t to) {
    const std::int64_t n = choose_.among<std::int64_t>({pool_width, 1, 33});
    const PackedWeights w = any_weights({n, pool_width});
    const std::int64_t first = choose_.below(pool_width - n + 1);
    const std::int64_t residual = choose_.among({std::int64_t{-1}, from, to});
    const auto problem = [=](Pool& pool) {
      Problem its = {pool.rows(from, m), w, pool.rows(to, m).columns(first, n)};
      if (residual >= 0) its.options.residual = pool.rows(residual, m).columns(first, n);
      return its;
    };
    add(
        [=, this](Pool& pool) {
          const Problem its = problem(pool);
          matmul(its.a, its.w, its.out, its.options, alone_);
        },
        [&] {
          const Problem its = problem(got_);
          program_.matmul(its.a, its.w, its.out, its.options);
        });
  }

  void add_problems(std::int64_t m, std::int64_t from, std::int64_t to) {
    const std::array w = {any_weights({32, pool_width}), any_weights({64, pool_width})};
    const std::int64_t other = choose_.below(pool_rows - m + 1);
    const auto problems = [=](Pool& pool) {
      return std::array{Problem{pool.rows(from, m), w[0], pool.rows(to, m).columns(0, 32)},
                        Problem{pool.rows(from, m), w[1], pool.rows(other, m).columns(32, 64)}};
    };
    add([=, this](Pool& pool) { matmul(problems(pool), alone_); },
        [&] { program_.matmul(problems(got_)); });
  }

  void add_experts(std::int64_t m, std::int64_t from, std::int64_t to) {
    const PackedWeights gate_up = any_weights({3, 64, pool_width}, Gated::halves);
    const Experts* layer = &layers_.emplace_back(gate_up, any_weights({3, pool_width, 32}));
    add(
        [=, this](Pool& pool) {
          (*layer)(pool.rows(from, m), pool.routing(m), pool.rows(to, m), alone_);
        },
        [&] { program_.experts(*layer, got_.rows(from, m), got_.routing(m), got_.rows(to, m)); });
  }

  void add_float_linear(std::int64_t m, std::int64_t from, std::int64_t to) {
    // The weights are rows of the array too.
    const std::int64_t w = choose_.below(pool_rows - 4);
    add(
        [=, this](Pool& pool) {
          float_linear(pool.rows(from, m), pool.rows(w, 5), {}, pool.rows(to, m).columns(0, 5),
                       alone_);
        },
        [&] {
          program_.float_linear(got_.rows(from, m), got_.rows(w, 5), {},
                                got_.rows(to, m).columns(0, 5));
        });
  }

  void add_route(std::int64_t m, std::int64_t from) {
    const auto choose_experts = [=](Pool& pool) {
      route(pool.rows(from, m).columns(0, 3), std::span(pool.ids).first(2 * m),
            std::span(pool.weights).first(2 * m), {.top_k = 2});
    };
    add(choose_experts, [&] {
      const Routing routing = got_.routing(m);
      program_.call([=, this] { choose_experts(got_); },
                    {std::array{std::as_bytes(floats_of(got_.rows(from, m)))},
                     std::array{std::as_bytes(routing.ids), std::as_bytes(routing.weights)}});
    });
  }

  void add_function_with_operator(std::int64_t m, std::int64_t from, std::int64_t to) {
    const PackedWeights w = any_weights({pool_width, pool_width});
    const auto function = [=](Pool& pool, const Context& context) {
      succeeds([&] { matmul(pool.rows(from, m), w, pool.rows(to, m), {}, context); });
    };
    add([=, this](Pool& pool) { function(pool, alone_); },
        [&] { program_.call([=, this](const Context& context) { function(got_, context); }); });
  }

  Choices& choose_;
  test::Random random_;
  Context alone_;
  Pool want_;
  Pool got_;
  std::deque<Tensor> kept_;
  std::deque<Experts> layers_;
  std::vector<std::function<void(Pool&)>> calls_;
  Crew crew_;
  Program program_{crew_};
};

}  // namespace

void program(Bytes input) {
  Choices choose(input);
  const int workers = int(1 + choose.below(5));
  test::TestExecutor executor(workers, choose.up_to(test::Order::fresh_threads));
  Programmer programmer(choose, {.threads = workers,
                                 .executor = choose.one_in(4) ? nullptr : &executor,
                                 .isa = choose.isa()});
  for (int i = 0; i < 12 && !choose.empty(); ++i) programmer.add_a_call();
  programmer.run();
}

}  // namespace tilefold::fuzz
