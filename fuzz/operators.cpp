// Makes up a call of an operator, and may spoil one of its views. Every view stays true to its
// memory unless the operator has to refuse it. A refused call must leave its output untouched, and
// an unspoiled one that is accepted must agree with the reference.
#include <cstring>
#include <deque>

#include "fuzz/fuzz.hpp"
#include "reference/elements.hpp"
#include "reference/experts.hpp"
#include "reference/matmul.hpp"
#include "reference/quantize.hpp"
#include "tests/support/array.hpp"
#include "tests/support/data.hpp"
#include "tests/support/executors.hpp"
#include "tilefold/tilefold.hpp"

namespace tilefold::fuzz {
namespace {

using test::Array;

class Caller {
 public:
  explicit Caller(Bytes input) : choose_(input), random_(choose_.below(256)) {
    context_.isa = choose_.isa();
    context_.executor = &executor_;
    context_.threads = choose_.one_in(32) ? -1 : static_cast<int>(choose_.below(6));
    context_.tuning.fold = !choose_.one_in(4);
    context_.tuning.row_schedule = enumerator(RowSchedule::split_columns);
  }

  void call() {
    switch (choose_.below(7)) {
      case 0:
        return call_quantize();
      case 1:
        return call_route();
      case 2:
        return call_experts();
      case 3:
        return call_dequantize();
      default:
        return call_matmul();
    }
  }

 private:
  std::int64_t size() {
    return choose_.one_in(2) ? choose_.below(70)
                             : choose_.among({32, 1, 2, 8, 33, 64, 130, 256, 288});
  }

  /// A size of K, which is often whole blocks of every type of ggml's.
  std::int64_t depth() { return choose_.one_in(4) ? 256 : size(); }

  /// Now and then one past the last.
  template <typename Enum>
  Enum enumerator(Enum last) {
    if (!choose_.one_in(64)) return choose_.up_to(last);
    spoiled_ = true;
    return static_cast<Enum>(static_cast<int>(last) + 1 + choose_.below(2) * 100);
  }

  Format weights_only_format() {
    return choose_.among({Format::nvfp4, Format::int4, Format::uint4, Format::fp8_e4m3});
  }
  Format any_format() {
    return choose_.one_in(16) ? weights_only_format() : choose_.up_to(Format::mxfp8_e5m2);
  }
  Format float_format() {
    return choose_.one_in(16) ? any_format() : choose_.up_to(Format::float16);
  }
  std::int64_t group_for(Format format) {
    return is_grouped(format) ? choose_.among({0, 0, 32, 64, 16, 1, 7, 96, 128}) : 0;
  }

  const Array& output(Format format, const Shape& shape) {
    const std::int64_t group = group_for(format);
    return arrays_.emplace_back(format, shape, group, choose_.up_to(test::Layout::reversed));
  }

  View input(Format format, const Shape& shape) {
    const MutableView view = output(format, shape).view();
    const test::Texture texture = choose_.up_to(test::Texture::hostile);
    reference::copy(test::random_tensor(random_, format, shape, texture, view.group), view);
    return view;
  }

  /// In any format, but for one of ggml's types where K is not whole blocks of it.
  View weights_of(const Shape& shape) {
    const Format format = choose_.up_to(formats().back());
    const bool fits = !is_blocks(format) || shape.columns % traits(format).block_values == 0;
    View view = input(fits ? format : any_format(), shape);
    // One scale for a whole tensor, or no global scale.
    if (choose_.one_in(8)) *choose_.among({&view.scale_strides, &view.extra_strides}) = {0, 0, 0};
    if (view.format != Format::uint4 && choose_.one_in(4)) view.extras = nullptr;
    return view;
  }

  template <typename Void>
  BasicView<Void> maybe_spoiled(BasicView<Void> view, bool checked = true) {
    if (spoiled_ || !choose_.one_in(16)) return view;
    spoiled_ = true;
    spoil(choose_, view, checked);
    return view;
  }

  PackedWeights pack_or_borrow(const View& weights, Gated gated) {
    const bool can_borrow = is_blocks(weights.format) || is_float(weights.format);
    const bool borrows = choose_.one_in(can_borrow ? 2 : 32);
    return borrows ? borrow(weights, {gated}) : pack(weights, {gated}, context_);
  }

