tilefold_test(c_test SOURCES c_test.cpp LIBRARIES tilefold::c tilefold_trials)
