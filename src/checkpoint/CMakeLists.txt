add_library(tilefold_checkpoint
  atomic_file.cpp
  text.cpp
)
add_library(tilefold::checkpoint ALIAS tilefold_checkpoint)
set_target_properties(tilefold_checkpoint PROPERTIES EXPORT_NAME checkpoint)
target_link_libraries(tilefold_checkpoint
  PUBLIC tilefold
  PRIVATE $<BUILD_INTERFACE:tilefold_internals> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
