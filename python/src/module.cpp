// The module itself: its error type and the process-wide settings.
#include <nanobind/stl/string_view.h>

#include "binding.hpp"

namespace tilefold::python {
namespace {

void translate(const std::exception_ptr& exception, void* type) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    PyErr_SetObject(static_cast<PyObject*>(type), text_of(error.what()).ptr());
  }
}

void bind_error(nb::module_& module) {
  PyObject* type = PyErr_NewExceptionWithDoc(
      "tilefold.Error", "Bad input. The message names the cause, and nothing was written.",
      PyExc_ValueError, nullptr);
  if (type == nullptr) throw nb::python_error();
  module.attr("Error") = nb::handle(type);
  nb::register_exception_translator(translate, type);
}

void bind_runtime(nb::module_& module) {
  module.attr("version") = version();
  module.def("threads", &threads, "The number of threads that an operator uses.");
  module.def("set_threads", &set_threads, nb::arg("count"),
             "Sets the number of threads. 0 restores TILEFOLD_THREADS, or else the usable cores.");
  module.def(
      "isa", [] { return to_string(isa()); }, "The name of the instruction set in use.");
  module.def(
      "set_isa", [](std::string_view name) { set_isa(parse_isa(name)); }, nb::arg("name"),
      "Chooses one of supported_isas().");
  module.def(
      "supported_isas",
      [] {
        nb::list names;
        for (const Isa each : supported_isas()) names.append(to_string(each));
        return names;
      },
      "The instruction sets that this processor runs, from the slowest to the fastest.");
  module.def("release_workspace", &release_workspace,
             "Frees the scratch memory that the calling thread keeps between calls.");

  nb::class_<Context>(module, "Context")
      .def(
          "__init__",
          [](Context* self, int count) { new (self) Context{.threads = count, .isa = isa()}; },
          nb::arg("threads") = 0);
}

}  // namespace
}  // namespace tilefold::python

NB_MODULE(_native, module) {
  using namespace tilefold::python;
  // Weights that a program still holds at exit are no leak.
  nb::set_leak_warnings(false);
  bind_error(module);
  bind_runtime(module);
  bind_arrays(module);
  bind_operators(module);
  bind_attention(module);
  bind_recurrent(module);
  bind_layers(module);
  bind_checkpoint(module);
}
