#include "tests/checkpoint/files.hpp"

#include <cstdlib>

#include "checkpoint/locate.hpp"
#include "checkpoint/safetensors.hpp"
#include "tests/support/data.hpp"

namespace tilefold::test {

Files::Files() {
  std::string pattern = std::filesystem::temp_directory_path() / "tilefold-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot make " + pattern);
  folder = pattern;
  Random random(1);
  gate_up = random_tensor(random, Format::bfloat16, {experts, 2 * inner, hidden}, Texture::normal);
  down = random_tensor(random, Format::bfloat16, {experts, hidden, inner}, Texture::normal);
}

Files::~Files() {
  std::error_code ignored;
  std::filesystem::remove_all(folder, ignored);
}

std::filesystem::path Files::write(const std::string& name, std::string_view contents) const {
  detail::write_file(folder / name, contents);
  return folder / name;
}

std::string Files::read(const std::filesystem::path& path) {
  return std::string(detail::as_text(detail::MappedFile(path).bytes()));
}

std::string Files::listing() const {
  std::string names;
  for (const auto& path : detail::list_folder(folder)) {
    if (!names.empty()) names += ' ';
    names += path.filename().string();
  }
  return names;
}

std::filesystem::path Files::write_model() const {
  std::filesystem::create_directory(folder / "model");
  write("model/config.json",
        R"({"model_type": "mixtral", "hidden_act": "silu", "num_experts_per_tok": 2})");
  const std::string block = "model.layers.0.mlp.";
  detail::SafetensorsWriter writer(
      folder / "model/model.safetensors",
      {{block + "experts.gate_up_proj", "BF16", {experts, 2 * inner, hidden}},
       {block + "experts.down_proj", "BF16", {experts, hidden, inner}}});
  for (const auto& [name, tensor] : {std::pair("gate_up_proj", &gate_up), {"down_proj", &down}}) {
    writer.append(block + "experts." + name,
                  {static_cast<const std::byte*>(tensor->view().data), tensor->size_bytes()});
  }
  writer.commit();
  return folder / "model";
}

std::string safetensors_file(const std::string& header, std::size_t data_bytes) {
  const std::uint64_t length = header.size();
  std::string file(reinterpret_cast<const char*>(&length), sizeof length);
  return file.append(header).append(data_bytes, '\0');
}

::testing::AssertionResult refuses(const std::function<void()>& work, std::string_view cause) {
  try {
    work();
  } catch (const Error& error) {
    if (detail::contains(error.what(), cause)) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << '"' << error.what() << "\" lacks \"" << cause << '"';
  }
  return ::testing::AssertionFailure() << "nothing was thrown for \"" << cause << '"';
}

}  // namespace tilefold::test
