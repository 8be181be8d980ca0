// The targets whose input is a file. They parse it in place, where ASan guards both its ends.
#include <algorithm>
#include <stdexcept>

#include "checkpoint/conversion.hpp"
#include "checkpoint/declarations.hpp"
#include "checkpoint/layer.hpp"
#include "checkpoint/npy.hpp"
#include "fuzz/fuzz.hpp"

namespace tilefold::fuzz {
namespace {

void read_tensors(std::vector<detail::StoredTensor> tensors, Bytes file, detail::Store& store) {
  for (detail::StoredTensor& tensor : tensors) {
    const std::int64_t offset = tensor.bytes.data() - file.data();
    require(offset >= 0 && offset + tensor.bytes.size() <= file.size(), "a tensor is in its file");
    store.add(std::move(tensor));
  }
  read_everything(store);
}

void read_projection(const detail::Projection& projection) {
  const detail::StoredWeights& stored = projection.first();
  const Shape shape = projection.shape();
  Tensor matrix(stored.format, {shape.rows, shape.columns}, stored.group);
  Tensor unpacked = detail::unpacked_tensor(stored, matrix.shape());
  for (std::int64_t expert = 0; expert < shape.matrices; ++expert) {
    for (Tensor* to : {&matrix, &unpacked}) {
      projection.read(expert, *to, ScaleRule::floor, {.threads = 1});
    }
  }
  projection.read_bias(0, shape.matrices);
}

void read_layer(const detail::Layer& layer) {
  // Once a layer has been described as able to run, nothing in it may be refused.
  require(succeeds([&] {
            for (const auto& part : layer.gate_up.by_format()) read_projection(part);
            read_projection(layer.down);
            if (layer.router.weights) detail::read_all(*layer.router.weights);
          }),
          "a resolved layer can be read");
  // A router's values may still be refused.
  succeeds([&] { detail::read_router(layer.router, layer.info.hidden_size, 1); });
}

}  // namespace

void require(bool holds, const std::string& claim) {
  if (!holds) throw std::logic_error("it does not hold that " + claim);
}

void read_everything(const detail::Store& store) {
  set_threads(1);
  for (const detail::Stack& stack : detail::find_stacks(store)) {
    for (const auto& layer : stack.layers) {
      const detail::LayerBlocks& blocks = layer.second;
      succeeds([&] { read_layer(detail::resolve_layer(store, blocks, blocks.main)); });
      if (!blocks.shared) continue;
      succeeds([&] { read_layer(detail::resolve_layer(store, blocks, *blocks.shared)); });
    }
  }
  detail::plan_conversion(store,
                          {.format = store.tensors.size() % 2 == 0 ? Format::int8 : Format::mxfp4});
}

void safetensors(Bytes input) {
  detail::Safetensors contents = detail::parse_safetensors(input);
  detail::Store store;
  detail::Declarations declarations;
  if (!contents.config.empty()) {
    store.config = detail::parse_config(contents.config);
    declarations.add_config(contents.config, "");
  }
  declarations.add_metadata(contents, "");
  declarations.settle(store.config);
  read_tensors(std::move(contents.tensors), input, store);
}

void gguf(Bytes input) {
  detail::Gguf contents = detail::parse_gguf(input);
  detail::Store store;
  store.gguf = true;
  store.config = detail::config_from_gguf(contents.metadata);
  read_tensors(std::move(contents.tensors), input, store);
}

void npy(Bytes input) {
  const detail::FloatArray array = detail::parse_npy(input);
  require(std::ssize(array.values) == detail::count_elements("", array.shape), "the shape fits");
  std::string file = detail::npy_header(array.shape);
  file += detail::as_text(std::as_bytes(std::span(array.values)));
  require(succeeds([&] {
            require(detail::parse_npy(std::as_bytes(std::span(file))).shape == array.shape,
                    "a written array keeps its shape");
          }),
          "a written array can be read");
}

// The four kinds of JSON file.
void config(Bytes input) {
  for (const char* name : {"quantize_config.json", "quant_model_description.json"}) {
    succeeds([&] {
      detail::Declarations declarations;
      detail::Config config;
      declarations.add_side_file(detail::as_text(input), name);
      declarations.settle(config);
    });
  }
  succeeds([&] {
    for (const auto& entry : detail::parse_shard_index(input)) {
      const std::string path = (std::filesystem::path("/model") / entry.second).lexically_normal();
      require(path.starts_with("/model/"), "a shard stays in its folder");
    }
  });
  const detail::Config before = detail::parse_config(detail::as_text(input));
  const std::string text = detail::with_quantization_config(detail::as_text(input), {});
  detail::Config after;
  const auto is_kept = [&](const auto& entry) {
    return detail::is_one_of(entry.first, {"quantization_config", "transformers_weights"}) ||
           after.towers.front().all[entry.first] == entry.second;
  };
  require(succeeds([&] {
            after = detail::parse_config(text);
            detail::Declarations declarations;
            declarations.add_config(text, "");
            declarations.settle(after);
          }) &&
              (after.quant_method == "compressed-tensors" || !after.refusal.empty()) &&
              after.model_type == before.model_type &&
              std::ranges::all_of(before.towers.front().all, is_kept),
          "quantizing keeps the settings and adds its own");
}

}  // namespace tilefold::fuzz
