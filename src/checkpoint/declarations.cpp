#include "checkpoint/declarations.hpp"

#include <algorithm>

#include "checkpoint/config_quantization.hpp"

namespace tilefold::detail {
namespace {

/// For keys among others that have nothing to do with quantization.
bool sounds_like_quantization(std::string_view key) {
  const std::string name = lower_case(std::string(key));
  // Models have these for their own purposes, and the last says only who did it.
  return contains_any(name, {"quant", "hadamard", "swizzl", "smooth_scale", "weight_rotation"}) &&
         !contains_any(name, {"quantizer", "quantile", "vector_quant", "quantization_dim",
                              "quantization_levels", "force_dequant", "quantized_by"});
}

bool is_off(const Json& value) {
  if (value.is_string()) return value.get_ref<const std::string&>().empty();
  return says_nothing(value) || value == false || value == 0;
}

bool is_harmless_in_safetensors(std::string_view key) {
  return key.starts_with("modelspec.") ||
         has_word(
             "format total_size total_parameters author license description name title date source "
             "url version model model_name model_type base_model created_by created_at producer "
             "quantized_by sha256 safetensors_version auto_gptq_version gptq_damp_percent",
             key);
}

bool is_harmless_in_gguf(std::string_view key, std::string_view architecture) {
  const std::string_view space = key.substr(0, key.find('.'));
  if (key.starts_with("quantize.imatrix.") || key == "general.quantization_version") return true;
  // The last two are the names of publishers.
  const bool known = key.starts_with(std::string(architecture) + '.') ||
                     has_word(
                         "general tokenizer split imatrix training clip diffusion xielu "
                         "lilicorr mradermacher unsloth",
                         space);
  return known && (space == "mradermacher" || !sounds_like_quantization(key));
}

/// Releases 0.1.0 and 0.2.0 named no producer, and copied any declaration that the float model had
/// been left with. Those say nothing of the weights that they wrote.
bool is_from_early_release(const Json& object) {
  const auto has_only = [](const Json& each, std::string_view keys) {
    return each.is_object() && each.size() == words_of(keys).size() &&
           std::ranges::all_of(words_of(keys), [&](auto key) { return each.contains(key); });
  };
  if (member(object, "quant_method") == "mxfp4") {
    return has_only(object, "quant_method modules_to_not_convert") && !contains(object.dump(), "*");
  }
  return has_only(object, "quant_method quantization_status format config_groups ignore") &&
         has_only(member(member(object, "config_groups"), "group_0"),
                  "targets format weights input_activations");
}

/// In lower case. Empty if the object does not tell.
std::string tool_named_in(const Json& object) {
  for (const char* key : {"quant_method", "method"}) {
    if (std::string name = text_member(object, key); !name.empty()) return lower_case(name);
  }
  if (object.contains("quant_algo")) return "modelopt";
  if (object.contains("config_groups")) return "compressed-tensors";
  return object.contains("w_bit") ? "awq" : "";
}

/// Tools have renamed some keys, and write both names.
std::string usual_name(const std::string& key, const Tool& tool) {
  if (!has_word(tool.used, "bits")) return key;
  if (is_one_of(key, {"w_bit", "wbits"})) return "bits";
  if (key == "q_group_size") return "group_size";
  return key == "checkpoint_format" || (key == "version" && tool.names == "awq") ? "format" : key;
}

[[noreturn]] void fail_disagreement(const std::string& one, const std::string& other) {
  fail("the checkpoint is inconsistent: ", one, ", but ", other);
}

/// Gathers the statements of all places.
class Agreement {
 public:
  void add(const std::string& key, const Json& value, const std::string& place,
           const std::string& wording) {
    const auto [known, is_new] = statements_.try_emplace(key, Statement{&value, place});
    if (is_new) wordings_[key] = wording;
    const Json& other = *known->second.value;
    if (other != value && lower_case(other.dump()) != lower_case(value.dump())) {
      fail_disagreement(wordings_[key], wording);
    }
  }

