# Only the C interface is used, so any build of MPI will do.
set(MPI_CXX_SKIP_MPICXX ON)
if(TILEFOLD_MPI STREQUAL "AUTO")
  find_package(MPI 3.0 QUIET COMPONENTS CXX)
elseif(TILEFOLD_MPI)
  find_package(MPI 3.0 REQUIRED COMPONENTS CXX)
endif()
if(NOT TILEFOLD_MPI OR NOT MPI_CXX_FOUND)
  message(STATUS "Building without MPI")
  return()
endif()

add_library(tilefold_distributed
  all_to_all_matmul.cpp
  chunks.cpp
  communicator.cpp
  exchange.cpp
  experts.cpp
  matmul_all_to_all.cpp
  ring.cpp
  token_pool.cpp
  traffic.cpp
)
add_library(tilefold::distributed ALIAS tilefold_distributed)
set_target_properties(tilefold_distributed PROPERTIES EXPORT_NAME distributed)
target_link_libraries(tilefold_distributed
  PUBLIC tilefold tilefold_checkpoint MPI::MPI_CXX
  PRIVATE $<BUILD_INTERFACE:tilefold_internals>)
tilefold_in_batches(tilefold_distributed)
