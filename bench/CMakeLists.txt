# The adapters in peers/ are a project of their own: see docs/benchmarks.md.
file(GLOB sources CONFIGURE_DEPENDS *.cpp report/*.cpp suites/*.cpp)
add_library(tilefold_bench STATIC ${sources})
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
