#include "tilefold/checkpoint.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "binding.hpp"
#include "checkpoint/fingerprint.hpp"
#include "checkpoint/gather.hpp"
#include "checkpoint/naming.hpp"

namespace tilefold::python {
namespace {

using namespace nb::literals;
using Path = std::filesystem::path;

/// Calls `callback`, which must outlive the result, and lets Ctrl-C cancel the work.
Progress progress_to(nb::handle callback) {
  return [callback](std::int64_t done, std::int64_t total) {
    const nb::gil_scoped_acquire acquired;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    callback(done, total);
  };
}

template <typename Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release released;
  return work();
}

nb::list texts_of(const std::vector<std::string>& texts) {
  nb::list list;
  for (const std::string& text : texts) list.append(text_of(text));
  return list;
}

nb::dict describe_layer(const Checkpoint& checkpoint, std::int64_t layer) {
  const LayerInfo info = without_gil([&] { return checkpoint.describe(layer); });
  nb::dict fields;
  fields["name"] = text_of(info.name);
  fields["expert_count"] = info.expert_count;
  fields["hidden_size"] = info.hidden_size;
  fields["intermediate_size"] = info.intermediate_size;
  fields["gate_up_format"] = to_string(info.gate_up_format);
  fields["down_format"] = to_string(info.down_format);
  fields["gated"] = name_of(info.gated);
  fields["activation"] = nb::cast(info.activation, nb::rv_policy::copy);
  fields["has_bias"] = info.has_bias;
  fields["has_router"] = info.has_router;
  fields["top_k"] = info.top_k > 0 ? std::optional(info.top_k) : std::nullopt;
  fields["nbytes"] = info.size_bytes;
  fields["notes"] = nb::tuple(texts_of(info.notes));
  fields["assumptions"] = nb::tuple(texts_of(info.assumptions));
  fields["has_shared_expert"] = info.has_shared_expert;
  fields["lacks_shared_expert"] = info.lacks_shared_expert;
  fields["dtypes"] = nb::tuple(texts_of(info.dtypes));
  fields["routing"] = info.routing;
  return fields;
}

nb::list list_tensors(const Checkpoint& checkpoint) {
  nb::list list;
  for (const TensorInfo& it : checkpoint.tensors()) {
    list.append(nb::make_tuple(text_of(it.name), text_of(it.dtype), nb::tuple(nb::cast(it.shape)),
                               it.size_bytes));
  }
  return list;
}

Experts load_layer(const Checkpoint& checkpoint, std::int64_t layer,
                   const std::optional<std::string>& format, std::int64_t group,
                   std::string_view input_format, const std::optional<std::string>& rule,
                   const std::optional<Activation>& activation, std::int64_t first_expert,
                   std::optional<std::int64_t> expert_count, nb::handle progress,
                   const Context& context) {
  const LoadOptions options{
      .format = format ? std::optional(parse_format(*format)) : std::nullopt,
      .group = group,
      .input_format = parse_input_format(input_format),
      .scale_rule = rule ? std::optional(parse_scale_rule(*rule)) : std::nullopt,
      .activation = activation,
      .first_expert = first_expert,
      .expert_count = expert_count,
      .progress = progress_to(progress)};
  return without_gil([&] { return checkpoint.load_experts(layer, options, context); });
}

/// The format, shape and group, and the bytes of the data, the scales and the extras.
nb::tuple read_module(const Checkpoint& checkpoint, std::string_view name) {
  auto held = std::make_unique<Tensor>(without_gil([&] { return checkpoint.read_weights(name); }));
  const nb::capsule owner(held.get(), [](void* it) noexcept { delete static_cast<Tensor*>(it); });
  const MutableView view = held.release()->view();
  const auto bytes = [&](void* data, std::int64_t per_row) {
    const std::size_t size = view.shape.matrices * view.shape.rows * per_row;
    return nb::ndarray<nb::numpy, std::uint8_t>(data, {size}, owner);
  };
  const std::int64_t k = view.shape.columns;
  return nb::make_tuple(
      to_string(view.format), tuple_of(view.shape), view.group,
      bytes(view.data, elements_per_row(view.format, k) * element_size(view.format)),
      bytes(view.scales, scales_per_row(view.format, k, view.group) * scale_size(view.format)),
      bytes(view.extras, extras_per_row(view.format, k, view.group) * extra_size(view.format)));
}

nb::tuple quantize_files(const Path& input, const Path& output, std::string_view format,
                         std::int64_t group, const std::optional<std::string>& linear_format,
                         std::int64_t linear_group, std::string_view rule,
                         const std::vector<std::string>& keep, bool tilefold_only,
                         nb::handle progress, const Context& context) {
  const QuantizeCheckpointOptions options{
      .format = parse_format(format),
      .group = group,
      .scale_rule = parse_scale_rule(rule),
      .keep = keep,
      .progress = progress_to(progress),
      .tilefold_only = tilefold_only,
      .linear_format = linear_format ? std::optional(parse_format(*linear_format)) : std::nullopt,
      .linear_group = linear_group};
  const auto result =
      without_gil([&] { return quantize_checkpoint(input, output, options, context); });
  nb::dict errors;
  for (const TensorReport& it : result.tensors) errors[text_of(it.name)] = it.error;
  return nb::make_tuple(result.layout, errors, result.input_bytes, result.output_bytes,
                        nb::tuple(texts_of(result.notes)), result.tilefold_only);
}

/// Safetensors files that another loader has chosen, as modules instead of layers.
class Files {
 public:
  /// With no paths, it only checks what the folder declares.
  Files(const Path& folder, const std::vector<Path>& paths)
      : store_(std::make_shared<detail::Store>(detail::open_store({folder, paths, {}}))) {
    if (!store_->config.refusal.empty()) detail::fail(store_->config.refusal);
  }

