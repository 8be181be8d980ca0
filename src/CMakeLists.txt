add_library(tilefold
  formats/mx_row.cpp
  formats/packer.cpp
  formats/weights.cpp
  ops/names.cpp
  plan/hardware.cpp
  plan/planner.cpp
  plan/schedule.cpp
  support/pages.cpp
)
add_library(tilefold::tilefold ALIAS tilefold)
target_compile_features(tilefold PUBLIC cxx_std_20)
target_compile_definitions(tilefold PRIVATE TILEFOLD_VERSION="${PROJECT_VERSION}")
target_include_directories(tilefold
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(tilefold PRIVATE OpenMP::OpenMP_CXX)

# For this project's tools and tests, which may include headers under src/.
add_library(tilefold_internals INTERFACE)
target_include_directories(tilefold_internals INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(tilefold_internals INTERFACE tilefold)
