#include "cli/run/arrays.hpp"

#include "checkpoint/locate.hpp"
#include "checkpoint/safetensors.hpp"

namespace tilefold::cli {
namespace {

using detail::fail;

FloatArray parse_only_tensor(detail::Bytes file) {
  const std::vector<detail::StoredTensor> tensors = detail::parse_safetensors(file).tensors;
  if (tensors.size() != 1) fail("the file must hold one tensor, and it holds ", tensors.size());
  return tensors.front().to_floats();
}

}  // namespace

FloatArray read_array(const std::string& path) {
  return detail::MappedFile(path).parse([&](detail::Bytes file) {
    if (detail::is_npy(file)) return detail::parse_npy(file);
    if (detail::is_safetensors(file) || path.ends_with(".safetensors")) {
      return parse_only_tensor(file);
    }
    fail("this is neither a .npy nor a safetensors file");
  });
}

void check_output(const std::string& path, const std::string& checkpoint,
                  const std::string& input) {
  const detail::AtomicFile trial(path);
  if (!input.empty()) detail::check_distinct(input, path, "the input");
  if (!checkpoint.empty()) detail::check_harmless(checkpoint, path);
}

void write_array(const std::string& path, const FloatArray& array) {
  const detail::Bytes bytes = std::as_bytes(std::span(array.values));
  if (path.ends_with(".safetensors")) {
    detail::SafetensorsWriter writer(path, {{"output", "F32", array.shape}});
    writer.append("output", bytes);
    return writer.commit();
  }
  detail::AtomicFile file(path);
  file.write(detail::npy_header(array.shape));
  file.write(bytes);
  file.commit();
}

}  // namespace tilefold::cli
