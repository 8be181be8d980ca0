# Included in an older llama.cpp's build. It compiles a file for each model, which takes many minutes.
function(compile_models_together)
  set_target_properties(llama PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  file(GLOB sources ${CMAKE_SOURCE_DIR}/src/*.cpp ${CMAKE_SOURCE_DIR}/src/models/*.cpp)
  foreach(source IN LISTS sources)
    # Two files may each have a helper of the same name.
    file(STRINGS ${source} helpers REGEX "^(static|namespace) ")
    if(helpers OR NOT source MATCHES "/src/models/")
      set_source_files_properties(${source} TARGET_DIRECTORY llama PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    endif()
  endforeach()
endfunction()

if(PROJECT_NAME STREQUAL "llama.cpp")
  cmake_language(DEFER CALL compile_models_together)
endif()
