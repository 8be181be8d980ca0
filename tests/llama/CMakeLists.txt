# Helpers of the Python tests here, which scripts/check-llama runs.
if(NOT TILEFOLD_LLAMA_SOURCE)
  return()
endif()

# scripts/llama builds llama.cpp there.
set(llama_libraries ${TILEFOLD_LLAMA_SOURCE}/../../build/bin)
add_executable(llama_logits EXCLUDE_FROM_ALL logits.cpp)
target_link_directories(llama_logits PRIVATE ${llama_libraries})
target_link_libraries(llama_logits PRIVATE llama ggml ggml-base)
add_library(llama_impostor MODULE EXCLUDE_FROM_ALL impostor.cpp)
set_target_properties(llama_impostor PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
foreach(helper llama_logits llama_impostor)
  target_compile_options(${helper} PRIVATE -O0)
  target_include_directories(${helper} SYSTEM PRIVATE
    ${TILEFOLD_LLAMA_SOURCE}/include ${TILEFOLD_LLAMA_SOURCE}/ggml/include ${TILEFOLD_LLAMA_SOURCE}/ggml/src)
endforeach()