  bool quantized() const { return !store_->config.quant_method.empty(); }

  /// A module's weights as float32.
  nb::ndarray<nb::numpy, float> floats(const std::string& module) const {
    auto held =
        std::make_unique<Tensor>(dequantize(read_all(detail::find_weights(*store_, module))));
    const nb::capsule owner(held.get(), [](void* it) noexcept { delete static_cast<Tensor*>(it); });
    Tensor& values = *held.release();
    return {values.view().data, {values.size_bytes() / sizeof(float)}, owner};
  }

  nb::object config() const { return text_of(store_->config_text); }

  /// The name, type, shape and module of each.
  nb::list tensors() const {
    nb::list list;
    for (const auto& [name, it] : store_->tensors) {
      list.append(nb::make_tuple(text_of(name), text_of(it.dtype), nb::tuple(nb::cast(it.shape)),
                                 text_of(detail::module_of(name))));
    }
    return list;
  }

  /// The shape of a module's values, the names of the tensors that hold them, and the names of its
  /// static scales for activations.
  nb::tuple inspect(const std::string& module) const {
    const detail::StoredWeights weights = detail::find_weights(*store_, module);
    const auto names = [](const std::vector<const detail::StoredTensor*>& tensors) {
      nb::list list;
      for (const detail::StoredTensor* it : tensors) list.append(text_of(it->name));
      return list;
    };
    return nb::make_tuple(tuple_of(weights.shape), names(weights.tensors), names(weights.ignored));
  }

  bool is_zero(const std::string& name) const {
    const detail::StoredTensor* tensor = store_->find(name);
    return tensor != nullptr && tensor->is_zero();
  }

