add_library(tilefold_ascend
  accesses.cpp
  check.cpp
  chip.cpp
  contents.cpp
  emit/cube.cpp
  emit/emit.cpp
  emit/int8.cpp
  emit/int8_cube.cpp
  emit/long_rows.cpp
  emit/manifest.cpp
  emit/mx.cpp
  emit/plan.cpp
  emit/walk.cpp
  emit/writer.cpp
  graph.cpp
  kernels/all_to_all.cpp
  kernels/cube.cpp
  kernels/matmul.cpp
  kernels/swiglu.cpp
  kernels/tiles.cpp
  kernels/vector.cpp
  program.cpp
  published.cpp
  refit.cpp
  ring.cpp
  shared.cpp
  simulate.cpp
  tiling.cpp
)
tilefold_in_batches(tilefold_ascend)
add_library(tilefold::ascend ALIAS tilefold_ascend)
target_include_directories(tilefold_ascend PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(tilefold_ascend
  PUBLIC tilefold PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
target_compile_options(tilefold_ascend PRIVATE $<$<CONFIG:Release>:-O2>)

# Runs compiled kernels on the host, for the command and the tests. It starts the compiler and LLVM
# as programs, so building it needs neither.
if(TILEFOLD_CLI OR TILEFOLD_TESTS)
  file(GLOB host_sources CONFIGURE_DEPENDS host/*.cpp)
  add_library(tilefold_ascend_host STATIC ${host_sources})
  tilefold_in_batches(tilefold_ascend_host)
  target_link_libraries(tilefold_ascend_host
    PUBLIC tilefold_ascend tilefold_internals PRIVATE tilefold_checkpoint ${CMAKE_DL_LIBS})
  target_compile_options(tilefold_ascend_host PRIVATE $<$<CONFIG:Release>:-O2>)
  if(TILEFOLD_SANITIZE)
    target_compile_options(tilefold_ascend_host PRIVATE -O0)
  endif()
endif()
