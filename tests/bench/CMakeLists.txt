if(TARGET tilefold_bench)
  tilefold_test(bench_test SOURCES bench_test.cpp
                LIBRARIES tilefold_bench nlohmann_json::nlohmann_json)
  add_test(NAME bench_command
           COMMAND tilefold_cli bench --m 33 --n 70 --k 100 --seconds 0 --off fold --json
                   --svg charts --trace trace.json)
endif()
