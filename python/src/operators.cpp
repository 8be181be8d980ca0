#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "classes.hpp"

namespace tilefold::python {
namespace {

using Text = std::string_view;

void bind_quantize(nb::module_& module) {
  module.def(
      "quantize",
      [](const Operand& x, const Operand& out, Text rule, const std::optional<Operand>& smooth,
         const Context& context) {
        const nb::gil_scoped_release released;
        quantize(x.view(), out.mutable_view(), {parse_scale_rule(rule), view_of(smooth)}, context);
      },
      nb::arg("x"), nb::arg("out"), nb::arg("scale_rule"), nb::arg("smooth_scales").none(),
      nb::arg("context"));
  module.def(
      "dequantize",
      [](const Operand& q, const Operand& out, const Context& context) {
        dequantize(q.view(), out.mutable_view(), context);
      },
      WithoutGil());
}

void bind_pack(nb::module_& module) {
  bind_weights<PackedWeights>(module).def_prop_ro(
      "parts", &PackedWeights::parts, "The gate and the up that were joined, or else just these.");
  module.attr("PackedWeights").attr("__module__") = "tilefold";

  module.def(
      "pack",
      [](const Operand& weights, Text gated, const Context& context) {
        return pack(weights.view(), {parse_gated(gated)}, context);
      },
      WithoutGil());
  module.def("borrow_weights", [](const Operand& weights, Text gated) {
    return tilefold::borrow(weights.view(), {parse_gated(gated)},
                            std::make_shared<Operand>(weights));
  });
  module.def("join", &join);
  module.def("pack_each",
             [](const std::vector<Operand>& matrices, Text gated, const Context& context) {
               const nb::gil_scoped_release released;
               return pack(
                   std::ssize(matrices), [&](std::int64_t i) { return matrices[i].view(); },
                   {parse_gated(gated)}, context);
             });
}

template <auto multiply>
void grouped(const Operand& a, const PackedWeights& w, Text kind,
             const List<const std::int64_t>& list, const Operand& out, const Options& options,
             const Context& context) {
  // A copy, which no other thread can change once the operator has checked it.
  const std::vector<std::int64_t> own(list.data(), list.data() + list.size());
  const nb::gil_scoped_release released;
  multiply(a.view(), w, groups_of(kind, own), out.mutable_view(), options.value, context);
}

void bind_matmul(nb::module_& module) {
  nb::class_<Activation>(module, "Activation")
      .def("__init__",
           [](Activation* self, Text name, float alpha, float limit, float shift) {
             new (self) Activation(parse_activation(name), alpha, limit, shift);
           })
      .def_prop_ro("name", [](const Activation& it) { return to_string(it.kind); })
      .def_prop_ro("is_gated", [](const Activation& it) { return is_gated(it.kind); })
      .def_ro("alpha", &Activation::alpha)
      .def_ro("limit", &Activation::limit)
      .def_ro("shift", &Activation::shift);

  nb::class_<Options>(module, "Options")
      .def(
          "__init__",
          [](Options* self, Text input_format, Text rule, const std::optional<Operand>& bias,
             const Activation& activation, const std::optional<Operand>& residual) {
            const MatmulOptions value{parse_input_format(input_format), parse_scale_rule(rule),
                                      view_of(bias), activation, view_of(residual)};
            new (self) Options{bias, residual, value};
          },
          nb::arg("input_format"), nb::arg("scale_rule"), nb::arg("bias").none(),
          nb::arg("activation"), nb::arg("residual").none());

  module.def(
      "matmul",
      [](const Operand& a, const PackedWeights& w, const Operand& out, const Options& options,
         const Context& context) {
        matmul(a.view(), w, out.mutable_view(), options.value, context);
      },
      WithoutGil());
  module.def("matmul_list", [](const ProblemList<PackedWeights>& list, const Context& context) {
    const auto problems = problems_of<Problem>(list);
    const nb::gil_scoped_release released;
    matmul(problems, context);
  });
  module.def("grouped_matmul", &grouped<grouped_matmul>);
  module.def("grouped_matmul_k", &grouped<grouped_matmul_k>);
}

void run_experts(const Experts& experts, const Operand& x, const List<const std::int64_t>& ids,
                 const List<const float>& weights, std::int64_t top_k, const Operand& out,
                 const Context& context) {
  const nb::gil_scoped_release released;
  experts(x.view(), {narrow_ids(ids), span_of(weights), top_k}, out.mutable_view(), context);
}

void route_by(const Operand& logits, const List<std::int32_t>& ids, const List<float>& weights,
              std::int64_t top_k, bool normalize, Text scores, const List<const float>& bias,
              bool select_by_logits, std::int64_t groups, std::int64_t top_groups,
              std::int64_t group_top_k, float scale, const List<const float>& expert_scales) {
  const nb::gil_scoped_release released;
  route(logits.view(), span_of(ids), span_of(weights),
        {top_k, normalize, parse_scores(scores), span_of(bias), select_by_logits, groups,
         top_groups, group_top_k, scale, span_of(expert_scales)});
}

void bind_experts(nb::module_& module) {
  bind_layer<Experts>(module)
      .def(
          "__init__",
          [](Experts* self, const PackedWeights& gate_up, const PackedWeights& down,
             const Activation& activation, const std::optional<Operand>& gate_up_bias,
             const std::optional<Operand>& down_bias, Text input_format, Text rule,
             const Context& /*context*/) {
            new (self) Experts(gate_up, down,
                               {activation, view_of(gate_up_bias), view_of(down_bias),
                                parse_input_format(input_format), parse_scale_rule(rule)});
          },
          nb::arg("gate_up"), nb::arg("down"), nb::arg("activation"),
          nb::arg("gate_up_bias").none(), nb::arg("down_bias").none(), nb::arg("input_format"),
          nb::arg("scale_rule"), nb::arg("context"))
      .def_prop_ro("weigh_inputs", [](const Experts& it) { return it.options().weigh_inputs; })
      .def("weighing_inputs",
           [](const Experts& it) {
             ExpertsOptions options = it.options();
             options.weigh_inputs = true;
             return Experts(it.gate_up(), it.down(), options);
           })
      .def("__call__", &run_experts);

  module.def("route",
             [](const Operand& logits, const List<std::int32_t>& ids, const List<float>& weights,
                std::int64_t top_k, bool normalize, const Context& /*context*/) {
               const nb::gil_scoped_release released;
               route(logits.view(), span_of(ids), span_of(weights), {top_k, normalize});
             });
  module.def("route_by", &route_by);
}

}  // namespace

void bind_operators(nb::module_& module) {
  bind_quantize(module);
  bind_pack(module);
  bind_matmul(module);
  bind_experts(module);
}

}  // namespace tilefold::python