  void add_object(const Json& object, const Tool& tool, const std::string& place) {
    for (const auto& item : object.items()) {
      const std::string& key = item.key();
      const Json& value = item.value();
      if (says_nothing(value) || has_word(tool.harmless, key) ||
          is_one_of(key, {"quant_method", "method"}) ||
          (key == "quantization" && value.is_object())) {
        continue;
      }
      const std::string name = usual_name(key, tool);
      const bool of_tensor = has_word(tool.names, "msmodelslim") && contains(key, ".");
      if (!of_tensor && !has_word(tool.used, name)) fail_unknown_key(key, place);
      add(name, value, place,
          concatenate(printable(key), " is ", quote_json(value), " in ", place));
      if (const Json& packing = member(value, "pack_method");
          key == "export" && !packing.is_null()) {
        add("pack_method", packing, place,
            concatenate("export.pack_method is ", quote_json(packing), " in ", place));
      }
    }
  }

  const Statements& statements() const { return statements_; }

 private:
  Statements statements_;
  std::map<std::string, std::string> wordings_;
};

}  // namespace

void Declarations::add(const Declaration& declaration) {
  if (says_nothing(*declaration.object)) return;
  // ModelOpt's own file has its keys one level down.
  if (const Json& inner = member(*declaration.object, "quantization"); inner.is_object()) {
    add({&inner, declaration.place, "modelopt"});
  }
  declarations_.push_back(declaration);
}

void Declarations::add_config(std::string_view text, const std::string& file) {
  const Json& root = *documents_.emplace_back(text);
  const auto search = [&](const Json& object, const std::string& path) {
    for (const auto& item : object.items()) {
      const std::string& key = item.key();
      const Json& value = item.value();
      if (is_one_of(key, {"quantization_config", "compression_config", "quantization"})) {
        add({&value, concatenate(printable(path + key), " of ", quote(file))});
      } else if (sounds_like_quantization(key) && !is_off(value)) {
        strangers_.push_back({path + key, quote(file), false});
      }
    }
  };
  search(root, "");
  for (const auto& item : root.items()) {
    if (item.value().is_object() && item.key().ends_with("_config") &&
        !is_one_of(item.key(), {"quantization_config", "compression_config"})) {
      search(item.value(), item.key() + '.');
    }
  }
}

void Declarations::add_side_file(std::string_view text, const std::string& file) {
  const std::string name = std::filesystem::path(file).filename();
  if (contains(name, "hadamard")) {
    rotations_ = file;
    return;
  }
  const std::string_view tool = name.starts_with("quant_model_description") ? "msmodelslim"
                                : name == "quantize_config.json"            ? "gptq"
                                                                            : "";
  add({&*documents_.emplace_back(text), quote(file), tool});
}

void Declarations::add_metadata(const Safetensors& contents, const std::string& file) {
  const std::string place = "the metadata of " + quote(file);
  // safetensors lists a tied tensor that it has left out, with the name of its twin.
  std::map<std::string_view, bool> names_a_tensor;
  for (const auto& entry : contents.metadata) names_a_tensor[entry.second] = false;
  for (const StoredTensor& tensor : contents.tensors) {
    const auto found = names_a_tensor.find(tensor.name);
    if (found != names_a_tensor.end()) found->second = true;
  }
  const auto declare = [&](const std::string& key, std::string_view object, std::string_view tool) {
    try {
      add({&*documents_.emplace_back(object), place, tool, !tool.empty()});
    } catch (const Error&) {
      strangers_.push_back({key, place});  // What is not JSON is refused, and can be excused.
    }
  };
  for (const auto& [key, value] : contents.metadata) {
    if (key == "quantization_config") {
      declare(key, value, "");
    } else if (is_one_of(key, {"gptq_bits", "gptq_group_size", "gptq_desc_act"})) {
      // AutoGPTQ's, as Python prints them.
      declare(key, concatenate("{\"", key.substr(5), "\": ", lower_case(value), '}'), "gptq");
    } else if (!names_a_tensor.at(value) && !is_harmless_in_safetensors(key)) {
      strangers_.push_back({key, place, true, !sounds_like_quantization(key)});
    }
  }
}

void Declarations::add_metadata(const GgufMetadata& metadata, std::string_view architecture,
                                const std::string& file) {
  const auto* version = find_value<double>(metadata, "general.quantization_version");
  for (const auto& entry : metadata) {
    const bool too_new = entry.first == "general.quantization_version" && version && *version > 2;
    if (too_new || !is_harmless_in_gguf(entry.first, architecture)) {
      strangers_.push_back({entry.first, "the metadata of " + quote(file)});
    }
  }
}

void Declarations::read_all(Config& config) const {
  std::span<const Declaration> all = declarations_;
  const auto early = std::ranges::find_if(all, [](const Declaration& each) {
    return each.place.starts_with("quantization_config of") && is_from_early_release(*each.object);
  });
  if (early != all.end()) all = {early, 1};

  // A declaration that names no tool is of the tool that the others name.
  const Declaration* first = nullptr;
  const Tool* tool = nullptr;
  for (const bool named : {true, false}) {
    for (const Declaration& each : all) {
      std::string name = tool_named_in(*each.object);
      if (name.empty() == named) continue;
      // AutoAWQ's forks and AutoRound use GPTQ's file name too.
      const bool fits =
          tool != nullptr && has_word(tool->used, "bits") && each.usual_tool == "gptq";
      if (!named && (each.usual_tool.empty() || fits)) continue;
      if (!named) name = each.usual_tool;
      const Tool* own = find_tool(name);
      if (first == nullptr) {
        config.quant_method = own == nullptr || name == "mxfp8" ? name : words_of(own->names)[0];
      }
      if (first != nullptr && own != tool) {
        fail_disagreement(concatenate(first->place, " declares ", quote(config.quant_method)),
                          concatenate(each.place, " declares ", quote(name)));
      }
      if (first == nullptr) first = &each;
      tool = own;
    }
  }
  if (all.empty()) return;
  if (first == nullptr) {
    fail("unsupported quantization scheme: ", all.front().place, " names no quant_method, and is ",
         quote_json(*all.front().object));
  }
  if (tool == nullptr) {
    fail("unsupported quantization scheme: ", first->place, " declares ",
         quote(config.quant_method));
  }

  Agreement agreement;
  for (const Declaration& each : all) {
    const Json& object = *each.object;
    if (!object.is_object()) fail(each.place, " must be an object, not ", quote_json(object));
    const std::string method = lower_case(text_member(object, "method"));
    if (!method.empty() && find_tool(method) != tool) {
      fail_disagreement(concatenate("quant_method is ", quote(config.quant_method)),
                        concatenate("method is ", quote(method), " in ", each.place));
    }
    agreement.add_object(object, *tool, each.place);
    // Each loader reads only one of the files, and takes one that names no version for version 1.
    static const Json first_version = "gptq";
    if (tool->names == "gptq" && !each.partial && member(object, "format").is_null() &&
        member(object, "checkpoint_format").is_null()) {
      agreement.add("format", first_version, each.place,
                    each.place + " has no checkpoint_format, which means 'gptq'");
    }
  }
  tool->read(agreement.statements(), config);
}

void Declarations::settle(Config& config) const {
  try {
    read_all(config);
    if (!rotations_.empty()) {
      fail("unsupported quantization scheme: ", quote(rotations_), " means rotated inputs");
    }
    for (const Stranger& each : strangers_) {
      // msModelSlim repeats its scheme in config.json.
      const bool repeats = config.quant_method == "msmodelslim" && each.key.ends_with("quantize");
      const auto supplied = config.supplied.find(each.key);
      const bool excused = each.in_metadata && supplied != config.supplied.end() &&
                           std::holds_alternative<std::monostate>(supplied->second);
      if (repeats || excused || (each.beside_codes_only && config.quant_method.empty())) continue;
      if (contains(each.key, "hadamard")) {
        fail("unsupported quantization scheme: ", each.place, " has the key ", quote(each.key),
             ", which means rotated inputs");
      }
      fail_unknown_key(each.key, each.place);
    }
  } catch (const Error& error) {
    config.refusal = error.what();
  }
}

}  // namespace tilefold::detail
