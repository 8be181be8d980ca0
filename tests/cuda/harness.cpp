#include "tests/cuda/harness.hpp"

#include <algorithm>
#include <cmath>

#include "reference/experts.hpp"

namespace tilefold::test {

bool is_on_gpu(Format format) {
  return format == Format::int8 ||
         std::count(float_formats.begin(), float_formats.end(), format) > 0 ||
         format == Format::mxfp4 || format == Format::mxfp8_e4m3 || format == Format::mxfp8_e5m2;
}

std::vector<Operand> on_gpu(std::vector<Operand> operands) {
  std::erase_if(operands, [](const Operand& x) { return !is_on_gpu(x.format); });
  return operands;
}

std::vector<Pairing> on_gpu(std::vector<Pairing> pairings) {
  std::erase_if(pairings,
                [](const Pairing& x) { return !is_on_gpu(x.a.format) || !is_on_gpu(x.w.format); });
  return pairings;
}

std::vector<Case> unrolled_cases() {
  std::vector<Case> cases;
  for (const Pairing& pairing :
       {w8a8, w4a4, precise_int8, precise_mxfp4, Pairing{{Format::bfloat16}, {Format::bfloat16}}}) {
    for (const Format format : float_formats) {
      const std::uint64_t seed = cases.size();
      cases.push_back({.pairing = pairing,
                       .m = 137,
                       .n = 132,
                       .k = 64,
                       .texture = Texture::hostile,
                       .split = Split::along_m,
                       .list = {5, 130},
                       .bias_per_group = true,
                       .out = {format},
                       .out_layout = seed % 2 == 0 ? Layout::contiguous : Layout::upside_down,
                       .seed = seed});
      if (seed % 4 != 0) cases.back().bias = float_formats[seed % 4 - 1];
    }
  }
  return cases;
}

std::vector<LayerCase> one_token_layers() {
  std::vector<LayerCase> cases;
  const std::vector<Operand> operands = on_gpu(all_operands());
  Random random(8);
  for (const Operand& w : operands) {
    for (const InputFormat input : input_formats) {
      LayerCase spec{.gate_up = w,
                     .down = random.one_in(2) ? w : random.pick(operands),
                     .input = input,
                     .tokens = 1,
                     .top_k = 3,
                     .hidden = random.pick({37, 132}),
                     .intermediate = 34,
                     .biases = true,
                     .x = random.pick(float_formats),
                     .layout = random.pick(all_layouts),
                     .seed = cases.size()};
      if (input == InputFormat::mxfp4) spec.gate_up.group = spec.down->group = 0;
      cases.push_back(spec);
    }
  }
  return cases;
}

void make_foldable(Layer& layer) {
  Random random(layer.spec.seed);
  for (Tensor* w : {&layer.gate_up, &layer.down}) {
    *w = random_tensor(random, w->format(), w->shape(), Texture::rare_scales);
  }
  layer.experts =
      Experts(pack(layer.gate_up, {layer.spec.gated}), pack(layer.down), layer.options());
}

void Gpu::SetUp() {
  if (const std::string why = missing_gpu(); !why.empty()) GTEST_SKIP() << why;
  cuda::initialize();
}

MutableView Gpu::upload(const View& view) {
  return tensors_.emplace_back("test", view, test_stream()).view();
}

std::optional<View> Gpu::upload_any(const std::optional<View>& view) {
  return view ? std::optional<View>(upload(*view)) : std::nullopt;
}

Array Gpu::download(const MutableView& on_device, const Array& array) {
  std::find_if(tensors_.begin(), tensors_.end(), [&](const auto& tensor) {
    return tensor.view().data == on_device.data && tensor.view().scales == on_device.scales;
  })->read(array, test_stream());
  EXPECT_TRUE(array.gaps_untouched());
  return array;
}

bool is_all_nan(const View& values) {
  const Tensor floats = dequantize(values);
  const std::span all(static_cast<const float*>(floats.view().data), floats.size_bytes() / 4);
  return std::ranges::all_of(all, [](float value) { return std::isnan(value); });
}

void Gpu::forget() {
  tensors_.clear();
  buffers_.clear();
  status_ = {};
}

cuda::Context Gpu::context(std::size_t workspace_size) {
  status_ = upload(std::vector{cuda::Status::ok});
  return {test_stream(), upload(std::vector(workspace_size + 1, poison)).subspan(1),
          status_.data()};
}

cuda::Status Gpu::status() { return download(status_)[0]; }

cuda::Problem Gpu::problem(const Trial& trial) {
  MatmulOptions options = trial.options;
  options.bias = upload_any(options.bias);
  options.residual = upload_any(options.residual);
  // Weights are packed from the host and from the device in turn.
  const View w = trial.spec.seed % 2 == 0 ? View(trial.w) : View(upload(trial.w));
  return {upload(trial.a), cuda::pack(w, {trial.spec.gated}, {test_stream()}),
          upload(trial.new_output()), options};
}

Array Gpu::run(const Trial& trial) {
  const auto [a, w, out, options] = problem(trial);
  const Groups groups{trial.spec.list_kind, upload(trial.spec.list)};
  if (trial.spec.split == Split::none) {
    cuda::matmul(a, w, out, options, context(cuda::workspace_size(a, w, out, options)));
  } else {
    const auto multiply =
        trial.spec.split == Split::along_m ? cuda::grouped_matmul : cuda::grouped_matmul_k;
    multiply(a, w, groups, out, options, context(cuda::workspace_size(a, w, groups, out, options)));
  }
  return download(out, trial.new_output());
}

void Gpu::check(const Trial& trial) {
  const Array result = run(trial);
  EXPECT_EQ(status(), cuda::Status::ok) << trial.describe();
  const Stage last = trial.spec.out.format == Format::int32 ? Stage::sum : Stage::residual;
  EXPECT_TRUE(same(trial.expected(last), result, trial.spec.rule)) << trial.describe();
  if (trial.spec.pairing.integer()) {
    EXPECT_TRUE(same(View(trial.run()), result)) << "unlike the CPU: " << trial.describe();
  }
  forget();
}

cuda::Experts Gpu::experts(const Layer& layer) {
  const cuda::Context on_stream{test_stream()};
  ExpertsOptions options = layer.options();
  options.down_bias = upload_any(options.down_bias);
  return {cuda::pack(layer.gate_up, {layer.spec.gated}, on_stream),
          cuda::pack(layer.down, {}, on_stream), options, on_stream};
}

Array Gpu::run(const Layer& layer) {
  const LayerCase& spec = layer.spec;
  const cuda::Experts on_device = experts(layer);
  const Array result(spec.x, {spec.tokens, spec.hidden}, 0, spec.layout);
  const MutableView out = upload(result);
  on_device(upload(layer.x), {upload(layer.ids), upload(layer.weights), spec.top_k}, out,
            context(on_device.workspace_size(spec.tokens, spec.top_k)));
  return download(out, result);
}

void Gpu::check(const Layer& layer) {
  const LayerCase& spec = layer.spec;
  const Array result = run(layer);
  EXPECT_EQ(status(), cuda::Status::ok) << layer.describe();
  const auto is_integer = [&](const Operand& w) { return Pairing{{}, w, spec.input}.integer(); };
  if (is_integer(spec.gate_up) && is_integer(spec.down.value_or(spec.gate_up))) {
    EXPECT_TRUE(same(View(layer.run()), result)) << "unlike the CPU: " << layer.describe();
  }
  EXPECT_TRUE(same(reference::experts(layer.x, layer.gate_up, layer.down, layer.routing(),
                                      layer.options(), spec.gated),
                   result))
      << layer.describe();
  forget();
}

}  // namespace tilefold::test