  /// A source is a module and whether it is transposed. `runs` has three numbers for each RowRun.
  PackedWeights pack(const std::vector<std::pair<std::string, bool>>& modules,
                     const List<const std::int64_t>& runs, const std::vector<std::int64_t>& sizes,
                     std::string_view gated, const std::optional<std::string>& format,
                     std::int64_t group, std::string_view rule, const Context& context) const {
    std::vector<detail::StoredWeights> sources;
    for (const auto& [module, transposed] : modules) {
      sources.push_back(detail::find_weights(*store_, module));
      if (transposed && is_float(sources.back().format)) sources.back().transpose();
    }
    std::vector<detail::RowRun> rows;
    for (auto rest = span_of(runs); rest.size() >= 3; rest = rest.subspan(3)) {
      rows.push_back({static_cast<std::size_t>(rest[0]), rest[1], rest[2]});
    }
    const Shape shape =
        sizes.size() == 3 ? Shape{sizes[0], sizes[1], sizes[2]} : Shape{sizes.at(0), sizes.at(1)};
    const LoadOptions options{
        .format = format ? std::optional(parse_format(*format)) : std::nullopt,
        .group = group,
        .scale_rule = parse_scale_rule(rule)};
    return without_gil([&] {
      return detail::pack_rows(sources, rows, shape, parse_gated(gated), options, context);
    });
  }

 private:
  std::shared_ptr<const detail::Store> store_;
};

}  // namespace

void bind_checkpoint(nb::module_& module) {
  nb::class_<Files>(module, "Files")
      .def(nb::init<const Path&, const std::vector<Path>&>())
      .def_prop_ro("quantized", &Files::quantized)
      .def("floats", &Files::floats)
      .def_prop_ro("config", &Files::config)
      .def("tensors", &Files::tensors)
      .def("inspect", &Files::inspect)
      .def("is_zero", &Files::is_zero)
      .def("pack", &Files::pack, "modules"_a, "runs"_a, "shape"_a, "gated"_a, "format"_a.none(),
           "group"_a, "scale_rule"_a, "context"_a);

  nb::class_<Router>(module, "Router")
      .def_prop_ro("expert_count", &Router::expert_count)
      .def_prop_ro("top_k", &Router::top_k)
      .def_prop_ro("hidden_size", &Router::hidden_size)
      .def("__call__", [](const Router& router, const Operand& x, const List<std::int32_t>& ids,
                          const List<float>& weights, const Context& context) {
        without_gil([&] { return router(x.view(), span_of(ids), span_of(weights), context); });
      });

  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(nb::init<const Path&, std::string_view, const ModelSettings&>())
      .def_prop_ro("container", &Checkpoint::container)
      .def_prop_ro("model_type", [](const Checkpoint& it) { return text_of(it.model_type()); })
      .def_prop_ro("quantization", [](const Checkpoint& it) { return text_of(it.quantization()); })
      .def_prop_ro("files", &Checkpoint::files)
      .def_prop_ro("stacks", [](const Checkpoint& it) { return texts_of(it.stacks()); })
      .def_prop_ro("layers", &Checkpoint::layers)
      .def("tensors", &list_tensors)
      .def("describe", &describe_layer)
      .def("load_experts", &load_layer, "layer"_a, "format"_a.none(), "group"_a, "input_format"_a,
           "scale_rule"_a.none(), "activation"_a.none(), "first_expert"_a, "expert_count"_a.none(),
           "progress"_a, "context"_a)
      .def("load_router", &Checkpoint::load_router, "layer"_a, "top_k"_a.none(), WithoutGil())
      .def(
          "fingerprint",
          [](const Checkpoint& it, std::int64_t layer) { return detail::fingerprint(it, layer); },
          WithoutGil())
      .def("shared_experts", &Checkpoint::shared_experts)
      .def("read_weights", &read_module);

  module.def("quantize_checkpoint", &quantize_files, "input"_a, "output"_a, "format"_a, "group"_a,
             "linear_format"_a.none(), "linear_group"_a, "scale_rule"_a, "keep"_a,
             "tilefold_only"_a, "progress"_a, "context"_a);
}

}  // namespace tilefold::python
