# Attention and the recurrent layers are part of the core library. Each instruction set compiles the
# same headers for itself.
set(sets isa/portable.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND sets isa/avx2.cpp)
  if(NOT TILEFOLD_AVX2_ONLY)
    list(APPEND sets isa/avx512.cpp)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  list(APPEND sets isa/neon.cpp)
endif()
target_sources(tilefold PRIVATE
  ../../ops/attention.cpp ../../ops/float_layers.cpp ../../ops/float_linear.cpp
  ../../ops/recurrent.cpp ../recurrent/convolution.cpp ../recurrent/recurrence.cpp
  block.cpp job.cpp kernels.cpp operands.cpp visibility.cpp ${sets})
set_source_files_properties(${sets} TARGET_DIRECTORY tilefold PROPERTIES
  COMPILE_OPTIONS $<$<CONFIG:Release>:-O2> SKIP_UNITY_BUILD_INCLUSION ON)
# On Arm, GCC would move all of a tile's loads to its start, and then spill them.
set_property(SOURCE isa/neon.cpp TARGET_DIRECTORY tilefold APPEND PROPERTY
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
