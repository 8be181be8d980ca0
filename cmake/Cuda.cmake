# The CUDA toolkit and CUTLASS's headers, for TILEFOLD_CUDA.

# src/cuda spells out the architecture and the standard, since CMake 3.25 knows neither sm_90a nor
# that nvcc has C++20.
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_STANDARD 17)
enable_language(CUDA)
set(CMAKE_CUDA17_STANDARD_COMPILE_OPTION "")
set(CMAKE_CUDA17_EXTENSION_COMPILE_OPTION "")
find_package(CUDAToolkit 12.4 REQUIRED)

# A checkout or installation under CUTLASS_ROOT, conda-forge's cutlass, or PyPI's nvidia-cutlass.
find_program(TILEFOLD_PYTHON3 NAMES python3 python)
execute_process(
  COMMAND ${TILEFOLD_PYTHON3} -c
    "import importlib.util as u; print(*u.find_spec('cutlass_library').submodule_search_locations)"
  OUTPUT_VARIABLE cutlass_wheel OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(CUTLASS_INCLUDE_DIR cutlass/gemm/collective/collective_builder.hpp
  HINTS ${CUTLASS_ROOT} ENV CUTLASS_ROOT ${cutlass_wheel} ENV CONDA_PREFIX
  PATH_SUFFIXES include source/include cutlass_library/source/include)
if(NOT CUTLASS_INCLUDE_DIR)
  # The folder does not exist, so that CUTLASS's own build is left out.
  FetchContent_Declare(cutlass GIT_REPOSITORY https://github.com/NVIDIA/cutlass GIT_TAG v4.2.0
                       GIT_SHALLOW ON SOURCE_SUBDIR headers-only)
  FetchContent_MakeAvailable(cutlass)
  set(CUTLASS_INCLUDE_DIR ${cutlass_SOURCE_DIR}/include)
endif()
