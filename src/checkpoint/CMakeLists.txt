add_library(tilefold_checkpoint
  atomic_file.cpp
  checkpoint.cpp
  config.cpp
  conversion.cpp
  conversion_config.cpp
  gguf.cpp
  json.cpp
  layer.cpp
  locate.cpp
  mapped_file.cpp
  naming.cpp
  npy.cpp
  projection.cpp
  quantize_checkpoint.cpp
  router.cpp
  safetensors.cpp
  store.cpp
  stored_tensor.cpp
  text.cpp
  weights.cpp
  weights_scheme.cpp
)
add_library(tilefold::checkpoint ALIAS tilefold_checkpoint)
set_target_properties(tilefold_checkpoint PROPERTIES EXPORT_NAME checkpoint)
target_link_libraries(tilefold_checkpoint
  PUBLIC tilefold
  PRIVATE $<BUILD_INTERFACE:tilefold_internals> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
