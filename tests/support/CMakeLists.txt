# Buffers, data and executors for any suite. They need no GoogleTest.
add_library(tilefold_test_support STATIC array.cpp data.cpp guarded.cpp isas.cpp)
tilefold_in_batches(tilefold_test_support)
target_link_libraries(tilefold_test_support PUBLIC tilefold_reference)
target_compile_options(tilefold_test_support PRIVATE -O1)
tilefold_trusted_code(tilefold_test_support)

add_library(tilefold_test_ledger OBJECT ledger.cpp)
target_link_libraries(tilefold_test_ledger PUBLIC GTest::gtest)
tilefold_test_code(tilefold_test_ledger)
