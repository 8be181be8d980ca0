#include "cuda/check.hpp"
#include "cuda/initialize.hpp"
#include "cuda/multiply.hpp"
#include "ops/check_experts.hpp"

namespace tilefold {
namespace detail::gpu {

struct Layer {
  cuda::PackedWeights gate_up;
  cuda::PackedWeights down;
  /// Its biases point into `biases`.
  ExpertsOptions options;
  std::vector<DeviceTensor> biases = {};

  void keep(std::optional<View>& bias, cuda::Stream stream) {
    if (!bias) return;
    refuse_capture("Experts", stream);
    const Tensor floats = dequantize(HostView(*bias, stream).view(), {.threads = 1});
    bias = biases.emplace_back("Experts", floats, stream).view();
  }

  /// The first multiplication gathers the tokens, and the second's quantizer applies the
  /// activation.
  void enqueue(Queue& queue, const View& x, const Routing& routing, const MutableView& out) const {
    const Index slots = x.shape.rows * routing.top_k;
    if (slots > max_rows) {
      fail("Experts: there are ", slots, " slots, but the GPU's limit is ", max_rows);
    }
    const Index experts = down.shape().matrices;
    const SortSlots sort{.ids = routing.ids.data(),
                         .slots = slots,
                         .top_k = routing.top_k,
                         .experts = experts,
                         .status = queue.status(),
                         .ends = queue.take<Index>(experts),
                         .valid_rows = queue.take<Index>(1),
                         .rows = queue.take<std::int32_t>(slots),
                         .tokens = queue.take<std::int32_t>(slots)};
    const auto projection = [&](const RowSource& rows, const cuda::PackedWeights& w,
                                const std::optional<View>& bias) {
      const MutableView results = queue.take_matrix(Format::float32, slots, w.shape().rows);
      return Multiplication{.a = rows,
                            .rows = slots,
                            .input_format = options.input_format,
                            .scale_rule = options.scale_rule,
                            .w = w.internals(),
                            .grouping = Grouping::along_m,
                            .groups = {Groups::Kind::ends, sort.ends, experts, experts, slots},
                            .epilogue = {bias.value_or(View()), results},
                            .valid_rows = sort.valid_rows};
    };
    const Multiplication first =
        projection({x, sort.tokens, sort.valid_rows}, gate_up, options.gate_up_bias);
    const Multiplication second = projection({.values = first.epilogue.out,
                                              .valid_rows = sort.valid_rows,
                                              .activation = options.activation,
                                              .interleaved = gate_up.gated() == Gated::interleaved},
                                             down, options.down_bias);
    const CombineSlots combine{rows_of(second.epilogue.out), sort.rows, routing.weights.data(),
                               routing.top_k, out};
    const Index height =
        std::min(fused_height(first, x.shape.rows), fused_height(second, x.shape.rows));
    if (slots <= SortAndConvert::max_slots && height > 0) {
      return enqueue_fused(queue, height, sort, first, second, combine);
    }
    queue.launch(sort);
    multiply(queue, first);
    multiply(queue, second);
    queue.launch(combine);
  }

 private:
  /// The same steps in four launches. Both products share one list of tiles.
  static void enqueue_fused(Queue& queue, Index height, const SortSlots& sort,
                            const Multiplication& first, const Multiplication& second,
                            const CombineSlots& combine) {
    Tiles tiles = Tiles::of_groups(sort.slots, height, sort.experts);
    auto* list = queue.take<RowTile>(tiles.max_count);
    auto* listed = queue.take<Index>(1);
    tiles.list = list;
    tiles.listed = listed;
    const Index column_tiles = divide_up(combine.out.shape.columns, NarrowSums::width);
    auto* arrivals = queue.take<Index>(column_tiles);
    queue.with_scratch([&] {
      const FusedSteps steps(queue, first, tiles, sort.ids);
      queue.launch(
          SortAndConvert{steps.prepare, sort, int(height), list, listed, arrivals, column_tiles});
      steps.launch_product(queue);
    });
    FusedSteps steps(queue, second, tiles, sort.ids);
    steps.sequel.combine = combine;
    steps.sequel.arrivals = arrivals;
    queue.launch(steps.prepare);
    steps.launch_product(queue);
  }
};

}  // namespace detail::gpu

namespace cuda {

using namespace detail;
using namespace detail::gpu;

Routing route(const View& logits, std::span<std::int32_t> ids, std::span<float> weights,
              const RouteOptions& options, const Context& context) {
  check_route(logits, ids, weights, options.top_k);
  if (!is_plain_softmax(options)) {
    fail("route: the GPU has only the top-k softmax, without a selection bias, groups or scales");
  }
  const DeviceCheck check("route", context);
  check.view("logits", logits);
  check.list("ids", ids);
  check.list("weights", weights);
  launch(Route{logits, options, ids.data(), weights.data()}, context.stream);
  return {ids, weights, options.top_k};
}

Experts::Experts(PackedWeights gate_up, PackedWeights down, const ExpertsOptions& options,
                 const Context& context) {
  check_layer("Experts", gate_up, down, options);
  if (options.weigh_inputs) fail("Experts: the GPU does not have weigh_inputs");
  check_input_format("Experts", options.input_format);
  const DeviceCheck check("Experts", context);
  check.weights(gate_up);
  check.weights(down);
  auto layer = std::make_shared<Layer>(Layer{std::move(gate_up), std::move(down), options});
  layer->keep(layer->options.gate_up_bias, context.stream);
  layer->keep(layer->options.down_bias, context.stream);
  layer_ = std::move(layer);
}

void Experts::operator()(const View& x, const Routing& routing, const MutableView& out,
                         const Context& context) const {
  constexpr const char* op = "Experts";
  check_layer_call(op, gate_up(), down(), x, routing, out);
  const DeviceCheck check(op, context);
  check.weights(down());
  check.view("x", x);
  check.view("out", out);
  check.list("ids", routing.ids);
  check.list("weights", routing.weights);
  Queue::run(op, context, [&](Queue& queue) { layer_->enqueue(queue, x, routing, out); });
}

std::size_t Experts::workspace_size(std::int64_t tokens, std::int64_t top_k) const {
  check_slots("Experts", tokens, top_k);
  const MutableView x(Format::float32, {tokens, hidden_size()}, nullptr);
  return Queue::workspace_size([&](Queue& queue) {
    layer_->enqueue(queue, x, {{}, {}, top_k}, x);
  });
}

const PackedWeights& Experts::gate_up() const { return layer_->gate_up; }
const PackedWeights& Experts::down() const { return layer_->down; }
ExpertsOptions Experts::options() const { return layer_->options; }

}  // namespace cuda
}  // namespace tilefold
