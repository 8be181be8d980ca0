// Executors that a host engine might supply, at the extremes of what the interface allows.
#pragma once

#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

#include "tilefold/runtime.hpp"

namespace tilefold::test {

enum class Order : std::uint8_t { forward, reversed, fresh_threads };

class TestExecutor : public Executor {
 public:
  TestExecutor(int workers, Order order) : workers_(workers), order_(order) {}

  int workers() const override { return workers_; }

  void run(int count, const std::function<void(int)>& task) override {
    ++runs_;
    std::vector<std::jthread> pool;
    for (int i = 0; i < count; ++i) {
      if (order_ == Order::fresh_threads) {
        pool.emplace_back(task, i);
      } else {
        task(order_ == Order::forward ? i : count - 1 - i);
      }
    }
  }

  int runs() const { return runs_; }

 private:
  int workers_;
  Order order_;
  int runs_ = 0;
};

}  // namespace tilefold::test
