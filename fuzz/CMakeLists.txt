# The targets are plain functions, so that the tests run them too, with any compiler.
add_library(tilefold_fuzz_targets STATIC
  attention.cpp borrowed.cpp c_header.cpp layers.cpp operators.cpp program.cpp readers.cpp recurrent.cpp)
target_link_libraries(tilefold_fuzz_targets PUBLIC
  tilefold::c tilefold_attention_cases tilefold_checkpoint tilefold_internals tilefold_test_support)
tilefold_test_code(tilefold_fuzz_targets)

if(TILEFOLD_FUZZ)
  add_custom_target(fuzzers)
  foreach(name safetensors gguf npy config layers operators borrowed attention recurrent program c_header)
    add_executable(fuzz_${name} entry.cpp)
    target_compile_definitions(fuzz_${name} PRIVATE TILEFOLD_FUZZ_TARGET=${name})
    target_link_libraries(fuzz_${name} PRIVATE tilefold_fuzz_targets)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
    add_dependencies(fuzzers fuzz_${name})
  endforeach()
endif()
