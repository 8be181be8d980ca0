tilefold_test(plan_test SOURCES balance_test.cpp order_test.cpp planner_test.cpp schedule_test.cpp
              LIBRARIES tilefold_internals tilefold_test_support)
