// What the modules of tilefold.torch and tilefold.transformers call.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <utility>

#include "ops/float_layers.hpp"
#include "tensors.hpp"

namespace tilefold::python {
namespace {

void linear_layer(const HostArray& x, const PackedWeights& weights,
                  const std::optional<HostArray>& bias, const HostArray& out,
                  const Activation& activation, std::string_view input_format,
                  std::string_view scale_rule, int threads) {
  const MatmulOptions options = {parse_input_format(input_format), parse_scale_rule(scale_rule),
                                 rows_of(bias), activation};
  const nb::gil_scoped_release released;
  matmul(rows_of(x), weights, rows_of(out), options, {.threads = threads});
}

void experts_layer(const Experts& experts, const HostArray& x, const List<const std::int64_t>& ids,
                   const List<const float>& weights, std::int64_t top_k, const HostArray& out,
                   int threads) {
  const nb::gil_scoped_release released;
  experts(rows_of(x), {narrow_ids(ids), span_of(weights), top_k}, rows_of(out),
          {.threads = threads});
}

/// `x * cos + rotate_half(x) * sin` for float32 of `[B, H, T, D]`, with angles of `[B or 1, T, D]`.
/// Returns false for anything else.
bool rotate_halves(const HostArray& x, const HostArray& cos, const HostArray& sin,
                   const HostArray& out) {
  const auto has_rows = [&](const HostArray& it, std::size_t rank) {
    return it.dtype() == nb::dtype<float>() && it.ndim() == rank && it.stride(rank - 1) == 1 &&
           it.shape(rank - 1) == x.shape(3) && it.shape(rank - 2) == x.shape(2) &&
           (it.shape(0) == x.shape(0) || (rank == 3 && it.shape(0) == 1));
  };
  if (!has_rows(x, 4) || !has_rows(out, 4) || !has_rows(cos, 3) || !has_rows(sin, 3) ||
      out.shape(1) != x.shape(1) || x.shape(3) % 2 != 0) {
    return false;
  }
  const std::int64_t* extents = x.shape_ptr();
  const std::int64_t half = extents[3] / 2;
  for (std::int64_t i = 0; i < extents[0] * extents[2]; ++i) {
    const auto row = [&](const HostArray& it, std::int64_t head) {
      return static_cast<float*>(const_cast<void*>(it.data())) +
             i / extents[2] % it.shape_ptr()[0] * it.stride(0) + head * it.stride(1) +
             i % extents[2] * it.stride(it.ndim() - 2);
    };
    const float* c = row(cos, 0);
    const float* s = row(sin, 0);
    for (std::int64_t head = 0; head < extents[1]; ++head) {
      const float* from = row(x, head);
      float* to = row(out, head);
      for (std::int64_t k = 0; k < half; ++k) to[k] = from[k] * c[k] - from[k + half] * s[k];
      for (std::int64_t k = half; k < 2 * half; ++k) to[k] = from[k] * c[k] + from[k - half] * s[k];
    }
  }
  return true;
}

detail::Pointwise parse_pointwise(std::string_view name) {
  using enum detail::Pointwise;
  for (const auto& [its_name, function] :
       {std::pair("sigmoid", sigmoid), std::pair("silu", silu), std::pair("gelu", gelu),
        std::pair("gelu_tanh", gelu_tanh), std::pair("softplus", softplus)}) {
    if (name == its_name) return function;
  }
  detail::fail("pointwise: there is no function ", name);
}

}  // namespace

void bind_layers(nb::module_& module) {
  module.def("linear_layer", &linear_layer, nb::arg("x"), nb::arg("weights"),
             nb::arg("bias").none(), nb::arg("out"), nb::arg("activation"), nb::arg("input_format"),
             nb::arg("scale_rule"), nb::arg("threads"));
  module.def("rotate_halves", &rotate_halves, WithoutGil());
  module.def("experts_layer", &experts_layer);
  module.def(
      "float_linear",
      [](const HostArray& x, const HostArray& weights, const std::optional<HostArray>& bias,
         const HostArray& out, int threads) {
        const nb::gil_scoped_release released;
        float_linear(rows_of(x), rows_of(weights), rows_of(bias), rows_of(out),
                     {.threads = threads});
      },
      nb::arg("x"), nb::arg("weights"), nb::arg("bias").none(), nb::arg("out"), nb::arg("threads"));
  module.def("pointwise", [](std::string_view name, const HostArray& x, const HostArray& out,
                             int threads) {
    const nb::gil_scoped_release released;
    detail::pointwise(parse_pointwise(name), rows_of(x), rows_of(out), {.threads = threads});
  });
  module.def("rms_norm", [](const HostArray& x, const HostArray& gains, float shift, float epsilon,
                            const HostArray& out, int threads) {
    const nb::gil_scoped_release released;
    detail::rms_norm(rows_of(x), rows_of(gains), shift, epsilon, rows_of(out),
                     {.threads = threads});
  });
}

}  // namespace tilefold::python
