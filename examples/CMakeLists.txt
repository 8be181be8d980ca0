# Each example checks its own result, so ctest runs them too.
foreach(example matmul experts custom_step)
  add_executable(example_${example} ${example}.cpp)
  target_link_libraries(example_${example} PRIVATE tilefold::tilefold)
  add_test(NAME example_${example} COMMAND example_${example})
endforeach()

add_executable(example_ascend_pipeline ascend_pipeline.cpp)
target_link_libraries(example_ascend_pipeline PRIVATE tilefold::ascend)
add_test(NAME example_ascend_pipeline COMMAND example_ascend_pipeline)
