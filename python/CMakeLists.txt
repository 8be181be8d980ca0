# The Python package. It is importable from <build>/python, and is the install component "python".

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

set(package ${CMAKE_CURRENT_BINARY_DIR}/tilefold)
file(MAKE_DIRECTORY ${package}/bin)
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/tilefold tilefold/[a-z]*
     tilefold/_*.py tilefold/_*.pyi)
foreach(entry IN LISTS entries)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/tilefold/${entry} ${package}/${entry} SYMBOLIC)
endforeach()

add_custom_target(tilefold_python)

# Builds the extension tilefold.<name>. An optional back end has one of its own, so that
# `import tilefold` loads neither MPI nor CUDA.
function(tilefold_extension name)
  cmake_parse_arguments(PARSE_ARGV 1 its "" "" "SOURCES;LIBRARIES")
  nanobind_add_module(${name} NB_SUPPRESS_WARNINGS NB_DOMAIN tilefold ${its_SOURCES})
  target_link_libraries(${name} PRIVATE tilefold_internals ${its_LIBRARIES})
  target_link_options(${name} PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)
  set_target_properties(${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  add_dependencies(tilefold_python ${name})
  install(TARGETS ${name} LIBRARY DESTINATION tilefold COMPONENT python EXCLUDE_FROM_ALL)
endfunction()

tilefold_extension(_native
  SOURCES src/module.cpp src/arrays.cpp src/operators.cpp src/checkpoint.cpp src/attention.cpp
          src/layers.cpp src/recurrent.cpp
  LIBRARIES tilefold::checkpoint)
tilefold_in_batches(_native)
# nanobind optimizes for size, and this file has loops over values.
set_source_files_properties(src/layers.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
# nanobind's own sources are not held to this project's warnings, nor to its linter.
target_compile_options(nanobind-static PRIVATE -w -O1)
set_target_properties(nanobind-static PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

if(TARGET tilefold_distributed)
  tilefold_extension(_distributed SOURCES src/distributed.cpp LIBRARIES tilefold::distributed)
endif()
if(TILEFOLD_CUDA)
  tilefold_extension(_cuda SOURCES src/cuda.cpp LIBRARIES tilefold::cuda)
endif()

if(TARGET tilefold_cli)
  add_dependencies(tilefold_python tilefold_cli)
  file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/tilefold ${package}/bin/tilefold SYMBOLIC)
  install(TARGETS tilefold_cli RUNTIME DESTINATION tilefold/bin COMPONENT python EXCLUDE_FROM_ALL)
endif()

if(TARGET ggml-tilefold)
  add_dependencies(tilefold_python ggml-tilefold)
  file(CREATE_LINK ${PROJECT_BINARY_DIR}/lib ${package}/lib SYMBOLIC)
  install(TARGETS ggml-tilefold tilefold-preload
          LIBRARY DESTINATION tilefold/lib COMPONENT python EXCLUDE_FROM_ALL)
endif()
