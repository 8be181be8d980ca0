# The harness, which the GPU's tests use too.
add_library(tilefold_trials STATIC layer.cpp trial.cpp)
target_link_libraries(tilefold_trials PUBLIC tilefold_test_support GTest::gtest)
tilefold_test_code(tilefold_trials)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp allocations.cpp)
find_package(Threads REQUIRED)
tilefold_test(ops_test SOURCES ${sources} LIBRARIES tilefold_trials Threads::Threads)
if(TILEFOLD_SANITIZE)
  target_compile_definitions(ops_test PRIVATE TILEFOLD_SANITIZED)
endif()
