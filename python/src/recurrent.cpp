#include "tilefold/recurrent.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "tensors.hpp"

namespace tilefold::python {
namespace {

using Optional = std::optional<HostArray>;

/// Cuts arrays whose first dimension is the batch into the views of each sequence.
class Sequences {
 public:
  Sequences(const char* op, const HostArray& first, const Optional& before, const Optional& after,
            const std::vector<HostArray>& snapshots)
      : op_(op),
        count_(first.ndim() == 0 ? 0 : first.shape_ptr()[0]),
        before_(before),
        after_(after) {
    for (std::int64_t index = 0; index < count_; ++index) {
      for (const HostArray& each : snapshots) snapshots_.push_back(view("a snapshot", each, index));
    }
  }

  std::int64_t count() const { return count_; }

  MutableView view(const char* name, const HostArray& array, std::int64_t index) const {
    const std::size_t rank = array.ndim();
    const std::int64_t* extents = array.shape_ptr();
    if (rank < 3 || rank > 4)
      detail::fail(op_, ": ", name, " has ", rank, " dimensions, with the batch first");
    if (extents[0] != count_)
      detail::fail(op_, ": ", name, " has a batch of ", extents[0], ", not ", count_);
    auto* bytes = static_cast<std::byte*>(const_cast<void*>(array.data()));
    if (array.size() > 0) bytes += index * array.stride(0) * std::int64_t(array.itemsize());
    MutableView result(
        float_format(array),
        rank == 4 ? Shape{extents[1], extents[2], extents[3]} : Shape{extents[1], extents[2]},
        bytes);
    result.strides = {array.stride(1), array.stride(rank - 2),
                      extents[rank - 1] > 1 ? array.stride(rank - 1) : 1};
    return result;
  }

  RecurrentState state(std::int64_t index) const {
    const std::size_t each = snapshots_.size() / count_;
    RecurrentState result = {.snapshots = std::span(snapshots_).subspan(index * each, each)};
    if (before_) result.before = view("state", *before_, index);
    if (after_) result.after = view("state", *after_, index);
    return result;
  }

 private:
  const char* op_;
  std::int64_t count_;
  const Optional& before_;
  const Optional& after_;
  std::vector<MutableView> snapshots_;
};

void run_delta_rule(const HostArray& query, const HostArray& key, const HostArray& value,
                    const HostArray& gate, const HostArray& beta, const HostArray& out,
                    const Optional& before, const Optional& after,
                    const std::vector<HostArray>& snapshots, std::optional<float> scale,
                    std::optional<float> norm_epsilon, const Optional& rates,
                    const Optional& gate_bias, bool sigmoid_beta, bool cyclic_heads, int threads) {
  const Sequences all("gated_delta_rule", value, before, after, snapshots);
  std::vector<DeltaSequence> batch(all.count());
  for (std::int64_t i = 0; i < all.count(); ++i) {
    batch[i] = {all.view("query", query, i),
                all.view("key", key, i),
                all.view("value", value, i),
                all.view("gate", gate, i),
                all.view("beta", beta, i),
                all.view("out", out, i),
                all.state(i)};
  }
  const DeltaOptions options = {scale,        norm_epsilon, rows_of(rates), rows_of(gate_bias),
                                sigmoid_beta, cyclic_heads};
  const nb::gil_scoped_release released;
  gated_delta_rule(batch, options, {.threads = threads});
}

void run_scan(const HostArray& x, const HostArray& step, const HostArray& b, const HostArray& c,
              const HostArray& out, const Optional& before, const Optional& after,
              const std::vector<HostArray>& snapshots, const HostArray& rates,
              const Optional& step_bias, const Optional& skip, bool softplus, float least_step,
              float most_step, int threads) {
  const Sequences all("mamba2_scan", x, before, after, snapshots);
  std::vector<ScanSequence> batch(all.count());
  for (std::int64_t i = 0; i < all.count(); ++i) {
    batch[i] = {all.view("x", x, i), all.view("step", step, i), all.view("b", b, i),
                all.view("c", c, i), all.view("out", out, i),   all.state(i)};
  }
  const ScanOptions options = {rows_of(rates), rows_of(step_bias), rows_of(skip),
                               softplus,       least_step,         most_step};
  const nb::gil_scoped_release released;
  mamba2_scan(batch, options, {.threads = threads});
}

void run_convolution(const HostArray& x, const HostArray& out, const Optional& before,
                     const Optional& after, const std::vector<HostArray>& snapshots,
                     const HostArray& weights, const Optional& bias, bool silu, int threads) {
  const Sequences all("causal_convolution", x, before, after, snapshots);
  std::vector<ConvolutionSequence> batch(all.count());
  for (std::int64_t i = 0; i < all.count(); ++i)
    batch[i] = {all.view("x", x, i), all.view("out", out, i), all.state(i)};
  const ConvolutionOptions options = {rows_of(weights), rows_of(bias), silu};
  const nb::gil_scoped_release released;
  causal_convolution(batch, options, {.threads = threads});
}

}  // namespace

void bind_recurrent(nb::module_& module) {
  using nb::arg;
  module.def("gated_delta_rule", &run_delta_rule, arg("query"), arg("key"), arg("value"),
             arg("gate"), arg("beta"), arg("out"), arg("before").none(), arg("after").none(),
             arg("snapshots"), arg("scale").none(), arg("norm_epsilon").none(), arg("rates").none(),
             arg("gate_bias").none(), arg("sigmoid_beta"), arg("cyclic_heads"), arg("threads"));
  module.def("mamba2_scan", &run_scan, arg("x"), arg("step"), arg("b"), arg("c"), arg("out"),
             arg("before").none(), arg("after").none(), arg("snapshots"), arg("rates"),
             arg("step_bias").none(), arg("skip").none(), arg("softplus"), arg("least_step"),
             arg("most_step"), arg("threads"));
  module.def("causal_convolution", &run_convolution, arg("x"), arg("out"), arg("before").none(),
             arg("after").none(), arg("snapshots"), arg("weights"), arg("bias").none(), arg("silu"),
             arg("threads"));
  module.def("gated_rms_norm", [](const HostArray& x, const HostArray& gains, const HostArray& gate,
                                  float epsilon, const HostArray& out, int threads) {
    const nb::gil_scoped_release released;
    gated_rms_norm(rows_of(x), rows_of(gains), rows_of(gate), epsilon, rows_of(out),
                   {.threads = threads});
  });
}

}  // namespace tilefold::python
