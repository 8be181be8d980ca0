// The operands of timed calls, and the checks of what those calls leave in them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bench/report/report.hpp"
#include "bench/workloads.hpp"
#include "support/pages.hpp"

namespace tilefold::bench {

/// The first, a middle and the last of `count` indices, each once.
std::vector<std::int64_t> samples_of(std::int64_t count);

/// Hands out the items of a list in turn, for ever.
template <typename Item>
class Rotation {
 public:
  explicit Rotation(std::vector<Item> items) : items_(std::move(items)) {}

  const Item& next() { return items_[current_ = (current_ + 1) % items_.size()]; }
  const Item& current() const { return items_[current_]; }

 private:
  std::vector<Item> items_;
  std::size_t current_ = 0;
};

/// A matrix for results: aligned to a cache line, as an engine's would be, and poisoned.
class Output {
 public:
  Output(Format format, const Shape& shape);

  const MutableView& view() const { return view_; }
  void poison();

 private:
  detail::Pages storage_;
  MutableView view_;
};

/// Compares every bit of two contiguous matrices of one format and shape.
Fault bits_differ(const View& expected, const View& got);

struct MatmulCase {
  MatmulShape shape;
  Encoding weights = Format::int8;
  InputFormat input = InputFormat::per_token;
  Distribution data = Distribution::normal;
  /// The activations arrive in this format. Floats are converted to `input` inside the time.
  Format activations = Format::bfloat16;
};

/// As in "512x4096x1024/int8".
std::string label(const MatmulCase& spec);

/// `a @ w.T` to bfloat16, on generated data.
class Matmul {
 public:
  /// With `from_memory`, calls rotate through more copies of the weights than the caches hold.
  Matmul(const MatmulCase& spec, const Context& context, bool from_memory = false);

  View a() const { return a_; }
  View weights() const { return w_; }
  Output& out() { return out_; }
  Work work() const { return matmul_work(spec_.shape, spec_.weights, spec_.input); }
  /// The same activations, drawn again in another format.
  Tensor activations_as(Format format, const Context& context) const;

  void run(const Context& context) { multiply(a_, packed_.next(), context); }
  /// With other operands. `a` may have fewer rows.
  void multiply(const View& a, const PackedWeights& w, const Context& context);
  const PackedWeights& next_packed() { return packed_.next(); }

  /// Holds samples of the output to the reference.
  Fault check() const;

 private:
  MatmulCase spec_;
  MatmulOptions options_;
  Tensor a_;
  Tensor w_;
  Rotation<PackedWeights> packed_;
  Output out_;
};

}  // namespace tilefold::bench
