if(NOT TILEFOLD_ASCEND)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tilefold_test(ascend_test SOURCES ${sources}
              LIBRARIES tilefold_ascend tilefold_internals tilefold_test_support)

# It needs Huawei's compiler and LLVM, so scripts/test-ascend builds and runs it.
add_executable(ascend_compiled_test EXCLUDE_FROM_ALL compiled/emitted_test.cpp)
target_link_libraries(ascend_compiled_test PRIVATE tilefold_ascend_host GTest::gtest_main)
tilefold_test_code(ascend_compiled_test)
