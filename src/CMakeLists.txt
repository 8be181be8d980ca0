add_library(tilefold
  cpu/block_rows.cpp
  cpu/calls.cpp
  cpu/cores.cpp
  cpu/crew.cpp
  cpu/epilogue.cpp
  cpu/experts.cpp
  cpu/job.cpp
  cpu/kernel/amx_kernel.cpp
  cpu/kernel/column_walk.cpp
  cpu/kernel/decoded_kernel.cpp
  cpu/kernel/float_kernel.cpp
  cpu/kernel/integer_kernel.cpp
  cpu/kernel/kernel.cpp
  cpu/kernel/lengthwise_kernel.cpp
  cpu/kernel/scaled_kernel.cpp
  cpu/kernel/segment_walk.cpp
  cpu/kernel/staged_rows.cpp
  cpu/kernels.cpp
  cpu/numa.cpp
  cpu/operation.cpp
  cpu/pool.cpp
  cpu/row_codec.cpp
  cpu/source.cpp
  cpu/team.cpp
  cpu/tile/portable/portable.cpp
  cpu/tile/portable/portable_scaled.cpp
  cpu/track.cpp
  formats/grids.cpp
  formats/mx_row.cpp
  formats/nvfp4.cpp
  formats/packer.cpp
  formats/weights.cpp
  ops/check.cpp
  ops/check_experts.cpp
  ops/check_matmul.cpp
  ops/check_quantize.cpp
  ops/experts.cpp
  ops/indexed_matmul.cpp
  ops/matmul.cpp
  ops/names.cpp
  ops/pack.cpp
  ops/program.cpp
  ops/quantize.cpp
  ops/route.cpp
  ops/runtime.cpp
  ops/tap.cpp
  ops/tensor.cpp
  plan/hardware.cpp
  plan/planner.cpp
  plan/schedule.cpp
  support/pages.cpp
  formats/weight_quantizer.cpp
)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(tilefold PRIVATE cpu/tile/avx2/avx2.cpp cpu/tile/avx2/avx2_scaled.cpp)
  if(TILEFOLD_AVX2_ONLY)
    target_compile_definitions(tilefold PRIVATE TILEFOLD_AVX2_ONLY)
  else()
    target_sources(tilefold PRIVATE
      cpu/tile/amx/amx.cpp
      cpu/tile/amx/system.cpp
      cpu/tile/avx2/avx2_vnni.cpp
      cpu/tile/avx2/avx2_vnni_scaled.cpp
      cpu/tile/avx512/avx512.cpp
      cpu/tile/avx512/avx512_bf16.cpp
      cpu/tile/avx512/avx512_scaled.cpp
      cpu/tile/avx512/avx512_vbmi_scaled.cpp)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  target_sources(tilefold PRIVATE cpu/tile/neon/neon.cpp cpu/tile/neon/neon_scaled.cpp)
endif()
tilefold_in_batches(tilefold)
# Each instruction set compiles the same headers for itself. The tiles say themselves what to
# unroll, and -O3 only lengthens the build.
file(GLOB tiles cpu/tile/*/*.cpp)
set_source_files_properties(${tiles} PROPERTIES
  COMPILE_OPTIONS $<$<CONFIG:Release>:-O2> SKIP_UNITY_BUILD_INCLUSION ON)
# With sanitizers, optimizing the readers of all ggml's types takes longer than their tests.
if(TILEFOLD_SANITIZE)
  file(GLOB readers cpu/tile/*/*_scaled.cpp)
  set_property(SOURCE ${readers} APPEND PROPERTY COMPILE_OPTIONS -O0)
endif()
# On Arm, GCC would move all of a tile's loads to its start, and then spill them.
set_property(SOURCE cpu/tile/neon/neon.cpp cpu/tile/neon/neon_scaled.cpp APPEND PROPERTY
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
add_library(tilefold::tilefold ALIAS tilefold)
target_compile_features(tilefold PUBLIC cxx_std_20)
target_compile_definitions(tilefold PRIVATE TILEFOLD_VERSION="${PROJECT_VERSION}")
target_include_directories(tilefold
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(tilefold PRIVATE OpenMP::OpenMP_CXX)

# For this project's tools and tests, which may include headers under src/.
add_library(tilefold_internals INTERFACE)
target_include_directories(tilefold_internals INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(tilefold_internals INTERFACE tilefold)
