add_library(tilefold_ascend
  accesses.cpp
  check.cpp
  chip.cpp
  contents.cpp
  graph.cpp
  kernels/cube.cpp
  kernels/grouped.cpp
  kernels/matmul.cpp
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
target_link_libraries(tilefold_ascend PUBLIC tilefold)
target_compile_options(tilefold_ascend PRIVATE $<$<CONFIG:Release>:-O2>)
