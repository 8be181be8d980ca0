# Compiler settings for this project's own targets.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# A contracted multiply-add rounds differently, and results must not depend on the processor.
# These come after a parent project's flags, and after the user's.
set(flags -Wall -Wextra -Wshadow -ffp-contract=off -fno-fast-math -fno-semantic-interposition)
# A parent without a build type would leave the kernels unoptimized, and 50 times slower.
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  list(APPEND flags -O3)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(APPEND flags -Wno-psabi)
endif()
if(TILEFOLD_WERROR)
  list(APPEND flags -Werror)
endif()
if(TILEFOLD_SANITIZE)
  list(APPEND flags -fsanitize=${TILEFOLD_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_definitions(TILEFOLD_SANITIZED)
  add_link_options(-fsanitize=${TILEFOLD_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flags}>")

# The reference and the makers of test data take most of a test's time, and are not what it checks.
function(tilefold_trusted_code target)
  if(TILEFOLD_SANITIZE)
    target_compile_options(${target} PRIVATE -O2 -fno-sanitize=all)
  endif()
endfunction()

# Most files take less time to compile than the standard headers that they include, so a target
# compiles several as one. -DCMAKE_UNITY_BUILD=OFF compiles each by itself.
function(tilefold_in_batches target)
  if(NOT DEFINED CMAKE_UNITY_BUILD)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 12)
  endif()
endfunction()
