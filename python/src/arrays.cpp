// Memory in and out: DLPack to NumPy and back, and NumPy to Operand.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

#include <array>
#include <memory>

#include "binding.hpp"

namespace tilefold::python {
namespace {

using nb::dlpack::dtype;

/// The memory of `source` as elements of `type`, which is as wide as its own.
template <typename... Traits, typename Source>
nb::object reinterpret(const Source& source, dtype type) {
  const std::vector<std::size_t> shape(source.shape_ptr(), source.shape_ptr() + source.ndim());
  auto held = std::make_unique<Source>(source);
  const nb::capsule owner(held.get(), [](void* it) noexcept { delete static_cast<Source*>(it); });
  const Source* owned = held.release();
  return nb::ndarray<Traits...>(const_cast<void*>(static_cast<const void*>(owned->data())),
                                shape.size(), shape.data(), owner, owned->stride_ptr(), type)
      .cast(nb::rv_policy::reference);
}

template <typename... Traits>
nb::tuple borrow(const nb::ndarray<Traits...>& source) {
  const dtype type = source.dtype();
  const int width = type.bits * type.lanes;
  if (width != 8 && width != 16 && width != 32 && width != 64) {
    detail::fail("elements of ", width, " bits are not supported");
  }
  if (source.data() == nullptr && source.size() > 0) detail::fail("the array has no memory");
  const dtype bits{static_cast<std::uint8_t>(nb::dlpack::dtype_code::UInt),
                   static_cast<std::uint8_t>(width), 1};
  return nb::make_tuple(reinterpret<nb::numpy, Traits...>(source, bits),
                        nb::make_tuple(type.code, type.bits, type.lanes));
}

/// The strides of `array`, having checked that it holds `columns` elements for each row of `shape`.
Strides strides_of(const Array& array, const Shape& shape, std::int64_t columns,
                   std::int64_t size) {
  std::array<std::int64_t, 3> extents = {1, 1, 1};
  std::array<std::int64_t, 3> steps = {0, 0, 1};
  const bool same_rank = array.is_valid() && array.ndim() == static_cast<std::size_t>(shape.rank);
  for (int i = 0; same_rank && i < shape.rank; ++i) {
    extents[3 - shape.rank + i] = array.shape_ptr()[i];
    steps[3 - shape.rank + i] = array.stride(i);
  }
  if (!same_rank || extents != std::array{shape.matrices, shape.rows, columns} ||
      static_cast<std::int64_t>(array.itemsize()) != size) {
    detail::fail("an array does not hold the data or the scales of ", shape, " values");
  }
  // NumPy leaves the stride of a lone element arbitrary.
  return {steps[0], steps[1], columns > 1 ? steps[2] : 1};
}

Operand make_operand(std::string_view format_name, const Array& data, const Array& scales,
                     const Array& extras, std::int64_t columns, std::int64_t group, bool writable) {
  const Format format = parse_format(format_name);
  const std::size_t rank = data.ndim();
  if (rank < 1 || rank > 3) detail::fail("expected 1 to 3 dimensions, got ", rank);
  const std::int64_t* extent = data.shape_ptr();
  const Shape shape = rank == 1   ? Shape{columns}
                      : rank == 2 ? Shape{extent[0], columns}
                                  : Shape{extent[0], extent[1], columns};
  MutableView view(format, shape, const_cast<void*>(data.data()), nullptr, group);
  view.strides = strides_of(data, shape, elements_per_row(format, columns), element_size(format));
  if (scale_size(format) > 0) {
    view.scale_strides =
        strides_of(scales, shape, scales_per_row(format, columns, group), scale_size(format));
    view.scales = const_cast<void*>(scales.data());
  }
  if (extra_size(format) > 0 && extras.is_valid()) {
    view.extra_strides =
        strides_of(extras, shape, extras_per_row(format, columns, group), extra_size(format));
    view.extras = const_cast<void*>(extras.data());
  }
  return {data, scales, extras, view, writable};
}

}  // namespace

void bind_arrays(nb::module_& module) {
  // The second overload is reached only by memory that is marked read-only.
  module.def("borrow", &borrow<>);
  module.def("borrow", &borrow<nb::ro>);
  module.def("lend", [](const nb::ndarray<>& bits, std::uint8_t code) {
    return reinterpret<nb::array_api>(bits, {code, bits.dtype().bits, 1});
  });

  module.def("row_sizes", [](std::string_view name, std::int64_t columns, std::int64_t group) {
    const Format format = parse_format(name);
    return std::pair(elements_per_row(format, columns), scales_per_row(format, columns, group));
  });

  nb::dict blocks;
  for (const Format format : formats()) {
    const FormatTraits its = traits(format);
    if (is_blocks(format)) blocks[its.name] = nb::make_tuple(its.block_values, its.block_elements);
  }
  module.attr("BLOCKS") = blocks;

  const nb::class_<Operand> operand_class(module, "Operand");
  module.def("operand", &make_operand, nb::arg("format"), nb::arg("data"), nb::arg("scales").none(),
             nb::arg("extras").none(), nb::arg("columns"), nb::arg("group"), nb::arg("writable"));
}

}  // namespace tilefold::python
