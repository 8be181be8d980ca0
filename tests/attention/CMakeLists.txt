# The made-up calls, which the fuzz targets use too.
add_library(tilefold_attention_cases STATIC cases.cpp recurrent_cases.cpp)
target_link_libraries(tilefold_attention_cases PUBLIC tilefold_test_support)
tilefold_test_code(tilefold_attention_cases)

tilefold_test(attention_test SOURCES attention_test.cpp recurrent_test.cpp
              LIBRARIES tilefold_attention_cases tilefold_internals)
