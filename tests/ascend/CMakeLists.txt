file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tilefold_test(ascend_test SOURCES ${sources}
              LIBRARIES tilefold_ascend tilefold_internals tilefold_test_support)
