# Helpers of the Python tests here, which scripts/check-llama runs.
if(NOT TILEFOLD_LLAMA_SOURCE)
  return()
endif()

add_executable(llama_logits EXCLUDE_FROM_ALL logits.cpp)
add_library(llama_impostor MODULE EXCLUDE_FROM_ALL impostor.cpp)
add_library(llama_mock_devices MODULE EXCLUDE_FROM_ALL mock_devices.cpp)
foreach(helper llama_logits llama_impostor llama_mock_devices)
  set_target_properties(${helper} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  # llama_logits is built for older versions too, which lack what replaces the deprecated calls.
  target_compile_options(${helper} PRIVATE -O0 -Wno-deprecated-declarations)
  target_include_directories(${helper} SYSTEM PRIVATE
    ${TILEFOLD_LLAMA_SOURCE}/include ${TILEFOLD_LLAMA_SOURCE}/ggml/include ${TILEFOLD_LLAMA_SOURCE}/ggml/src)
  # scripts/llama builds llama.cpp there.
  target_link_directories(${helper} PRIVATE ${TILEFOLD_LLAMA_SOURCE}/../../build/bin)
  target_link_libraries(${helper} PRIVATE -Wl,--no-as-needed llama ggml ggml-base ggml-cpu)
endforeach()
