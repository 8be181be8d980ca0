# What the command has only in a build with MPI.
file(GLOB sources CONFIGURE_DEPENDS *.cpp ${PROJECT_SOURCE_DIR}/bench/mpi/*.cpp)
target_sources(tilefold_cli PRIVATE ${sources})
target_compile_definitions(tilefold_cli PRIVATE TILEFOLD_CLI_MPI)
target_link_libraries(tilefold_cli PRIVATE tilefold_distributed)
