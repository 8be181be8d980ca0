# Buffers, data and executors for any suite. Nothing here needs GoogleTest.
add_library(tilefold_test_support STATIC array.cpp data.cpp guarded.cpp)
tilefold_in_batches(tilefold_test_support)
target_link_libraries(tilefold_test_support PUBLIC tilefold_reference)
target_compile_options(tilefold_test_support PRIVATE -O1)