  /// Exactly what was asked for, a byte less, or none.
  void give_workspace(std::size_t bytes) {
    if (bytes > 1 << 26 || choose_.one_in(2)) return;
    workspace_ = test::Guarded(bytes - (bytes > 0 && choose_.one_in(8) ? 1 : 0));
    context_.workspace = workspace_.bytes();
  }

  /// Whether there is a result to compare.
  template <typename Operator>
  bool attempt(const Array& out, const Operator& run) {
    const MutableView view = maybe_spoiled(out.view());
    const bool accepted = succeeds([&] { run(view); });
    require(accepted || out.untouched(), "a refused call writes nothing");
    return accepted && !spoiled_;
  }

  void call_quantize() {
    const Shape shape = {1 + choose_.below(2), choose_.below(5), size()};
    const View x = maybe_spoiled(input(float_format(), shape));
    QuantizeOptions options{enumerator(ScaleRule::search)};
    if (choose_.one_in(4)) {
      options.smooth_scales = maybe_spoiled(input(float_format(), {shape.columns}));
    }
    const Array& out = output(choose_.one_in(2) ? any_format() : weights_only_format(), shape);
    if (!attempt(out, [&](const MutableView& to) { quantize(x, to, options, context_); })) return;
    const Tensor expected = reference::quantize(x, out.view().format, out.view().group, options);
    require_match(reference::mismatch(expected.view(), out.view()));
    const Array& back = output(float_format(), shape);
    const View q = maybe_spoiled(out.view());
    attempt(back, [&](const MutableView& to) { dequantize(q, to, context_); });
  }

  void call_dequantize() {
    const View q = weights_of({1 + choose_.below(2), choose_.below(5), depth()});
    const Array& out = output(Format::float32, q.shape);
    const View given = maybe_spoiled(q);
    if (!attempt(out, [&](const MutableView& to) { dequantize(given, to, context_); })) return;
    require_match(reference::mismatch(reference::dequantize(q).view(), out.view()));
  }

  void call_route() {
    const Shape shape = {choose_.below(5), size()};
    const std::int64_t top_k = choose_.below(6);
    std::vector<std::int32_t> ids(shape.rows * top_k + (choose_.one_in(16) ? 1 : 0));
    std::vector<float> weights(shape.rows * top_k);
    const View logits = maybe_spoiled(input(float_format(), shape), false);
    route(logits, ids, weights,
          {choose_.one_in(16) ? choose_.extreme() : top_k, choose_.one_in(2)});
    for (const std::int32_t id : ids) require(id >= -1 && id < shape.columns, "an id is valid");
  }

  void call_experts() {
    const std::int64_t count = 1 + choose_.below(4);
    const std::int64_t hidden = depth();
    const std::int64_t inner = size();
    const std::int64_t tokens = choose_.below(6);
    ExpertsOptions options{enumerator(ActivationKind::relu2)};
    options.input_format = enumerator(InputFormat::mxfp8_e5m2);
    const std::int64_t rows = is_gated(options.activation.kind) ? 2 * inner : inner;
    const View gate_up = weights_of({count, rows, hidden});
    const View down = weights_of({count, hidden, inner + (choose_.one_in(32) ? 1 : 0)});
    if (choose_.one_in(2)) {
      options.gate_up_bias = maybe_spoiled(input(float_format(), {count, rows}));
    }
    if (choose_.one_in(2)) {
      options.down_bias = maybe_spoiled(input(float_format(), {count, hidden}));
    }
    const Gated gated = enumerator(Gated::interleaved);
    const PackedWeights first = pack_or_borrow(gate_up, gated);
    const Experts layer(first, pack_or_borrow(down, Gated::none), options);

    const std::int64_t top_k = choose_.below(4);
    std::vector<std::int32_t> ids(tokens * top_k);
    for (std::int32_t& id : ids) {
      id = static_cast<std::int32_t>(choose_.one_in(64) ? choose_.extreme()
                                                        : choose_.below(count + 2) - 1);
    }
    const std::vector<float> weights(ids.size() + (choose_.one_in(32) ? 1 : 0), 0.75F);
    const Routing routing{ids, weights, choose_.one_in(32) ? choose_.extreme() : top_k};
    const View x = maybe_spoiled(input(float_format(), {tokens, hidden}));
    const Array& out = output(float_format(), {tokens, hidden});
    const auto run = [&](const MutableView& to) {
      give_workspace(layer.workspace_size(x.shape.rows, routing.top_k, context_));
      layer(x, routing, to, context_);
    };
    if (!attempt(out, run)) return;
    require_match(
        reference::mismatch(reference::experts(x, gate_up, down, routing, options, gated), out));
  }

