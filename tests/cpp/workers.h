#pragma once

namespace rt::testing {

// Lends the backend a pool of `count` std::threads, at most 16, for the length of a scope.
class UseWorkers {
 public:
  explicit UseWorkers(int count);
  ~UseWorkers();
  UseWorkers(const UseWorkers&) = delete;
  UseWorkers& operator=(const UseWorkers&) = delete;
};

}  // namespace rt::testing
