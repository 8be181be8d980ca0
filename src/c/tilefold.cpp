// The C interface. It translates its arguments, and leaves all but null pointers for the operators
// to check.
#include "tilefold/tilefold.h"

#include <array>
#include <cstdio>
#include <new>
#include <string>

#include "tilefold/tilefold.hpp"

// NOLINTBEGIN(readability-identifier-naming)
struct tilefold_weights {
  tilefold::PackedWeights packed;
};

struct tilefold_experts {
  tilefold::Experts layer;
};
// NOLINTEND(readability-identifier-naming)

namespace {

using namespace tilefold;

/// Of a fixed size, so that it can report a lack of memory.
thread_local std::array<char, 1024> last_error;

template <typename Work>
tilefold_status guarded(const Work& work) noexcept {
  const auto failed = [](tilefold_status status, const char* text) {
    std::snprintf(last_error.data(), last_error.size(), "%s", text);
    return status;
  };
  try {
    work();
    return TILEFOLD_OK;
  } catch (const Error& error) {
    return failed(TILEFOLD_BAD_INPUT, error.what());
  } catch (const std::bad_alloc&) {
    return failed(TILEFOLD_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return failed(TILEFOLD_FAILED, error.what());
  }
}

template <typename T>
T& required(const char* name, T* pointer) {
  if (pointer == nullptr) throw Error(std::string(name) + " is null");
  return *pointer;
}

template <typename T>
T or_defaults(const T* options) {
  return options == nullptr ? T{} : *options;
}

template <typename T>
std::span<const T> list_of(const char* name, const T* data, std::int64_t rows,
                           std::int64_t columns = 1) {
  std::int64_t size = 0;
  if (rows < 0 || columns < 0 || __builtin_mul_overflow(rows, columns, &size)) {
    throw Error(std::string(name) + " cannot be " + to_string(Shape{rows, columns}));
  }
  if (size == 0) return {};
  return {&required(name, data), std::size_t(size)};
}

template <typename Void, typename Operand>
BasicView<Void> view_of(const Operand& operand, const Shape& shape) {
  BasicView<Void> view(operand.format == nullptr ? Format::float32 : parse_format(operand.format),
                       shape, operand.data, operand.scales, operand.group);
  if (operand.row_stride != 0) {
    view.strides.row = operand.row_stride;
    // Unsigned, so that a shape too large to exist reaches the operator that refuses it.
    view.strides.matrix =
        std::int64_t(std::uint64_t(operand.rows) * std::uint64_t(operand.row_stride));
  }
  return view;
}

View input(const char* name, const tilefold_input* pointer) {
  const tilefold_input& in = required(name, pointer);
  View view = view_of<const void>(
      in, in.matrices == 0 ? Shape{in.rows, in.columns} : Shape{in.matrices, in.rows, in.columns});
  // In a program built before these formats, the struct ends earlier.
  if (extra_size(view.format) > 0) view.extras = in.extras;
  return view;
}

std::optional<View> optional_input(const tilefold_input* pointer) {
  return pointer == nullptr ? std::nullopt : std::optional(input("", pointer));
}

MutableView output(const tilefold_output* pointer) {
  const tilefold_output& out = required("out", pointer);
  return view_of<void>(out, {out.rows, out.columns});
}

InputFormat input_format(const char* name) {
  return name == nullptr ? InputFormat::precise : parse_input_format(name);
}

Activation activation(const tilefold_activation& given, ActivationKind by_default) {
  const ActivationKind kind = given.kind == nullptr ? by_default : parse_activation(given.kind);
  if (given.alpha == 0 && given.limit == 0 && given.shift == 0) return kind;
  return {kind, given.alpha, given.limit, given.shift};
}

/// Calls `multiply(a, w, out, options, context)`.
template <typename Multiply>
tilefold_status any_matmul(const tilefold_input* a, const tilefold_weights* w,
                           const tilefold_output* out, const tilefold_matmul_options* options,
                           const Multiply& multiply) {
  return guarded([&] {
    const tilefold_matmul_options given = or_defaults(options);
    multiply(input("a", a), required("w", w).packed, output(out),
             MatmulOptions{.input_format = input_format(given.input_format),
                           .bias = optional_input(given.bias),
                           .activation = activation(given.activation, ActivationKind::none),
                           .residual = optional_input(given.residual)},
             Context{.threads = given.threads});
  });
}

/// Stores a new handle to what `make` returns, or null if it fails.
template <typename Handle, typename Make>
tilefold_status create(Handle** result, const Make& make) {
  return guarded([&] {
    required("result", result) = nullptr;
    *result = new Handle{make()};
  });
}

}  // namespace

const char* tilefold_last_error() { return last_error.data(); }

const char* tilefold_version() { return version().data(); }

tilefold_status tilefold_pack(const tilefold_input* weights, const char* gated, int threads,
                              tilefold_weights** result) {
  return create(result, [&] {
    return pack(input("weights", weights), {gated == nullptr ? Gated::none : parse_gated(gated)},
                {.threads = threads});
  });
}

tilefold_status tilefold_borrow(const tilefold_input* weights, const char* gated,
                                tilefold_weights** result) {
  return create(result, [&] {
    return borrow(input("weights", weights), {gated == nullptr ? Gated::none : parse_gated(gated)});
  });
}

tilefold_status tilefold_join(const tilefold_weights* gate, const tilefold_weights* up,
                              tilefold_weights** result) {
  return create(result,
                [&] { return join(required("gate", gate).packed, required("up", up).packed); });
}

void tilefold_free_weights(tilefold_weights* weights) { delete weights; }

tilefold_status tilefold_matmul(const tilefold_input* a, const tilefold_weights* w,
                                const tilefold_output* out,
                                const tilefold_matmul_options* options) {
  return any_matmul(a, w, out, options, [](const auto&... arguments) { matmul(arguments...); });
}

tilefold_status tilefold_grouped_matmul(const tilefold_input* a, const tilefold_weights* w,
                                        const int64_t* counts, int64_t groups,
                                        const tilefold_output* out,
                                        const tilefold_matmul_options* options) {
  return any_matmul(
      a, w, out, options, [&](const View& x, const auto& packed, const auto&... rest) {
        grouped_matmul(x, packed, Groups::counts(list_of("counts", counts, groups)), rest...);
      });
}

tilefold_status tilefold_indexed_matmul(const tilefold_input* a, const tilefold_weights* w,
                                        const int32_t* ids, const tilefold_output* out,
                                        const tilefold_matmul_options* options) {
  return any_matmul(a, w, out, options,
                    [&](const View& x, const auto& packed, const auto&... rest) {
                      indexed_matmul(x, packed, list_of("ids", ids, out->rows), rest...);
                    });
}

tilefold_status tilefold_make_experts(const tilefold_weights* gate_up, const tilefold_weights* down,
                                      const tilefold_experts_options* options,
                                      tilefold_experts** result) {
  return create(result, [&] {
    const tilefold_experts_options given = or_defaults(options);
    return Experts(required("gate_up", gate_up).packed, required("down", down).packed,
                   {.activation = activation(given.activation, ActivationKind::swiglu),
                    .gate_up_bias = optional_input(given.gate_up_bias),
                    .down_bias = optional_input(given.down_bias),
                    .input_format = input_format(given.input_format)});
  });
}

tilefold_status tilefold_run_experts(const tilefold_experts* experts, const tilefold_input* x,
                                     const int32_t* ids, const float* weights, int64_t top_k,
                                     const tilefold_output* out, int threads) {
  return guarded([&] {
    const View rows = input("x", x);
    const Routing routing = {list_of("ids", ids, x->rows, top_k),
                             list_of("weights", weights, x->rows, top_k), top_k};
    required("experts", experts).layer(rows, routing, output(out), {.threads = threads});
  });
}

void tilefold_free_experts(tilefold_experts* experts) { delete experts; }
