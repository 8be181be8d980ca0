# Each folder here that has a CMakeLists.txt is a suite.

# Test code takes longer to optimize than to run, and its headers longer to read than itself.
function(tilefold_test_code name)
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()

if(TARGET gtest)
  tilefold_test_code(gtest)
endif()

# tilefold_test(NAME SOURCES file... [LIBRARIES target...])
# Builds a GoogleTest binary against the library and the reference, and runs it as one ctest test.
# It may include "tests/support/..." and "reference/...".
function(tilefold_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE
    tilefold_reference tilefold_test_ledger GTest::gtest_main ${arg_LIBRARIES})
  tilefold_test_code(${name})
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  # Under sanitizers, a suite takes about ten times as long.
  set_tests_properties(${name} PROPERTIES TIMEOUT 1800)
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
