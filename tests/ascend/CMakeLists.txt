if(NOT TILEFOLD_ASCEND)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tilefold_test(ascend_test SOURCES ${sources}
              LIBRARIES tilefold_ascend tilefold_internals tilefold_test_support)

# These need Huawei's compiler and LLVM, so scripts/test-ascend builds and runs them.
function(tilefold_compiled_test name source)
  add_executable(${name} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(${name} PRIVATE
    tilefold_ascend_host tilefold_test_ledger tilefold_test_support ${ARGN})
  tilefold_test_code(${name})
endfunction()

tilefold_compiled_test(ascend_compiled_test compiled/emitted_test.cpp GTest::gtest_main)
if(TARGET tilefold_distributed)
  tilefold_compiled_test(ascend_exchange_test compiled/exchange_test.cpp tilefold_distributed
                         GTest::gtest)
endif()
