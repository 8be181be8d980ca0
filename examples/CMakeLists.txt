# Each example checks its own result, so ctest runs them too.
foreach(example matmul experts custom_step program)
  add_executable(example_${example} ${example}.cpp)
  target_link_libraries(example_${example} PRIVATE tilefold::tilefold)
  add_test(NAME example_${example} COMMAND example_${example})
endforeach()

if(TILEFOLD_ASCEND)
  add_executable(example_ascend_pipeline ascend_pipeline.cpp)
  target_link_libraries(example_ascend_pipeline PRIVATE tilefold::ascend)
  add_test(NAME example_ascend_pipeline COMMAND example_ascend_pipeline)
endif()

enable_language(C)
add_executable(example_c experts.c)
set_target_properties(example_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
if(TILEFOLD_SANITIZE)
  # The sanitizers' runtime is that of the C++ compiler.
  set_target_properties(example_c PROPERTIES LINKER_LANGUAGE CXX)
endif()
target_compile_options(example_c PRIVATE -Wall -pedantic-errors)
target_link_libraries(example_c PRIVATE tilefold::c m)
add_test(NAME example_c COMMAND example_c)
