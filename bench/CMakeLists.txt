add_library(tilefold_bench STATIC
  ceilings.cpp
  data.cpp
  probes.cpp
  timing.cpp
  workloads.cpp
)
target_include_directories(tilefold_bench PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(tilefold_bench PUBLIC tilefold PRIVATE OpenMP::OpenMP_CXX)
# A ceiling is the machine's, whatever the build type.
set_source_files_properties(probes.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
