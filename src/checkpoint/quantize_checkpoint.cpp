// Carries out a ConversionPlan: the files of the output, and what is copied into them.
#include <algorithm>
#include <fstream>

#include "checkpoint/conversion_rows.hpp"
#include "checkpoint/declarations.hpp"
#include "checkpoint/locate.hpp"
#include "checkpoint/meter.hpp"

namespace tilefold {
namespace detail {
namespace {

namespace fs = std::filesystem;
using Shard = std::vector<const Conversion*>;

/// The tokenizer, the license and the like.
bool is_side_file(const fs::path& path) {
  const std::string name = path.filename().string();
  const bool wanted = is_one_of(path.extension().string(),
                                {".json", ".txt", ".model", ".jinja", ".tiktoken", ".py", ".md"}) ||
                      name.starts_with("LICENSE") || name.starts_with("NOTICE");
  std::error_code ignored;
  return wanted && name != "config.json" && !name.ends_with(".index.json") &&
         !is_declaration_file(name) && fs::is_regular_file(path, ignored);
}

/// Unlike fs::copy_file's, the copy is on disk before its folder is renamed.
void copy_side_file(const fs::path& from, const fs::path& to) {
  std::ifstream in(from, std::ios::binary);
  AtomicFile out(to);
  for (std::string chunk(1 << 16, 0); in;) {
    in.read(chunk.data(), std::ssize(chunk));
    out.write(std::string_view(chunk).substr(0, in.gcount()));
  }
  if (!in.eof()) fail("cannot read ", quote(from.string()));
  out.commit();
}

class Converter {
 public:
  Converter(const Store& store, const QuantizeCheckpointOptions& options, const Context& context)
      : store_(store),
        options_(options),
        plan_(plan_conversion(store, options)),
        result_{plan_.gpt_oss ? "mxfp4" : "compressed-tensors", {}, input_bytes(), 0, plan_.notes},
        meter_(options.progress, result_.input_bytes),
        quantizer_(plan_, options.scale_rule, meter_, context) {
    result_.tilefold_only = plan_.tilefold_only;
    // The float model may have been left with a declaration that the new one does not replace.
    Declarations declarations;
    Config written;
    declarations.add_config(config_text(), store.config.source);
    declarations.settle(written);
    if (!written.refusal.empty()) fail("quantize: the output would be refused: ", written.refusal);
  }

  QuantizeCheckpointResult to_file(const fs::path& path) {
    Shard all;
    for (const Conversion& conversion : plan_.tensors) all.push_back(&conversion);
    write_shard(all, path, config_text());
    result_.notes.emplace_back(
        "other tools need a config.json, which a single file holds only in its metadata: give a "
        "folder to get one");
    return result_;
  }

  QuantizeCheckpointResult to_folder(const fs::path& path, bool with_side_files) {
    AtomicFolder folder(path);
    write_shards(folder.path());
    if (with_side_files) copy_side_files(folder.path());
    write_file(folder.path() / "config.json", config_text());
    folder.commit();
    return result_;
  }

 private:
  std::int64_t input_bytes() const {
    std::int64_t size = 0;
    for (const auto& entry : store_.tensors) size += std::ssize(entry.second.bytes);
    return size;
  }

  /// One for each of the input's files.
  void write_shards(const fs::path& folder) {
    std::map<const MappedFile*, Shard> shards;
    for (const Conversion& conversion : plan_.tensors) {
      shards[conversion.source->file].push_back(&conversion);
    }
    const std::int64_t count = std::ssize(store_.files);
    if (count == 1) return write_shard(shards.begin()->second, folder / "model.safetensors");
    ShardIndex index;
    std::int64_t number = 0;
    for (const MappedFile& file : store_.files) {
      const std::string name = shard_name("model", ++number, count, ".safetensors");
      write_shard(shards[&file], folder / name);
      for (const TensorSpec& spec : specs_of(shards[&file])) index[spec.name] = name;
    }
    write_file(folder / "model.safetensors.index.json",
               shard_index_text(index, result_.output_bytes));
  }

  static std::vector<TensorSpec> specs_of(const Shard& shard) {
    std::vector<TensorSpec> specs;
    for (const Conversion* conversion : shard) {
      const StoredTensor& source = *conversion->source;
      if (!conversion->weights) specs.push_back({source.name, source.dtype, source.shape});
      for (const QuantizedModule& module : conversion->modules) {
        std::ranges::move(module.specs(), std::back_inserter(specs));
      }
    }
    return specs;
  }

  void write_shard(const Shard& shard, const fs::path& path, std::string_view config = {}) {
    const std::vector<TensorSpec> specs = specs_of(shard);
    for (const TensorSpec& spec : specs) result_.output_bytes += spec.size_bytes();
    SafetensorsWriter writer(path, specs, config);
    for (const Conversion* conversion : shard) {
      if (conversion->weights) {
        convert(*conversion, writer);
      } else {
        copy(*conversion->source, writer);
      }
    }
    writer.commit();
  }

  void copy(const StoredTensor& tensor, SafetensorsWriter& writer) {
    constexpr std::size_t chunk = 8 << 20;
    for (Bytes rest = tensor.bytes; !rest.empty();) {
      const Bytes part = rest.first(std::min(chunk, rest.size()));
      writer.append(tensor.name, part);
      tensor.release(part);
      meter_.advance(std::ssize(part));
      rest = rest.subspan(part.size());
    }
  }

  void convert(const Conversion& conversion, SafetensorsWriter& writer) {
    const StoredTensor& source = *conversion.source;
    const double error = quantizer_.write(conversion, writer);
    result_.tensors.push_back({source.name, source.shape, error, conversion.scheme.format});
    if (options_.report) options_.report(result_.tensors.back());
  }

  void copy_side_files(const fs::path& folder) const {
    for (const fs::path& path : list_folder(store_.folder)) {
      if (is_side_file(path)) copy_side_file(path, folder / path.filename());
    }
  }

  std::string config_text() const {
    const std::string& original = store_.config_text;
    return with_quantization_config(original.empty() ? "{}" : original, plan_);
  }

  const Store& store_;
  const QuantizeCheckpointOptions& options_;
  ConversionPlan plan_;
  QuantizeCheckpointResult result_;
  Meter meter_;
  TensorQuantizer quantizer_;
};

}  // namespace
}  // namespace detail

QuantizeCheckpointResult quantize_checkpoint(const std::filesystem::path& input,
                                             const std::filesystem::path& output,
                                             const QuantizeCheckpointOptions& options,
                                             const Context& context) {
  if (output.extension() == ".gguf") detail::fail("quantize: writes safetensors, not GGUF");
  detail::check_harmless(input, output);
  const detail::Store store = detail::open_store(detail::locate(input));
  detail::Converter converter(store, options, context);
  if (output.extension() == ".safetensors") return converter.to_file(output);
  std::error_code ignored;
  return converter.to_folder(output, std::filesystem::is_directory(input, ignored));
}

}  // namespace tilefold
