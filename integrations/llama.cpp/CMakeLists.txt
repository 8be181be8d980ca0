# libggml-tilefold.so, a back end that llama.cpp loads from GGML_BACKEND_PATH. It is compiled against
# ggml's headers alone, and finds ggml's functions in the program that loads it.

set(ggml ${TILEFOLD_LLAMA_SOURCE}/ggml)
if(NOT EXISTS ${ggml}/src/ggml-backend-impl.h)
  message(FATAL_ERROR "TILEFOLD_LLAMA_SOURCE must name the source of llama.cpp, but there is no "
                      "${ggml}/src/ggml-backend-impl.h")
endif()

# The version and the numbered ops of that source, which host.cpp compares with the host's.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ggml}/CMakeLists.txt ${ggml}/include/ggml.h)
file(STRINGS ${ggml}/CMakeLists.txt version REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) [0-9]+\\)")
list(TRANSFORM version REPLACE "[^0-9]" "")
list(JOIN version . version)
file(STRINGS ${ggml}/include/ggml.h ops REGEX "^ +GGML_OP_[A-Z0-9_]+( = 0)?,")
list(FILTER ops EXCLUDE REGEX "GGML_OP_(COUNT|POOL_MAX|POOL_AVG|POOL_COUNT),")
list(TRANSFORM ops REPLACE "^ +GGML_OP_([A-Z0-9_]+).*" "\"\\1\"")
list(JOIN ops ", " ops)
file(CONFIGURE OUTPUT built_for.hpp @ONLY CONTENT [[
#define TILEFOLD_GGML_VERSION "@version@"
#define TILEFOLD_GGML_OPS @ops@
]])

add_library(ggml-tilefold MODULE
  backend.cpp
  cpu.cpp
  graph.cpp
  host.cpp
  key_selection.cpp
  memory.cpp
  ops/attention.cpp
  ops/experts.cpp
  ops/float_matmul.cpp
  ops/matmul.cpp
  ops/recurrent.cpp
  ops/recurrent_order.cpp
  plan.cpp
  state_route.cpp
  weights.cpp
)
tilefold_in_batches(ggml-tilefold)
set_target_properties(ggml-tilefold PROPERTIES
  CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
target_include_directories(ggml-tilefold PRIVATE . ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(ggml-tilefold SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
target_link_libraries(ggml-tilefold PRIVATE tilefold::tilefold OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
# OpenMP's workers and the workspaces of other threads outlive an unloading.
target_link_options(ggml-tilefold PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)
