# A program for release 0.1.0. It is never edited, so warnings about new members do not apply.
add_executable(released_program 0.1.0/program.cpp)
target_link_libraries(released_program PRIVATE tilefold::tilefold tilefold::checkpoint)
target_compile_options(released_program PRIVATE -O0 -w)
add_test(NAME released_program
         COMMAND released_program ${CMAKE_CURRENT_SOURCE_DIR}/0.1.0/checkpoints/mixtral-int8)
