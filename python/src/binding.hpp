// What the extensions share. They stay thin: Python turns the caller's arrays into Operands and
// allocates the results (tilefold/_operands.py), and a binding calls one function without the GIL.
//
// Python makes these objects through tilefold._native, and any extension can take them:
// Operand, Options, Activation, PackedWeights, Experts and Context. Each extension has its own copy
// of the library's process-wide settings, so it passes on the Context that it is given.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "support/fail.hpp"
#include "tilefold/tilefold.hpp"

namespace tilefold::python {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using Array = nb::ndarray<nb::ro>;

/// Contiguous memory of any rank.
template <typename T>
using List = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

template <typename T>
std::span<T> span_of(const List<T>& list) {
  return {list.data(), list.size()};
}

inline std::vector<std::int32_t> narrow_ids(const List<const std::int64_t>& ids) {
  std::vector<std::int32_t> narrow;
  narrow.reserve(ids.size());
  for (const std::int64_t id : span_of(ids)) {
    if (!std::in_range<std::int32_t>(id)) {
      detail::fail("Experts: expert id ", id, " is out of range");
    }
    narrow.push_back(static_cast<std::int32_t>(id));
  }
  return narrow;
}

/// A view, with the arrays that keep its memory alive.
struct Operand {
  Array data;
  Array scales;
  Array extras;
  MutableView memory;
  bool writable = false;

  View view() const { return memory; }
  const MutableView& mutable_view() const {
    if (!writable) detail::fail("the output is read-only");
    return memory;
  }
};

inline std::optional<View> view_of(const std::optional<Operand>& operand) {
  return operand ? std::optional(operand->view()) : std::nullopt;
}

/// MatmulOptions, with the operands that they point into.
struct Options {
  std::optional<Operand> bias;
  std::optional<Operand> residual;
  MatmulOptions value;
};

inline nb::tuple tuple_of(const Shape& shape) {
  if (shape.rank == 3) return nb::make_tuple(shape.matrices, shape.rows, shape.columns);
  if (shape.rank == 2) return nb::make_tuple(shape.rows, shape.columns);
  return nb::make_tuple(shape.columns);
}

/// Paths and what files say need not be UTF-8.
inline nb::object text_of(std::string_view bytes) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes with it.
  PyObject* text = PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "backslashreplace");
  if (text == nullptr) throw nb::python_error();
  return nb::steal(text);
}

inline std::optional<std::string_view> name_of(Gated gated) {
  return gated == Gated::none ? std::nullopt : std::optional(to_string(gated));
}

/// The parts of tilefold._native.
void bind_arrays(nb::module_& module);
void bind_operators(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_recurrent(nb::module_& module);
void bind_layers(nb::module_& module);
void bind_checkpoint(nb::module_& module);

}  // namespace tilefold::python
