# The adapters in peers/ are a project of their own: see docs/benchmarks.md.
add_library(tilefold_bench STATIC
  ceilings.cpp
  charts.cpp
  data.cpp
  json.cpp
  peer.cpp
  probes.cpp
  report.cpp
  roofline.cpp
  runner.cpp
  suites.cpp
  suites/experts.cpp
  suites/formats.cpp
  suites/fused.cpp
  suites/ladder.cpp
  suites/matmul.cpp
  suites/operands.cpp
  suites/sweep.cpp
  svg.cpp
  text.cpp
  timing.cpp
  workloads.cpp
)
tilefold_in_batches(tilefold_bench)
target_include_directories(tilefold_bench PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(tilefold_bench
  PUBLIC tilefold tilefold_internals
  PRIVATE tilefold_checkpoint tilefold_reference nlohmann_json::nlohmann_json
          OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

# Only the generator and the probes do heavy work. The rest compiles much faster at -O1.
target_compile_options(tilefold_bench PRIVATE -O1)
set_source_files_properties(data.cpp PROPERTIES COMPILE_OPTIONS -O2)
set_source_files_properties(probes.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
