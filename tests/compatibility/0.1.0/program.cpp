// Uses release 0.1.0 as a program would, with braces for arguments, which a new overload could make
// ambiguous. Its argument is a checkpoint. cpp.txt has the whole list of names.
#include <atomic>
#include <cstdio>
#include <tilefold/checkpoint.hpp>
#include <tilefold/tilefold.hpp>
#include <vector>

using namespace tilefold;

namespace {

constexpr std::int64_t m = 4;
constexpr std::int64_t n = 6;
constexpr std::int64_t k = 64;

class InTurn : public Executor {
 public:
  int workers() const override { return 3; }
  void run(int count, const std::function<void(int)>& task) override {
    for (int i = 0; i < count; ++i) task(i);
  }
};

int failures = 0;

void expect(bool condition, const char* what) {
  if (!condition) std::fprintf(stderr, "%s is not as it was\n", what);
  failures += condition ? 0 : 1;
}

void multiply() {
  const std::vector<float> x(m * k, 2);
  const std::vector<float> weights(2 * n * k, 0.5F);
  const std::vector<float> bias(n, 1);
  std::vector<float> y(2 * m * n);
  const Tensor q = quantize({weights.data(), {2, n, k}}, Format::mxfp4, 0, {ScaleRule::rceil});
  const PackedWeights w = pack(q.view().matrix(0), {}, {});
  const PackedWeights stack = pack(2, [&](std::int64_t i) { return q.view().matrix(i); });
  const View a(x.data(), {m, k});
  const MutableView out(y.data(), {m, n});
  const MatmulOptions exact{InputFormat::mxfp4, ScaleRule::floor, View(bias.data(), {n})};

  InTurn executor;
  std::vector<std::byte> workspace(workspace_size(a, w, out, exact, {0, &executor}));
  std::atomic<int> events = 0;
  matmul(a, w, out, exact,
         {0, &executor, Isa::portable, workspace, {.fold = false}, [&](const TraceEvent& event) {
            events += event.rows > 0 ? 1 : 0;
          }});
  expect(y[m * n - 1] == 65 && events > 0, "matmul");

  const std::vector<std::int64_t> list = {1, 2};
  grouped_matmul(a.rows(0, m), stack, Groups::counts(list), out, exact);
  expect(y[2 * n] == 65 && y[3 * n] == 0, "grouped_matmul");
  grouped_matmul_k(a, w, {Groups::Kind::counts, list}, {y.data(), {2, m, n}}, exact, {});
  expect(y[0] == 2 && y[m * n] == 3, "grouped_matmul_k");

  const std::vector<Step> steps = {{Stage::bias, [](const Tile& tile) { tile.at(0, 0) = -1; }}};
  const std::vector<Problem> problems = {
      {a.columns(0, k), w, out, {.activation = {ActivationKind::relu}, .steps = steps}}};
  matmul(problems, {.threads = 1});
  expect(y[0] == 0, "a list of problems with a step");
  expect(static_cast<const float*>(dequantize(q).view().data)[0] == 0.5F, "dequantize");

  try {
    matmul(a.columns(0, 32), w, out);
    expect(false, "a refusal");
  } catch (const std::invalid_argument& error) {
    expect(dynamic_cast<const Error*>(&error) != nullptr, "Error");
  }
}

void run_layer(const char* path) {
  const Checkpoint checkpoint(path);
  const Experts loaded = load_experts(path, 0, {Format::int8}, {});
  const ExpertWeights first = checkpoint.read_expert(0, 0);
  const Experts own(pack(first.gate_up, {checkpoint.describe(0).gated}), pack(first.down),
                    {ActivationKind::swiglu, {}, {}, InputFormat::precise});
  const std::int64_t hidden = loaded.hidden_size();
  const std::vector<float> x(hidden, 0.75F);
  std::vector<std::int32_t> ids(1);
  std::vector<float> shares(1);
  const std::vector<float> logits = {1, 0};
  const Routing routing = route({logits.data(), {1, 2}}, ids, shares, {1, true});
  std::vector<float> y(hidden);
  std::vector<float> same(hidden);
  loaded({x.data(), {1, hidden}}, routing, {y.data(), {1, hidden}});
  own({x.data(), {1, hidden}}, {ids, shares, 1}, {same.data(), {1, hidden}}, {});
  expect(y == same && y[0] != 0, "Experts");
  checkpoint.load_router(0, 1)({x.data(), {1, hidden}}, ids, shares);
  expect(shares[0] == 1, "Router");
}

}  // namespace

int main(int /*count*/, char** arguments) {
  multiply();
  run_layer(arguments[1]);
  expect(int(Format::mxfp8_e5m2) == 7 && int(Isa::neon) == 5 &&
             int(ActivationKind::swiglu_clamped) == 8 && int(InputFormat::mxfp8_e5m2) == 5,
         "the value of an enumerator");
  return failures;
}
