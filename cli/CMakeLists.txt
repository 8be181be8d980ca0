# Each subcommand is a file or a folder, and registers itself: see command.hpp.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "_mpi\\.cpp$")
if(NOT TILEFOLD_ASCEND)
  list(FILTER sources EXCLUDE REGEX "/cli/(chip_[a-z]+|emit|simulate/[a-z]+)\\.cpp$")
endif()
add_executable(tilefold_cli ${sources})
set_target_properties(tilefold_cli PROPERTIES OUTPUT_NAME tilefold)
tilefold_in_batches(tilefold_cli)
target_include_directories(tilefold_cli PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(tilefold_cli PRIVATE
  tilefold_internals
  tilefold_checkpoint
  tilefold_reference
  tilefold_bench
  CLI11::CLI11
  nlohmann_json::nlohmann_json)

if(TILEFOLD_ASCEND)
  target_compile_definitions(tilefold_cli PRIVATE TILEFOLD_CLI_ASCEND)
  target_link_libraries(tilefold_cli PRIVATE tilefold_ascend_host)
endif()

if(TARGET tilefold_distributed)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_mpi.cpp ${PROJECT_SOURCE_DIR}/bench/mpi/*.cpp)
  target_sources(tilefold_cli PRIVATE ${sources})
  target_compile_definitions(tilefold_cli PRIVATE TILEFOLD_CLI_MPI)
  target_link_libraries(tilefold_cli PRIVATE tilefold_distributed)
endif()

# The libraries do the heavy work, and most of this is messages and JSON, which are slow to optimize.
target_compile_options(tilefold_cli PRIVATE $<$<CONFIG:Release>:-O1>)
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
if(TILEFOLD_SANITIZE)
  target_compile_options(tilefold_cli PRIVATE -O0)
endif()
