# scripts/llama includes this in ggml's part of llama.cpp's build. Only ggml computes, so only ggml is
# worth the time that -O3 takes.
add_compile_options(-O3)

# GCC 12's _tile_loadconfig declares that it reads 8 of its 64 bytes. The stores to the others are
# then removed as dead, and ggml's first AMX instruction raises SIGILL.
function(keep_amx_configuration)
  set_property(SOURCE ${PROJECT_SOURCE_DIR}/src/ggml-cpu/amx/mmq.cpp DIRECTORY src
               APPEND PROPERTY COMPILE_OPTIONS -fno-tree-dse -fno-dse)
endfunction()

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  cmake_language(DEFER CALL keep_amx_configuration)
endif()
