// Makes up calls of tilefold.h, and may spoil one name, size or pointer. A refused call must say
// why and write nothing, and an unspoiled one that is accepted must agree with the reference.
#include <deque>
#include <memory>

#include "fuzz/fuzz.hpp"
#include "reference/experts.hpp"
#include "reference/matmul.hpp"
#include "tests/support/array.hpp"
#include "tests/support/data.hpp"
#include "tilefold/tilefold.h"

namespace tilefold::fuzz {
namespace {

class CallerInC {
 public:
  explicit CallerInC(Bytes input) : choose_(input), random_(choose_.below(256)) {}

  void call() { choose_.one_in(3) ? call_experts() : call_matmul(); }

 private:
  /// An operand as the reference takes it, and as the header does.
  struct Input {
    View view;
    const tilefold_input* given = nullptr;
  };
  using Weights = std::shared_ptr<tilefold_weights>;

  bool spoil() { return !spoiled_ && (spoiled_ = choose_.one_in(128)); }

  template <typename T>
  T* maybe_null(T* pointer) {
    return spoil() ? nullptr : pointer;
  }

  /// Null may stand for the default.
  template <typename Enum>
  const char* name(Enum value, Enum by_default) {
    std::string& text = names_.emplace_back(to_string(value));
    if (spoil()) {
      // Printable, since a message repeats the caller's own text as it is.
      text.append(choose_.among({1, 2000}), choose_.among({' ', '%', 's', '0'}));
      return text.c_str();
    }
    return value == by_default && choose_.one_in(2) ? nullptr : text.c_str();
  }

  int threads() { return spoil() ? -1 : choose_.among({1, 1, 2}); }
  std::int64_t size() { return choose_.among({64, 32, 256, 2, 33, 96, 0}); }
  Format float_format() { return choose_.up_to(Format::float16); }
  std::int64_t group_for(Format format) {
    return is_grouped(format) ? choose_.among({0, 32, 64, 96}) : 0;
  }

  /// Only the sizes that another operand states too may grow beyond the memory.
  template <typename Operand>
  void maybe_spoil(Operand& operand, bool checked) {
    operand.data = maybe_null(operand.data);
    operand.scales = maybe_null(operand.scales);
    if (spoil()) operand.rows = choose_.among<std::int64_t>({-1, INT64_MIN});
    if (spoil()) operand.columns = checked ? choose_.extreme() : -1;
    if (spoil()) operand.group = choose_.extreme();
  }

  Input input(Format format, const Shape& shape, bool checked = true) {
    const std::int64_t group = group_for(format);
    const Tensor values =
        test::random_tensor(random_, format, shape, choose_.up_to(test::Texture::hostile), group);
    const View view = arrays_.emplace_back(values).view();
    tilefold_input& given = inputs_.emplace_back();
    given.format = name(format, Format::float32);
    given.matrices = shape.rank == 3 ? shape.matrices : 0;
    given.rows = shape.rows;
    given.columns = shape.columns;
    given.data = view.data;
    given.scales = view.scales;
    given.group = group;
    given.extras = maybe_null(view.extras);
    if (choose_.one_in(2)) {
      const View all_rows(format, {shape.matrices * shape.rows, shape.columns}, view.data,
                          view.scales, group, view.extras);
      const View padded = arrays_.emplace_back(all_rows, test::Layout::padded).view();
      given.data = padded.data;
      given.row_stride = padded.strides.row;
    }
    maybe_spoil(given, checked);
    return {view, maybe_null(&given)};
  }

  const tilefold_input* maybe_floats(std::optional<View>& view, const Shape& shape) {
    if (!choose_.one_in(2)) return nullptr;
    const Input floats = input(float_format(), shape);
    view = floats.view;
    return floats.given;
  }

  tilefold_activation activation(Activation& chosen, ActivationKind by_default) {
    chosen = choose_.up_to(ActivationKind::relu2);
    if (choose_.one_in(2)) return {name(chosen.kind, by_default), 0, 0, 0};
    chosen = {chosen.kind, 1.5F, 3, 0.5F};
    return {name(chosen.kind, by_default), chosen.alpha, chosen.limit, chosen.shift};
  }

