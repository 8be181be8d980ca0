// tilefold._distributed. A communicator arrives as its Fortran handle, which is an integer in every
// MPI. tilefold/distributed.py builds each argument beforehand, so that no conversion here can fail
// on one rank alone.
#include "tilefold/distributed.hpp"

#include <nanobind/stl/string.h>

#include <array>

#include "binding.hpp"

namespace tilefold::python {
namespace {

template <auto operation>
void multiply(const Operand& x, const PackedWeights& w, const Operand& out, MPI_Fint comm,
              const Options& options, const distributed::Pipeline& pipeline,
              const Context& context) {
  operation(x.view(), w, out.mutable_view(), MPI_Comm_f2c(comm), options.value, pipeline, context);
}

std::string library_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  return text.data();
}

void bind_spread_experts(nb::module_& module) {
  using Layer = distributed::Experts;
  const auto create = [](Layer* self, const Experts& local, MPI_Fint comm) {
    new (self) Layer(local, MPI_Comm_f2c(comm));
  };
  const auto call = [](const Layer& layer, const Operand& x, const List<const std::int32_t>& ids,
                       const List<const float>& weights, std::int64_t top_k, const Operand& out,
                       const Context& context) {
    layer(x.view(), {span_of(ids), span_of(weights), top_k}, out.mutable_view(), context);
  };
  nb::class_<Layer>(module, "Experts")
      .def("__init__", create, WithoutGil())
      .def("__call__", call, WithoutGil())
      .def_prop_ro("expert_count", &Layer::expert_count)
      .def_prop_ro("first_expert", &Layer::first_expert);
}

}  // namespace

NB_MODULE(_distributed, module) {
  nb::class_<distributed::Pipeline>(module, "Pipeline").def(nb::init<std::int64_t, std::int64_t>());
  module.def("library_version", library_version);
  module.def("all_to_all_matmul", multiply<distributed::all_to_all_matmul>, WithoutGil());
  module.def("matmul_all_to_all", multiply<distributed::matmul_all_to_all>, WithoutGil());
  module.def(
      "refuse",
      [](MPI_Fint comm, const std::string& message) {
        distributed::together(MPI_Comm_f2c(comm), [&] { throw Error(message); });
      },
      WithoutGil());
  bind_spread_experts(module);
}

}  // namespace tilefold::python
