# Slow, obvious definitions of docs/numerics.md. They take only types from the library.
add_library(tilefold_reference STATIC
  activations.cpp
  attention.cpp
  codecs.cpp
  elements.cpp
  expected.cpp
  experts.cpp
  ggml.cpp
  matmul.cpp
  quantize.cpp
  recurrent.cpp
  sums.cpp
  weight_quantizers.cpp
)
tilefold_in_batches(tilefold_reference)
target_compile_options(tilefold_reference PRIVATE $<$<CONFIG:Release>:-O2>)
tilefold_trusted_code(tilefold_reference)
target_include_directories(tilefold_reference PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(tilefold_reference PUBLIC tilefold)