  Input weights(const Shape& shape) {
    const Format format = choose_.up_to(formats().back());
    const bool fits = !is_blocks(format) || shape.columns % traits(format).block_values == 0;
    return input(fits ? format : float_format(), shape, false);
  }

  /// Ends the input with an Error, unless the call was accepted.
  static void check(tilefold_status status, bool wrote) {
    if (status == TILEFOLD_OK) return;
    require(status == TILEFOLD_BAD_INPUT && !wrote, "a refusal is bad input, and writes nothing");
    throw Error(tilefold_last_error());
  }

  template <typename Handle, typename Make>
  std::shared_ptr<Handle> create(void (*destroy)(Handle*), const Make& make) {
    Handle* handle = nullptr;
    const tilefold_status status = make(maybe_null(&handle));
    check(status, handle != nullptr);
    return {handle, destroy};
  }

  Weights packed(const Input& w, Gated gated = Gated::none) {
    const char* layout = name(gated, Gated::none);
    const int count = threads();
    return create(tilefold_free_weights,
                  [&](auto result) { return tilefold_pack(w.given, layout, count, result); });
  }

  template <typename Run, typename Expect>
  void compare(Format format, const Shape& shape, const Run& run, const Expect& expect) {
    const bool padded = is_float(format) && choose_.one_in(2);
    const test::Array out(format, shape, group_for(format),
                          padded ? test::Layout::padded : test::Layout::contiguous);
    const MutableView& view = out.view();
    tilefold_output given = {name(format, Format::float32), shape.rows,  shape.columns, view.data,
                             padded ? view.strides.row : 0, view.scales, view.group};
    maybe_spoil(given, true);
    const tilefold_status status = run(maybe_null(&given));
    check(status, !out.untouched());
    if (spoiled_) return;
    require(out.gaps_untouched(), "no stray writes");
    const std::optional<std::string> mismatch = reference::mismatch(expect(), out);
    require(!mismatch, "the result is right: " + mismatch.value_or(""));
  }

  std::vector<std::int32_t> expert_ids(std::int64_t slots, std::int64_t experts) {
    std::vector<std::int32_t> ids(slots);
    for (std::int32_t& id : ids) id = static_cast<std::int32_t>(choose_.below(experts + 1) - 1);
    if (slots > 0 && spoil()) ids.back() = static_cast<std::int32_t>(choose_.extreme());
    return ids;
  }

  void call_matmul() {
    enum class Kind : std::uint8_t { plain, grouped, indexed };
    const Kind kind = choose_.up_to(Kind::indexed);
    const std::int64_t count = kind == Kind::plain ? 1 : 1 + choose_.below(3);
    const std::int64_t m = choose_.below(6);
    const std::int64_t n = size();
    const std::int64_t k = size();
    MatmulOptions options{choose_.up_to(InputFormat::mxfp8_e5m2)};
    tilefold_matmul_options given = {
        name(options.input_format, InputFormat::precise), maybe_floats(options.bias, {count, n}),
        activation(options.activation, ActivationKind::none), nullptr, threads()};
    const bool has_gate = is_gated(options.activation.kind);
    const Gated gated = has_gate ? choose_.up_to(Gated::interleaved) : Gated::none;
    const Input w = weights(kind == Kind::plain ? Shape{n, k} : Shape{count, n, k});
    const Weights handle = packed(w, gated);
    const Input a = input(choose_.one_in(2) ? Format::int8 : float_format(), {m, k});
    const Shape shape = {kind == Kind::indexed ? 2 * m : m, has_gate ? n / 2 : n};
    if (kind != Kind::indexed) given.residual = maybe_floats(options.residual, shape);
    std::vector<std::int64_t> counts(count, m / count);
    counts.back() += spoil() ? choose_.extreme() / 2 : m % count;
    const std::vector<std::int32_t> ids = expert_ids(shape.rows, count);

    const auto run = [&](const tilefold_output* out) {
      const tilefold_weights* by = maybe_null(handle.get());
      if (kind == Kind::plain) return tilefold_matmul(a.given, by, out, &given);
      if (kind == Kind::indexed) {
        return tilefold_indexed_matmul(a.given, by, maybe_null(ids.data()), out, &given);
      }
      const std::int64_t groups = spoil() ? choose_.below(3) - 1 : count;
      return tilefold_grouped_matmul(a.given, by, maybe_null(counts.data()), groups, out, &given);
    };
    compare(choose_.one_in(4) ? Format::int8 : float_format(), shape, run, [&] {
      if (kind == Kind::plain) return reference::matmul(a.view, w.view, options, gated);
      if (kind == Kind::grouped) {
        return reference::grouped_matmul(a.view, w.view, Groups::counts(counts), options, gated);
      }
      reference::Expected all(shape);
      for (std::int64_t slot = 0; slot < shape.rows; ++slot) {
        if (ids[slot] < 0) continue;
        const std::array<std::int64_t, 2> pair = {ids[slot], 1};
        const reference::Expected row = reference::grouped_matmul(
            a.view.rows(slot / 2, 1), w.view, Groups::pairs(pair), options, gated);
        std::ranges::copy(row.estimates, all.estimates.begin() + slot * shape.columns);
      }
      return all;
    });
  }

