#include <algorithm>
#include <future>

#include "reference/expected.hpp"
#include "reference/quantize.hpp"
#include "tests/checkpoint/files.hpp"
#include "tests/support/data.hpp"

namespace tilefold::test {
namespace {

class Load : public Files {
 protected:
  /// The results of one expert alone.
  static Tensor run(const Experts& layer, std::int32_t expert) {
    Random random(2);
    const Tensor x = random_tensor(random, Format::float32, {2, hidden}, Texture::normal);
    const std::int32_t ids[] = {expert, expert};
    const float weights[] = {1, 1};
    Tensor y(Format::float32, x.shape());
    layer(x, {ids, weights, 1}, y);
    return y;
  }

  static std::string difference(const View& expected, const View& got) {
    return reference::mismatch(expected, got).value_or("");
  }
};

TEST_F(Load, QuantizesFloatsAsTheReferenceDoesAndReadsBackWhatItWrites) {
  const auto model = write_model();
  for (const auto& [format, group] : {std::pair(Format::int8, 0),
                                      {Format::int8, 32},
                                      {Format::mxfp4, 0},
                                      {Format::mxfp8_e4m3, 0},
                                      {Format::mxfp8_e5m2, 0}}) {
    SCOPED_TRACE(to_string(format));
    const Tensor first = reference::quantize(gate_up, format, group, {ScaleRule::rceil});
    const Tensor second = reference::quantize(down, format, group, {ScaleRule::rceil});
    const Experts expected(pack(first, {Gated::halves}), pack(second));
    const auto file = folder / "quantized.safetensors";
    quantize_checkpoint(model, file, {format, group, ScaleRule::rceil});
    const Experts loaded =
        load_experts(model, 0, {format, group, InputFormat::precise, ScaleRule::rceil});
    const Experts reloaded = load_experts(file);
    for (std::int32_t expert = 0; expert < experts; ++expert) {
      EXPECT_EQ(difference(run(expected, expert), run(loaded, expert)), "");
      EXPECT_EQ(difference(run(expected, expert), run(reloaded, expert)), "");
    }
    const std::string block = "model.layers.0.mlp.experts.";
    const bool unstacked = format == Format::mxfp4;
    const Tensor stored =
        Checkpoint(file).read_weights(block + (unstacked ? "1.down_proj" : "down_proj"));
    EXPECT_EQ(difference(unstacked ? second.view().matrix(1) : second.view(), stored), "");
    EXPECT_EQ(Checkpoint(file).describe(0).top_k, 2);
  }
}

TEST_F(Load, ARangeOfExpertsIsNumberedFromZero) {
  const Checkpoint checkpoint(write_model());
  const Experts all = checkpoint.load_experts(0);
  const Experts rest = checkpoint.load_experts(0, {.first_expert = 1});
  ASSERT_EQ(rest.expert_count(), 2);
  EXPECT_EQ(difference(run(all, 2), run(rest, 1)), "");

  const Experts none = checkpoint.load_experts(0, {.first_expert = experts, .expert_count = 0});
  EXPECT_EQ(none.expert_count(), 0);
  EXPECT_EQ(none.hidden_size(), hidden);
}

TEST_F(Load, BadOptionsAreNamed) {
  const Checkpoint checkpoint(write_model());
  const std::pair<LoadOptions, const char*> cases[] = {
      {{.format = Format::int32}, "int32"},
      {{.format = Format::mxfp4, .group = 32}, "goes with int8"},
      {{.activation = ActivationKind::relu}, "does not suit"},
      {{.first_expert = -1}, "no expert -1"},
      {{.first_expert = experts}, "no expert 3"},
      {{.first_expert = 1, .expert_count = experts}, "from 0 to 2"}};
  for (const auto& test : cases) {
    EXPECT_TRUE(refuses([&] { checkpoint.load_experts(0, test.first); }, test.second));
  }
  EXPECT_TRUE(refuses([&] { checkpoint.load_experts(1); }, "no feed-forward layer 1"));
  EXPECT_TRUE(refuses([&] { checkpoint.load_router(0); }, "its weights are missing"));
}

TEST_F(Load, ProgressRisesToTheTotalAndCanCancel) {
  const Checkpoint checkpoint(write_model());
  std::vector<std::int64_t> seen;
  const auto record = [&](std::int64_t done, std::int64_t total) {
    EXPECT_EQ(total, gate_up.size_bytes() + down.size_bytes());
    seen.push_back(done);
  };
  checkpoint.load_experts(0, {.progress = record});
  EXPECT_GT(seen.size(), experts);
  EXPECT_TRUE(std::ranges::is_sorted(seen));
  EXPECT_EQ(seen.back(), checkpoint.describe(0).size_bytes);

  const auto cancel = [](std::int64_t done, std::int64_t) {
    if (done > 0) throw std::runtime_error("cancelled");
  };
  EXPECT_THROW(checkpoint.load_experts(0, {.progress = cancel}), std::runtime_error);
}

TEST_F(Load, ThreadsShareACheckpointAndLayersOutliveIt) {
  std::vector<std::future<Experts>> loads;
  {
    const Checkpoint checkpoint(write_model());
    for (int i = 0; i < 3; ++i) {
      loads.push_back(
          std::async(std::launch::async, [checkpoint] { return checkpoint.load_experts(0); }));
    }
  }
  const Tensor expected = run(load_experts(folder / "model"), 1);
  std::filesystem::remove_all(folder / "model");
  for (auto& load : loads) EXPECT_EQ(difference(expected, run(load.get(), 1)), "");
}

}  // namespace
}  // namespace tilefold::test