  std::vector<std::int64_t> group_list(Groups::Kind kind, std::int64_t count, std::int64_t total) {
    std::vector<std::int64_t> list;
    std::int64_t end = 0;
    for (std::int64_t group = 0; group < count; ++group) {
      const std::int64_t length = choose_.below(total - end + 1);
      end += length;
      if (kind == Groups::Kind::pairs) list.push_back(choose_.below(count));
      list.push_back(kind == Groups::Kind::ends ? end : length);
    }
    for (std::int64_t& entry : list) {
      if (choose_.one_in(16)) entry = choose_.one_in(2) ? choose_.extreme() : entry + 1;
    }
    if (choose_.one_in(16)) list.resize(choose_.below(8));
    return list;
  }

  MatmulOptions matmul_options(std::int64_t groups, std::int64_t n) {
    MatmulOptions options{enumerator(InputFormat::mxfp8_e5m2), enumerator(ScaleRule::search)};
    if (choose_.one_in(2)) options.activation = enumerator(ActivationKind::relu2);
    if (choose_.one_in(2)) {
      options.bias = maybe_spoiled(
          input(choose_.up_to(Format::int32), choose_.one_in(2) ? Shape{groups, n} : Shape{n}));
    }
    return options;
  }

  void call_matmul() {
    enum class Split : std::uint8_t { none, along_m, along_k };
    const Split split = choose_.up_to(Split::along_k);
    const std::int64_t count = split == Split::none ? 1 : choose_.below(5);
    const std::int64_t m = choose_.below(choose_.one_in(8) ? 40 : 9);
    const std::int64_t n = size();
    const std::int64_t k = depth();
    const View w = weights_of(split == Split::along_m ? Shape{count, n, k} : Shape{n, k});
    const Gated gated = enumerator(Gated::interleaved);
    const PackedWeights packed = pack_or_borrow(maybe_spoiled(w, false), gated);
    const View a = maybe_spoiled(input(any_format(), {m, k}));
    const Groups::Kind kind = enumerator(Groups::Kind::pairs);
    const std::vector<std::int64_t> list = group_list(kind, count, split == Split::along_k ? k : m);
    const Groups groups{kind, list};
    MatmulOptions options = matmul_options(count, n);
    const std::int64_t columns = is_gated(options.activation.kind) ? n / 2 : n;
    const Shape shape = split == Split::along_k ? Shape{count, m, columns} : Shape{m, columns};
    if (choose_.one_in(4)) options.residual = maybe_spoiled(input(float_format(), shape));
    const Array& out = output(any_format(), shape);

    const auto run = [&](const MutableView& to) {
      if (split == Split::along_m) {
        give_workspace(workspace_size(a, packed, groups, to, options, context_));
        return grouped_matmul(a, packed, groups, to, options, context_);
      }
      give_workspace(workspace_size(a, packed, to, options, context_));
      if (split == Split::none) return matmul(a, packed, to, options, context_);
      grouped_matmul_k(a, packed, groups, to, options, context_);
    };
    if (!attempt(out, run)) return;
    const Stage last = out.view().format == Format::int32 ? Stage::sum : Stage::residual;
    const reference::Expected expected =
        split == Split::none      ? reference::matmul(a, w, options, gated, last)
        : split == Split::along_m ? reference::grouped_matmul(a, w, groups, options, gated, last)
                                  : reference::grouped_matmul_k(a, w, groups, options, gated, last);
    require_match(reference::mismatch(expected, out, options.scale_rule));
  }

  Choices choose_;
  test::Random random_;
  test::TestExecutor executor_{5, test::Order::reversed};
  Context context_;
  test::Guarded workspace_;
  std::deque<Array> arrays_;
  bool spoiled_ = false;
};

}  // namespace

void operators(Bytes input) { Caller(input).call(); }

}  // namespace tilefold::fuzz
