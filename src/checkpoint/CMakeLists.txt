# Each group uses only those above it.
add_library(tilefold_checkpoint
  # Bytes and text
  text.cpp json.cpp mapped_file.cpp atomic_file.cpp
  # File formats: bytes to StoredTensors
  stored_tensor.cpp safetensors.cpp gguf.cpp npy.cpp
  # A checkpoint: a path to a Store of tensors and settings
  locate.cpp settings.cpp config.cpp config_quantization.cpp declarations.cpp store.cpp
  # Weights: a reader for each quantization scheme, and the choice among them
  weights.cpp scheme.cpp scheme_bytes.cpp scheme_words.cpp scheme_gguf.cpp weights_scheme.cpp
  # A model: modules to layers
  ledger.cpp naming.cpp projection.cpp gather.cpp
  architectures.cpp layer_activation.cpp layer_router.cpp layer.cpp
  # What to write when quantizing
  conversion_layout.cpp conversion.cpp conversion_config.cpp conversion_rows.cpp
  # The public interface
  router.cpp checkpoint.cpp fingerprint.cpp quantize_checkpoint.cpp
)
add_library(tilefold::checkpoint ALIAS tilefold_checkpoint)
set_target_properties(tilefold_checkpoint PROPERTIES EXPORT_NAME checkpoint)
tilefold_in_batches(tilefold_checkpoint)
target_link_libraries(tilefold_checkpoint
  PUBLIC tilefold
  PRIVATE $<BUILD_INTERFACE:tilefold_internals> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