  void call_experts() {
    const std::int64_t count = 1 + choose_.below(3);
    const std::int64_t hidden = size();
    const std::int64_t inner = size();
    ExpertsOptions options;
    options.input_format = choose_.up_to(InputFormat::mxfp8_e5m2);
    tilefold_experts_options given = {name(options.input_format, InputFormat::precise),
                                      activation(options.activation, ActivationKind::swiglu),
                                      nullptr, maybe_floats(options.down_bias, {count, hidden})};
    const bool has_gate = is_gated(options.activation.kind);
    const std::int64_t rows = has_gate ? 2 * inner : inner;
    given.gate_up_bias = maybe_floats(options.gate_up_bias, {count, rows});
    const bool joined = has_gate && choose_.one_in(2);
    const Gated gated = has_gate ? Gated::halves : Gated::none;
    const Input first = weights({count, joined ? inner : rows, hidden});
    Weights gate_up = packed(first, joined ? Gated::none : gated);
    std::optional<View> up;
    if (joined) {
      const Input second = weights(first.view.shape);
      up = second.view;
      const Weights other = packed(second);
      gate_up = create(tilefold_free_weights, [&](auto result) {
        return tilefold_join(gate_up.get(), maybe_null(other.get()), result);
      });
    }
    const Input down = weights({count, hidden, inner});
    const auto layer = create(tilefold_free_experts, [&](auto result) {
      return tilefold_make_experts(maybe_null(gate_up.get()), packed(down).get(), &given, result);
    });
    gate_up.reset();

    const Input x = input(float_format(), {choose_.below(5), hidden});
    const std::int64_t top_k = choose_.below(4);
    const std::vector<std::int32_t> ids = expert_ids(x.view.shape.rows * top_k, count);
    const std::vector<float> shares(ids.size(), 0.75F);
    const auto run = [&](const tilefold_output* out) {
      return tilefold_run_experts(maybe_null(layer.get()), x.given, maybe_null(ids.data()),
                                  maybe_null(shares.data()), spoil() ? -1 : top_k, out, threads());
    };
    compare(float_format(), x.view.shape, run, [&] {
      return reference::experts(x.view, first.view, down.view, {ids, shares, top_k}, options, gated,
                                up);
    });
  }

  Choices choose_;
  test::Random random_;
  std::deque<std::string> names_;
  std::deque<test::Array> arrays_;
  std::deque<tilefold_input> inputs_;
  bool spoiled_ = false;
};

}  // namespace

void c_header(Bytes input) { CallerInC(input).call(); }

}  // namespace tilefold::fuzz
