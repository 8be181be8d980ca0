#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <array>

#include "tensors.hpp"

namespace tilefold::python {
namespace {

using Extents = std::array<std::int64_t, 4>;

/// An array of `[B, heads, rows, columns]`, or one that broadcasts to that.
class Batched {
 public:
  Batched(const char* name, const HostArray& array, const Extents& extents, bool broadcasts)
      : array_(array), extents_(extents) {
    const std::size_t missing = extents.size() - array.ndim();
    bool fits = array.ndim() <= extents.size();
    for (std::size_t axis = 0; fits && axis < extents.size(); ++axis) {
      const std::int64_t count = axis < missing ? 1 : array.shape_ptr()[axis - missing];
      fits = count == extents[axis] || (broadcasts && count == 1);
      strides_[axis] = count > 1 ? array.stride(axis - missing) : 0;
    }
    if (extents[3] == 1) strides_[3] = 1;
    if (!fits) {
      detail::fail("attention: ", name, " has the shape ", shape_text(), ", but must ",
                   broadcasts ? "broadcast to [" : "be [", extents[0], ", ", extents[1], ", ",
                   extents[2], ", ", extents[3], "]");
    }
  }

  void* data(std::int64_t sequence) const {
    auto* bytes = static_cast<std::byte*>(const_cast<void*>(array_.data()));
    if (array_.size() == 0) return bytes;
    return bytes + sequence * strides_[0] * std::int64_t(array_.itemsize());
  }

  Strides strides() const { return {strides_[1], strides_[2], strides_[3]}; }

  /// With a format of blocks, the array holds their bytes.
  MutableView view(std::int64_t sequence, std::optional<Format> blocks = {}) const {
    const Format format = blocks ? *blocks : float_format(array_);
    const std::int64_t columns =
        extents_[3] / traits(format).block_elements * traits(format).block_values;
    MutableView result(format, {extents_[1], extents_[2], columns}, data(sequence));
    result.strides = strides();
    return result;
  }

 private:
  std::string shape_text() const {
    std::string text = "[";
    for (std::size_t axis = 0; axis < array_.ndim(); ++axis) {
      text += (axis == 0 ? "" : ", ") + std::to_string(array_.shape(axis));
    }
    return text + "]";
  }

  const HostArray& array_;
  Extents extents_;
  Extents strides_ = {};
};

Extents extents_of(const char* name, const HostArray& array) {
  const std::size_t rank = array.ndim();
  if (rank != 3 && rank != 4) detail::fail("attention: ", name, " must have 3 or 4 dimensions");
  const std::int64_t* end = array.shape_ptr() + rank;
  return {rank == 4 ? end[-4] : 1, end[-3], end[-2], end[-1]};
}

std::optional<Format> blocks_named(std::optional<std::string_view> name) {
  return name ? std::optional(parse_format(*name)) : std::nullopt;
}

void run_attention(const HostArray& query, const HostArray& key, const HostArray& value,
                   const HostArray& out, const std::optional<HostArray>& mask,
                   const std::optional<HostArray>& bias, const std::optional<HostArray>& sinks,
                   std::optional<float> scale, bool causal, std::int64_t window, float soft_cap,
                   int threads, const std::optional<HostArray>& slopes,
                   std::optional<std::string_view> key_blocks,
                   std::optional<std::string_view> value_blocks) {
  const auto [count, heads, queries, width] = extents_of("query", query);
  const Extents key_extents = extents_of("key", key);
  const std::int64_t key_heads = key_extents[1];
  const std::int64_t keys = key_extents[2];
  const std::int64_t value_width = extents_of("value", value)[3];
  const std::optional<Format> key_format = blocks_named(key_blocks);
  const std::optional<Format> value_format = blocks_named(value_blocks);
  const Batched q("query", query, {count, heads, queries, width}, false);
  const Batched k("key", key, {count, key_heads, keys, key_format ? key_extents[3] : width}, false);
  const Batched v("value", value, {count, key_heads, keys, value_width}, false);
  const Batched o("out", out, {count, heads, queries, v.view(0, value_format).shape.columns},
                  false);
  std::optional<Batched> m;
  std::optional<Batched> b;
  if (mask) m.emplace("mask", *mask, Extents{count, heads, queries, keys}, true);
  if (bias) b.emplace("bias", *bias, Extents{count, heads, queries, keys}, true);
  if (mask && mask->itemsize() != 1) detail::fail("attention: mask must be bool");

  std::vector<AttentionSequence> batch(count);
  for (std::int64_t i = 0; i < count; ++i) {
    batch[i] = {q.view(i), k.view(i, key_format), v.view(i, value_format), o.view(i)};
    if (m) batch[i].mask = {m->data(i), m->strides()};
    if (b) batch[i].bias = b->view(i);
  }
  const AttentionOptions options = {scale,    causal,         window,
                                    soft_cap, rows_of(sinks), rows_of(slopes)};
  const nb::gil_scoped_release released;
  attention(batch, options, {.threads = threads});
}

}  // namespace

void bind_attention(nb::module_& module) {
  module.def("attention", &run_attention, nb::arg("query"), nb::arg("key"), nb::arg("value"),
             nb::arg("out"), nb::arg("mask").none(), nb::arg("bias").none(),
             nb::arg("sinks").none(), nb::arg("scale").none(), nb::arg("causal"), nb::arg("window"),
             nb::arg("soft_cap"), nb::arg("threads"), nb::arg("slopes") = nb::none(),
             nb::arg("key_blocks") = nb::none(), nb::arg("value_blocks") = nb::none());
}

}  // namespace tilefold::python
