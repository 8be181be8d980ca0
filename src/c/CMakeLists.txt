# libtilefold-c.so: the C interface, with the library inside it unless that is shared itself.
add_library(tilefold_c SHARED tilefold.cpp)
add_library(tilefold::c ALIAS tilefold_c)
set_target_properties(tilefold_c PROPERTIES
  OUTPUT_NAME tilefold-c LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib INSTALL_RPATH $ORIGIN
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_include_directories(tilefold_c
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(tilefold_c PRIVATE tilefold)
target_link_options(tilefold_c PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
