#include <nanobind/stl/optional.h>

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

  MutableView view(std::int64_t sequence) const {
    MutableView result(float_format(array_), {extents_[1], extents_[2], extents_[3]},
                       data(sequence));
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

void run_attention(const HostArray& query, const HostArray& key, const HostArray& value,
                   const HostArray& out, const std::optional<HostArray>& mask,
                   const std::optional<HostArray>& bias, const std::optional<HostArray>& sinks,
                   std::optional<float> scale, bool causal, std::int64_t window, float soft_cap,
                   int threads) {
  const auto [count, heads, queries, width] = extents_of("query", query);
  const Extents key_extents = extents_of("key", key);
  const std::int64_t key_heads = key_extents[1];
  const std::int64_t keys = key_extents[2];
  const std::int64_t value_width = extents_of("value", value)[3];
  const Batched q("query", query, {count, heads, queries, width}, false);
  const Batched k("key", key, {count, key_heads, keys, width}, false);
  const Batched v("value", value, {count, key_heads, keys, value_width}, false);
  const Batched o("out", out, {count, heads, queries, value_width}, false);
  std::optional<Batched> m;
  std::optional<Batched> b;
  if (mask) m.emplace("mask", *mask, Extents{count, heads, queries, keys}, true);
  if (bias) b.emplace("bias", *bias, Extents{count, heads, queries, keys}, true);
  if (mask && mask->itemsize() != 1) detail::fail("attention: mask must be bool");

  std::vector<AttentionSequence> batch(count);
  for (std::int64_t i = 0; i < count; ++i) {
    batch[i] = {q.view(i), k.view(i), v.view(i), o.view(i)};
    if (m) batch[i].mask = {m->data(i), m->strides()};
    if (b) batch[i].bias = b->view(i);
  }
  const AttentionOptions options = {scale, causal, window, soft_cap, rows_of(sinks)};
  const nb::gil_scoped_release released;
  attention(batch, options, {.threads = threads});
}

}  // namespace

void bind_attention(nb::module_& module) {
  module.def("attention", &run_attention, nb::arg("query"), nb::arg("key"), nb::arg("value"),
             nb::arg("out"), nb::arg("mask").none(), nb::arg("bias").none(),
             nb::arg("sinks").none(), nb::arg("scale").none(), nb::arg("causal"), nb::arg("window"),
             nb::arg("soft_cap"), nb::arg("threads"));
}

}  // namespace tilefold::python
