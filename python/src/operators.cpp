#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "binding.hpp"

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

std::optional<std::int64_t> group_of(const PackedWeights& w) {
  if (is_mx(w.format())) return mx_block;
  return w.group() > 0 ? std::optional(w.group()) : std::nullopt;
}

void bind_pack(nb::module_& module) {
  nb::class_<PackedWeights>(module, "PackedWeights", nb::is_weak_referenceable(),
                            "Immutable weights in the kernels' order, made by tilefold.pack.")
      .def_prop_ro("format", [](const PackedWeights& w) { return to_string(w.format()); })
      .def_prop_ro(
          "shape", [](const PackedWeights& w) { return tuple_of(w.shape()); },
          "(N, K) or (E, N, K).")
      .def_prop_ro("group", &group_of, "The values that share a scale, or None for a whole row.")
      .def_prop_ro(
          "gated", [](const PackedWeights& w) { return name_of(w.gated()); },
          "'halves', 'interleaved' or None.")
      .def_prop_ro("nbytes", &PackedWeights::size_bytes)
      .def("__copy__", [](nb::object self) { return self; })
      .def("__deepcopy__", [](nb::object self, nb::handle /*memo*/) { return self; })
      .def("__reduce__",
           [](nb::handle /*self*/) {
             throw nb::type_error(
                 "packed weights cannot be pickled: save the Quantized that they were packed from");
           })
      .def("__repr__", [](const PackedWeights& w) {
        return nb::str("PackedWeights(format={!r}, shape={}, group={}, gated={!r})")
            .format(to_string(w.format()), tuple_of(w.shape()), group_of(w), name_of(w.gated()));
      });
  module.attr("PackedWeights").attr("__module__") = "tilefold";

  module.def(
      "pack",
      [](const Operand& weights, Text gated, const Context& context) {
        return pack(weights.view(), {parse_gated(gated)}, context);
      },
      WithoutGil());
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
  const Groups groups = kind == "counts" ? Groups::counts(own)
                        : kind == "ends" ? Groups::ends(own)
                                         : Groups::pairs(own);
  const nb::gil_scoped_release released;
  multiply(a.view(), w, groups, out.mutable_view(), options.value, context);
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
  module.def("matmul_list",
             [](const std::vector<std::tuple<Operand, PackedWeights, Operand, Options>>& list,
                const Context& context) {
               std::vector<Problem> problems;
               problems.reserve(list.size());
               for (const auto& [a, w, out, options] : list) {
                 problems.push_back({a.view(), w, out.mutable_view(), options.value});
               }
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
  std::vector<std::int32_t> narrow;
  narrow.reserve(ids.size());
  for (const std::int64_t id : span_of(ids)) {
    if (!std::in_range<std::int32_t>(id)) {
      detail::fail("Experts: expert id ", id, " is out of range");
    }
    narrow.push_back(static_cast<std::int32_t>(id));
  }
  experts(x.view(), {narrow, span_of(weights), top_k}, out.mutable_view(), context);
}

void bind_experts(nb::module_& module) {
  nb::class_<Experts>(module, "Experts")
      .def(
          "__init__",
          [](Experts* self, const PackedWeights& gate_up, const PackedWeights& down,
             const Activation& activation, const std::optional<Operand>& gate_up_bias,
             const std::optional<Operand>& down_bias, Text input_format, Text rule) {
            new (self) Experts(gate_up, down,
                               {activation, view_of(gate_up_bias), view_of(down_bias),
                                parse_input_format(input_format), parse_scale_rule(rule)});
          },
          nb::arg("gate_up"), nb::arg("down"), nb::arg("activation"),
          nb::arg("gate_up_bias").none(), nb::arg("down_bias").none(), nb::arg("input_format"),
          nb::arg("scale_rule"))
      .def("__call__", &run_experts)
      .def_prop_ro("gate_up", &Experts::gate_up, nb::rv_policy::copy)
      .def_prop_ro("down", &Experts::down, nb::rv_policy::copy)
      .def_prop_ro("expert_count", &Experts::expert_count)
      .def_prop_ro("hidden_size", &Experts::hidden_size)
      .def_prop_ro("intermediate_size", &Experts::intermediate_size)
      .def_prop_ro("activation", [](const Experts& it) { return it.options().activation; })
      .def_prop_ro("input_format",
                   [](const Experts& it) { return to_string(it.options().input_format); });

  module.def("route", [](const Operand& logits, const List<std::int32_t>& ids,
                         const List<float>& weights, std::int64_t top_k, bool normalize) {
    const nb::gil_scoped_release released;
    route(logits.view(), span_of(ids), span_of(weights), {top_k, normalize});
  });
}

}  // namespace

void bind_operators(nb::module_& module) {
  bind_quantize(module);
  bind_pack(module);
  bind_matmul(module);
  bind_experts(module);
}

}  // namespace tilefold::python
