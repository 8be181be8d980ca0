# What `cmake --install` installs: the headers, the command, the plug-in, and the package that
# find_package(tilefold) finds, with tilefold::tilefold and a target for each part that was built.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(libraries tilefold)
set(dependencies "find_dependency(OpenMP COMPONENTS CXX)")
foreach(part c checkpoint distributed cuda ascend)
  if(TARGET tilefold_${part})
    set_target_properties(tilefold_${part} PROPERTIES EXPORT_NAME ${part})
    list(APPEND libraries tilefold_${part})
  endif()
endforeach()
set_target_properties(${libraries} PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
if(TARGET tilefold_distributed)
  string(APPEND dependencies "\nfind_dependency(Threads)\nfind_dependency(MPI COMPONENTS CXX)")
endif()
if(TARGET tilefold_cuda)
  string(APPEND dependencies "\nfind_dependency(CUDAToolkit)")
endif()

install(TARGETS ${libraries} EXPORT tilefold)
install(DIRECTORY include/tilefold TYPE INCLUDE)
if(TARGET tilefold_cli)
  if(BUILD_SHARED_LIBS)
    file(RELATIVE_PATH to_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
    set_target_properties(tilefold_cli PROPERTIES INSTALL_RPATH $ORIGIN/${to_libraries})
  endif()
  install(TARGETS tilefold_cli)
endif()
if(TARGET ggml-tilefold)
  # The command looks for them there, from its own folder.
  cmake_path(SET plugin_folder NORMALIZE ${CMAKE_INSTALL_BINDIR}/../lib)
  if(BUILD_SHARED_LIBS)
    file(RELATIVE_PATH to_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
    set_target_properties(ggml-tilefold PROPERTIES INSTALL_RPATH $ORIGIN/${to_libraries})
  endif()
  install(TARGETS ggml-tilefold tilefold-preload LIBRARY DESTINATION ${plugin_folder})
endif()

set(destination ${CMAKE_INSTALL_LIBDIR}/cmake/tilefold)
install(EXPORT tilefold NAMESPACE tilefold:: FILE tilefold-targets.cmake DESTINATION ${destination})
file(CONFIGURE OUTPUT tilefold-config.cmake @ONLY CONTENT [[
include(CMakeFindDependencyMacro)
@dependencies@
include(${CMAKE_CURRENT_LIST_DIR}/tilefold-targets.cmake)

foreach(tilefold_part IN LISTS tilefold_FIND_COMPONENTS)
  if(tilefold_FIND_REQUIRED_${tilefold_part} AND NOT TARGET tilefold::${tilefold_part})
    set(tilefold_FOUND FALSE)
    set(tilefold_NOT_FOUND_MESSAGE "This Tilefold was built without '${tilefold_part}'.")
  endif()
endforeach()
]])
write_basic_package_version_file(tilefold-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tilefold-config.cmake
              ${PROJECT_BINARY_DIR}/tilefold-config-version.cmake DESTINATION ${destination})
