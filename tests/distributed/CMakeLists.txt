if(NOT TARGET tilefold_distributed)
  return()
endif()

add_executable(distributed_test
  experts_test.cpp matmul_test.cpp projection_test.cpp world.cpp
  ${PROJECT_SOURCE_DIR}/bench/mpi/projection.cpp)
target_link_libraries(distributed_test PRIVATE
  tilefold_distributed tilefold_internals tilefold_test_ledger tilefold_test_support)
tilefold_test_code(distributed_test)

# Open MPI needs leave to run as root, and with more ranks than cores. It never frees all it has.
file(STRINGS mpirun.env environment)

function(tilefold_mpi_test name ranks)
  add_test(NAME ${name} COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks}
                                $<TARGET_FILE:distributed_test> --gtest_brief=1 ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS mpi TIMEOUT 600 ENVIRONMENT "${environment}")
endfunction()

foreach(ranks 1 2 3 4 8)
  tilefold_mpi_test(distributed_on_${ranks} ${ranks})
endforeach()

# It takes 10 GB, and the sanitizers would learn nothing from its size.
cmake_host_system_information(RESULT mebibytes QUERY TOTAL_PHYSICAL_MEMORY)
if(mebibytes GREATER 15000 AND NOT TILEFOLD_SANITIZE)
  tilefold_mpi_test(distributed_large_chunk 2 --gtest_also_run_disabled_tests --gtest_filter=*Gibibytes*)
  set_tests_properties(distributed_large_chunk PROPERTIES RESOURCE_LOCK gigabytes)
endif()

# Tests that must end the whole job, with some last words.
function(tilefold_fatal_test name test words)
  tilefold_mpi_test(${name} 2 --gtest_also_run_disabled_tests --gtest_filter=*${test}*)
  set_tests_properties(${name} PROPERTIES
    PASS_REGULAR_EXPRESSION ${words} FAIL_REGULAR_EXPRESSION "a rank returned")
endfunction()

tilefold_fatal_test(distributed_killed_rank LoseARank "signal 9")
tilefold_fatal_test(distributed_broken_schedule LoseTheSchedule "rank 1 cannot go on")
