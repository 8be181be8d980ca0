#include "tests/ops/trial.hpp"

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "tests/ops/common.hpp"
#include "tests/support/isas.hpp"

namespace tilefold::test {
namespace {

std::ostream& operator<<(std::ostream& text, const Operand& operand) {
  text << to_string(operand.format);
  return operand.group == 0 ? text : text << '/' << operand.group;
}

::testing::AssertionResult verdict(const std::optional<std::string>& mismatch) {
  return mismatch ? ::testing::AssertionFailure() << *mismatch : ::testing::AssertionSuccess();
}

std::int64_t group_count(const Case& spec) {
  if (spec.split == Split::none) return 1;
  return spec.experts != 0 ? spec.experts : std::ssize(spec.list);
}

Random random_for(const Case& spec, std::uint64_t purpose) {
  return Random(Random(spec.seed * 4 + purpose).bits() + spec.m * 1000003 + spec.n * 10007 +
                spec.k);
}

Tensor activations_for(const Case& spec) {
  Random random = random_for(spec, 0);
  const Operand& a = spec.pairing.a;
  return random_tensor(random, a.format, {spec.m, spec.k}, spec.texture, a.group);
}

Tensor weights_for(const Case& spec) {
  Random random = random_for(spec, 1);
  const Shape shape = spec.split == Split::along_m ? Shape{group_count(spec), spec.n, spec.k}
                                                   : Shape{spec.n, spec.k};
  return random_tensor(random, spec.pairing.w.format, shape, spec.texture, spec.pairing.w.group);
}

Tensor addends(Random& random, Format format, const Shape& shape) {
  Tensor result = random_tensor(random, format, shape, Texture::normal);
  if (format != Format::int32) return result;
  for (std::int64_t i = 0; i < shape.rows * shape.columns; ++i) {
    const auto value =
        random.pick<std::int64_t>({INT32_MIN, INT32_MAX, random.between(-99999, 99999),
                                   random.between(INT32_MIN, INT32_MAX)});
    reference::set_code(result, i / shape.columns, i % shape.columns, value);
  }
  return result;
}

}  // namespace

bool Pairing::integer() const {
  const auto integral = [](Format f) { return f == Format::int8 || f == Format::mxfp4; };
  const Format weights = w.format;
  if (is_weights_only(weights) && weights != Format::fp8_e4m3 && weights != Format::f8_e4m3) {
    if (is_float(a.format)) return input <= InputFormat::per_token || input == InputFormat::mxfp4;
    return a.format == Format::mxfp4 || (a.format == Format::int8 && a.group % 32 == 0);
  }
  if (is_quantized(a.format)) return integral(a.format) && integral(weights);
  return integral(weights) && (input <= InputFormat::per_token || input == InputFormat::mxfp4);
}

std::vector<Format> block_formats() {
  std::vector<Format> result;
  for (const Format format : formats()) {
    if (is_blocks(format)) result.push_back(format);
  }
  return result;
}

std::vector<Operand> weights_only_operands() {
  std::vector<Operand> result = {{Format::nvfp4},    {Format::int4, 32},     {Format::int4, 128},
                                 {Format::int4},     {Format::uint4, 32},    {Format::uint4, 192},
                                 {Format::fp8_e4m3}, {Format::fp8_e4m3, 128}};
  for (const Format format : block_formats()) result.push_back({format});
  return result;
}

std::vector<Operand> all_operands() {
  return {{Format::int8},     {Format::int8, 16},   {Format::int8, 128},
          {Format::mxfp4},    {Format::mxfp8_e4m3}, {Format::mxfp8_e5m2},
          {Format::bfloat16}, {Format::float16},    {Format::float32}};
}

std::vector<Pairing> all_pairings() {
  std::vector<Pairing> pairings;
  for (const Operand& w : all_operands()) {
    for (const Operand& a : all_operands()) pairings.push_back({a, w});
    for (const InputFormat input : input_formats) {
      if (input != InputFormat::precise) pairings.push_back({{Format::float32}, w, input});
    }
  }
  return pairings;
}

std::vector<Pairing> main_pairings() {
  return {w8a8,
          w4a4,
          precise_int8,
          precise_mxfp4,
          {{Format::bfloat16}, {Format::mxfp4}, InputFormat::per_token},
          {{Format::float16}, {Format::int8}, InputFormat::mxfp4},
          {{Format::int8, 32}, {Format::int8, 64}},
          {{Format::mxfp8_e4m3}, {Format::mxfp8_e5m2}},
          {{Format::float32}, {Format::mxfp4}, InputFormat::bfloat16},
          {{Format::bfloat16}, {Format::bfloat16}},
          {{Format::float32}, {Format::float16}}};
}

::testing::AssertionResult same(const View& expected, const View& got) {
  return verdict(reference::mismatch(expected, got));
}

::testing::AssertionResult same(const reference::Expected& expected, const View& got,
                                ScaleRule rule) {
  return verdict(reference::mismatch(expected, got, rule));
}

void record_digest(const std::string& name, const View& result) {
  const char* path = std::getenv("TILEFOLD_DIGESTS");
  if (path == nullptr) return;
  std::uint64_t digest = 0;
  const auto add = [&](double value) {
    digest = Random(digest + (std::isnan(value) ? 1 : std::bit_cast<std::uint64_t>(value))).bits();
  };
  const std::int64_t scales = scales_per_row(result.format, result.shape.columns, result.group);
  for (std::int64_t row = 0; row < reference::row_count(result.shape); ++row) {
    std::ranges::for_each(reference::elements_of_row(result, row), add);
    for (std::int64_t i = 0; i < scales; ++i) add(reference::scale_at(result, row, i));
  }
  std::ofstream(path, std::ios::app) << std::hex << digest << ' ' << name << '\n';
}

void on_every_isa(const std::function<void(const Context&)>& body) {
  for (const Isa isa : tested_isas()) {
    SCOPED_TRACE(to_string(isa));
    body({.isa = isa});
  }
}

Trial::Trial(const Case& its_case)
    : Trial(activations_for(its_case), weights_for(its_case), its_case) {}

Trial::Trial(const View& its_a, const View& its_w, const Case& its_case)
    : spec(its_case),
      a(its_a, spec.layout),
      w(its_w, spec.layout),
      packed(is_blocks(its_w.format) || spec.borrowed ? borrow(w, {spec.gated})
                                                      : pack(w, {spec.gated})),
      options{.input_format = spec.pairing.input,
              .scale_rule = spec.rule,
              .activation = spec.activation} {
  spec.pairing.a = {its_a.format, its_a.group};
  spec.pairing.w = {its_w.format, its_w.group};
  spec.m = its_a.shape.rows;
  spec.n = its_w.shape.rows;
  spec.k = its_w.shape.columns;
  Random random = random_for(spec, 2);
  if (spec.bias) {
    const Shape shape = spec.bias_per_group ? Shape{group_count(spec), spec.n} : Shape{spec.n};
    options.bias = bias_.emplace(addends(random, *spec.bias, shape), spec.layout).view();
  }
  if (spec.residual) {
    const Tensor values = addends(random, *spec.residual, shape_after(Stage::residual));
    options.residual = residual_.emplace(values, spec.layout).view();
  }
}

Shape Trial::shape_after(Stage stage) const {
  const bool halved = is_gated(spec.activation.kind) && stage >= Stage::activation;
  const std::int64_t n = halved ? spec.n / 2 : spec.n;
  return spec.split == Split::along_k ? Shape{group_count(spec), spec.m, n} : Shape{spec.m, n};
}

Array Trial::new_output() const {
  return {spec.out.format, shape_after(Stage::residual), spec.out.group, spec.out_layout};
}

std::size_t Trial::workspace_size(const Context& context) const {
  const View out(spec.out.format, shape_after(Stage::residual), nullptr, nullptr, spec.out.group);
  return spec.list_kind == Groups::Kind::pairs
             ? tilefold::workspace_size(a, packed, groups(), out, options, context)
             : tilefold::workspace_size(a, packed, out, options, context);
}

reference::Expected Trial::expected(Stage last) const {
  if (spec.split == Split::none) return reference::matmul(a, w, options, spec.gated, last);
  return spec.split == Split::along_m
             ? reference::grouped_matmul(a, w, groups(), options, spec.gated, last)
             : reference::grouped_matmul_k(a, w, groups(), options, spec.gated, last);
}

void Trial::call(const MutableView& out, const Context& context) const {
  if (spec.split == Split::none) {
    matmul(a, packed, out, options, context);
  } else if (spec.split == Split::along_m) {
    grouped_matmul(a, packed, groups(), out, options, context);
  } else {
    grouped_matmul_k(a, packed, groups(), out, options, context);
  }
}

Array Trial::run(const Context& context, std::byte workspace_fill) const {
  Array out = new_output();
  Context with_workspace = context;
  const Guarded workspace(workspace_size(context), Guarded::Edge::back, workspace_fill);
  with_workspace.workspace = workspace.bytes();
  call(out, with_workspace);
  const bool has_gaps = spec.out_layout != Layout::contiguous || spec.out.format == Format::mxfp4;
  EXPECT_TRUE(!has_gaps || out.gaps_untouched()) << describe();
  return out;
}

// Needed where the reference has a tolerance, which would hide a wrong last rounding.
void Trial::expect_rounded_float32(const Array& result, const Context& context) const {
  Array wide(Format::float32, result.view().shape);
  call(wide, context);
  EXPECT_TRUE(same(reference::quantize(wide, spec.out.format, spec.out.group, {spec.rule}), result))
      << "against the float32 result";
}

Array Trial::check(const Context& base) const {
  SCOPED_TRACE(describe());
  const reference::Expected want =
      expected(spec.out.format == Format::int32 ? Stage::sum : Stage::residual);
  std::optional<Array> previous;
  on_every_isa([&](const Context& chosen) {
    Context context = base;
    context.isa = chosen.isa;
    const Array result = run(context, previous ? poison : std::byte{0xFF});
    if (previous && spec.pairing.integer()) {
      EXPECT_TRUE(same(*previous, result)) << "against the instruction set before";
    } else {
      EXPECT_TRUE(same(want, result, spec.rule));
      if (spec.out.format != Format::float32 && !want.exact()) {
        expect_rounded_float32(result, context);
      }
    }
    previous = result;
  });
  if (spec.pairing.integer()) record_digest(describe(), *previous);
  return *previous;
}

std::string Trial::describe() const {
  std::ostringstream text;
  text << spec.pairing.a;
  if (is_float(spec.pairing.a.format)) text << " as " << to_string(spec.pairing.input);
  text << " x " << spec.pairing.w << " -> " << spec.out << ", m " << spec.m << ", n " << spec.n
       << ", k " << spec.k << ", texture " << static_cast<int>(spec.texture) << ", seed "
       << spec.seed << ", layouts " << static_cast<int>(spec.layout) << ' '
       << static_cast<int>(spec.out_layout) << ", gated " << to_string(spec.gated)
       << ", activation " << to_string(spec.activation.kind) << ", rule " << to_string(spec.rule);
  if (spec.borrowed) text << ", borrowed";
  if (spec.bias) text << ", bias " << to_string(*spec.bias);
  if (spec.residual) text << ", residual " << to_string(*spec.residual);
  if (spec.split == Split::none) return text.str();
  text << (spec.split == Split::along_m ? ", along M " : ", along K ")
       << std::array{"counts", "ends", "pairs"}[static_cast<int>(spec.list_kind)];
  for (const std::int64_t entry : spec.list) text << ' ' << entry;
  return text.str();
}

}  // namespace tilefold::test
