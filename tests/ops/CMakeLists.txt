# The harness, which the GPU's tests use too.
add_library(tilefold_trials STATIC layer.cpp trial.cpp)
target_link_libraries(tilefold_trials PUBLIC tilefold_test_support GTest::gtest)
tilefold_test_code(tilefold_trials)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp allocations.cpp amx_model.cpp)
# The model compiles vector code as an instruction set does, and would take long at -O0.
set_source_files_properties(amx_model.cpp PROPERTIES COMPILE_OPTIONS -O2 SKIP_UNITY_BUILD_INCLUSION ON)
find_package(Threads REQUIRED)
tilefold_test(ops_test SOURCES ${sources}
              LIBRARIES tilefold_internals tilefold_trials OpenMP::OpenMP_CXX Threads::Threads)
# It takes longest, so it starts first.
set_tests_properties(ops_test PROPERTIES COST 100)
add_test(NAME ops_under_a_thread_limit COMMAND ops_test --gtest_filter=OpenMp.TheHosts*)
set_tests_properties(ops_under_a_thread_limit PROPERTIES ENVIRONMENT OMP_THREAD_LIMIT=2)
if(NOT TILEFOLD_SANITIZE)
  add_test(NAME ops_large_batch COMMAND ops_test --gtest_also_run_disabled_tests --gtest_filter=*56000*)
  set_tests_properties(ops_large_batch PROPERTIES RESOURCE_LOCK gigabytes)
endif()
