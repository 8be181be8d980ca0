// The operators of operators.cpp on a GPU, under the same names. They only queue work, so all but
// the ones that wait keep the GIL, which the workspace's allocator needs.
#include "tilefold/cuda.hpp"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "classes.hpp"

namespace tilefold::python {
namespace {

using Name = std::string_view;

template <typename T>
using DeviceList = nb::ndarray<T, nb::c_contig>;

template <typename T>
std::span<T> device_span(const DeviceList<T>& list) {
  return {list.data(), list.size()};
}

/// PyTorch's stream and allocator, as addresses.
struct TorchContext {
  std::uintptr_t stream;
  nb::callable allocate;

  cuda::Context get() const { return {std::bit_cast<cuda::Stream>(stream)}; }

  template <typename Query>
  cuda::Context with_workspace(const Query& workspace_size) const {
    cuda::Context context = get();
    std::size_t size = 0;
    try {
      size = workspace_size();
    } catch (const Error&) {
      return context;  // the operator refuses the same arguments, under its own name
    }
    context.workspace = {std::bit_cast<std::byte*>(nb::cast<std::uintptr_t>(allocate(size))), size};
    return context;
  }
};

void bind_gpu_weights(nb::module_& module) {
  module.def(
      "quantize",
      [](const Operand& x, const Operand& out, Name rule, const std::optional<Operand>& smooth,
         const TorchContext& context) {
        const QuantizeOptions options{parse_scale_rule(rule), view_of(smooth)};
        cuda::quantize(x.view(), out.mutable_view(), options, context.get());
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  module.def("dequantize", [](const Operand& q, const Operand& out, const TorchContext& context) {
    cuda::dequantize(q.view(), out.mutable_view(), context.get());
  });

  bind_weights<cuda::PackedWeights>(module)
      .def_prop_ro("is_cuda", [](nb::handle /*self*/) { return true; })
      .def_prop_ro("device", &cuda::PackedWeights::device, "The number of the GPU.");
  module.def("pack", [](const Operand& weights, Name gated, const TorchContext& context) {
    const nb::gil_scoped_release released;
    return cuda::pack(weights.view(), {parse_gated(gated)}, context.get());
  });
  module.def("pack_each",
             [](const std::vector<Operand>& matrices, Name gated, const TorchContext& context) {
               const auto matrix = [&](std::int64_t i) { return matrices[i].view(); };
               const nb::gil_scoped_release released;
               return cuda::pack(std::ssize(matrices), matrix, {parse_gated(gated)}, context.get());
             });
}

template <auto multiply>
void grouped_on_gpu(const Operand& a, const cuda::PackedWeights& w, Name kind,
                    const DeviceList<const std::int64_t>& list, const Operand& out,
                    const Options& options, const TorchContext& context) {
  const Groups groups = groups_of(kind, device_span(list));
  multiply(a.view(), w, groups, out.mutable_view(), options.value, context.with_workspace([&] {
    return cuda::workspace_size(a.view(), w, groups, out.view(), options.value);
  }));
}

void bind_gpu_matmul(nb::module_& module) {
  module.def("matmul", [](const Operand& a, const cuda::PackedWeights& w, const Operand& out,
                          const Options& options, const TorchContext& context) {
    cuda::matmul(a.view(), w, out.mutable_view(), options.value, context.with_workspace([&] {
      return cuda::workspace_size(a.view(), w, out.view(), options.value);
    }));
  });
  module.def("matmul_list", [](const ProblemList<cuda::PackedWeights>& list,
                               const TorchContext& context) {
    const auto problems = problems_of<cuda::Problem>(list);
    cuda::matmul(problems, context.with_workspace([&] { return cuda::workspace_size(problems); }));
  });
  module.def("grouped_matmul", &grouped_on_gpu<cuda::grouped_matmul>);
  module.def("grouped_matmul_k", &grouped_on_gpu<cuda::grouped_matmul_k>);
}

void bind_gpu_experts(nb::module_& module) {
  bind_layer<cuda::Experts>(module)
      .def(
          "__init__",
          [](cuda::Experts* self, const cuda::PackedWeights& gate_up,
             const cuda::PackedWeights& down, const Activation& activation,
             const std::optional<Operand>& gate_up_bias, const std::optional<Operand>& down_bias,
             Name input_format, Name rule, const TorchContext& context) {
            const ExpertsOptions options{activation, view_of(gate_up_bias), view_of(down_bias),
                                         parse_input_format(input_format), parse_scale_rule(rule)};
            new (self) cuda::Experts(gate_up, down, options, context.get());
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(),
          nb::arg())
      .def("__call__",
           [](const cuda::Experts& layer, const Operand& x,
              const DeviceList<const std::int32_t>& ids, const DeviceList<const float>& weights,
              std::int64_t top_k, const Operand& out, const TorchContext& context) {
             layer(x.view(), {device_span(ids), device_span(weights), top_k}, out.mutable_view(),
                   context.with_workspace(
                       [&] { return layer.workspace_size(x.memory.shape.rows, top_k); }));
           });
  module.def("route", [](const Operand& logits, const DeviceList<std::int32_t>& ids,
                         const DeviceList<float>& weights, std::int64_t top_k, bool normalize,
                         const TorchContext& context) {
    cuda::route(logits.view(), device_span(ids), device_span(weights), {top_k, normalize},
                context.get());
  });
}

}  // namespace
}  // namespace tilefold::python

NB_MODULE(_cuda, module) {
  using namespace tilefold::python;
  const nb::exception<tilefold::cuda::DeviceError> error(module, "DeviceError", PyExc_RuntimeError);
  nb::class_<TorchContext>(module, "Context").def(nb::init<std::uintptr_t, nb::callable>());
  module.def("initialize", &tilefold::cuda::initialize, WithoutGil());
  module.def(
      "check_status", [] { tilefold::cuda::check_status(); }, WithoutGil());
  bind_gpu_weights(module);
  bind_gpu_matmul(module);
  bind_gpu_experts(module);
}
