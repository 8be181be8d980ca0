// What the bindings of the CPU's operators and of the GPU's have in common.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <tuple>

#include "binding.hpp"

namespace tilefold::python {

inline Groups groups_of(std::string_view kind, std::span<const std::int64_t> list) {
  if (kind == "counts") return Groups::counts(list);
  return kind == "ends" ? Groups::ends(list) : Groups::pairs(list);
}

template <typename Weights>
using ProblemList = std::vector<std::tuple<Operand, Weights, Operand, Options>>;

template <typename AnyProblem, typename Weights>
std::vector<AnyProblem> problems_of(const ProblemList<Weights>& list) {
  std::vector<AnyProblem> problems;
  problems.reserve(list.size());
  for (const auto& [a, w, out, options] : list) {
    problems.push_back({a.view(), w, out.mutable_view(), options.value});
  }
  return problems;
}

template <typename Weights>
std::optional<std::int64_t> group_of(const Weights& w) {
  const std::int64_t span = scale_span(w.format(), w.group());
  return span > 0 ? std::optional(span) : std::nullopt;
}

template <typename Weights>
nb::class_<Weights> bind_weights(nb::module_& module) {
  return nb::class_<Weights>(module, "PackedWeights", nb::is_weak_referenceable(),
                             "Immutable weights in the kernels' order, made by tilefold.pack.")
      .def_prop_ro("format", [](const Weights& w) { return to_string(w.format()); })
      .def_prop_ro(
          "shape", [](const Weights& w) { return tuple_of(w.shape()); }, "(N, K) or (E, N, K).")
      .def_prop_ro("group", &group_of<Weights>,
                   "The values that share a scale, or None for a whole row.")
      .def_prop_ro(
          "gated", [](const Weights& w) { return name_of(w.gated()); },
          "'halves', 'interleaved' or None.")
      .def_prop_ro("nbytes", &Weights::size_bytes)
      .def("__copy__", [](nb::object self) { return self; })
      .def("__deepcopy__", [](nb::object self, nb::handle /*memo*/) { return self; })
      .def("__reduce__",
           [](nb::handle /*self*/) {
             throw nb::type_error(
                 "packed weights cannot be pickled: save the Quantized that they were packed from");
           })
      .def("__repr__", [](const Weights& w) {
        return nb::str("PackedWeights(format={!r}, shape={}, group={}, gated={!r})")
            .format(to_string(w.format()), tuple_of(w.shape()), group_of(w), name_of(w.gated()));
      });
}

/// The properties of an expert layer.
template <typename Layer>
nb::class_<Layer> bind_layer(nb::module_& module) {
  return nb::class_<Layer>(module, "Experts")
      .def_prop_ro("gate_up", &Layer::gate_up, nb::rv_policy::copy)
      .def_prop_ro("down", &Layer::down, nb::rv_policy::copy)
      .def_prop_ro("expert_count", &Layer::expert_count)
      .def_prop_ro("hidden_size", &Layer::hidden_size)
      .def_prop_ro("intermediate_size", &Layer::intermediate_size)
      .def_prop_ro("activation", [](const Layer& it) { return it.options().activation; })
      .def_prop_ro("input_format",
                   [](const Layer& it) { return to_string(it.options().input_format); });
}

}  // namespace tilefold::python
