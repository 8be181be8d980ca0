# libggml-tilefold.so, which llama.cpp loads as a back end. It needs nothing of llama.cpp to build:
# ggml.hpp describes the interface, and the functions are found in the program that loads it.

file(GLOB sources CONFIGURE_DEPENDS *.cpp ops/*.cpp)
list(FILTER sources EXCLUDE REGEX "/(preload|check_interface)\\.cpp$")
add_library(ggml-tilefold MODULE ${sources})
tilefold_in_batches(ggml-tilefold)
set_target_properties(ggml-tilefold PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_include_directories(ggml-tilefold PRIVATE .)
target_link_libraries(ggml-tilefold PRIVATE tilefold::tilefold ${CMAKE_DL_LIBS})
# The host's devices point into it.
target_link_options(ggml-tilefold PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)

add_library(tilefold-preload MODULE preload.cpp)
target_link_libraries(tilefold-preload PRIVATE ${CMAKE_DL_LIBS})
target_link_options(tilefold-preload PRIVATE LINKER:--as-needed)
add_dependencies(ggml-tilefold tilefold-preload)
set_target_properties(ggml-tilefold tilefold-preload PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

if(TILEFOLD_LLAMA_SOURCE)
  set(ggml ${TILEFOLD_LLAMA_SOURCE}/ggml)
  if(NOT EXISTS ${ggml}/src/ggml-backend-impl.h)
    message(FATAL_ERROR "TILEFOLD_LLAMA_SOURCE must name the source of llama.cpp, but there is no "
                        "${ggml}/src/ggml-backend-impl.h")
  endif()
  add_library(tilefold_check_ggml OBJECT check_interface.cpp)
  target_include_directories(tilefold_check_ggml SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
  add_dependencies(ggml-tilefold tilefold_check_ggml)
endif()
