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

detail::Pointwise parse_pointwise(std::string_view name) {
  using enum detail::Pointwise;
  for (const auto& [its_name, function] :
       {std::pair("sigmoid", sigmoid), std::pair("silu", silu), std::pair("gelu", gelu),
        std::pair("gelu_tanh", gelu_tanh)}) {
    if (name == its_name) return function;
  }
  detail::fail("pointwise: there is no function ", name);
}

}  // namespace

void bind_layers(nb::module_& module) {
  module.def("linear_layer", &linear_layer, nb::arg("x"), nb::arg("weights"),
             nb::arg("bias").none(), nb::arg("out"), nb::arg("activation"), nb::arg("input_format"),
             nb::arg("scale_rule"), nb::arg("threads"));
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
