#pragma once

#include <utility>

#include "cpu/caches.h"

namespace rt::testing {

// Lends the backend a pool of `count` std::threads, at most 16, for the length of a scope.
class UseWorkers {
 public:
  explicit UseWorkers(int count);
  ~UseWorkers();
  UseWorkers(const UseWorkers&) = delete;
  UseWorkers& operator=(const UseWorkers&) = delete;
};

// Makes kernels cut their work for other caches, for the length of a scope.
class UseCaches {
 public:
  explicit UseCaches(cpu::Caches sizes) : real_(std::exchange(cpu::caches(), sizes)) {}
  ~UseCaches() { cpu::caches() = real_; }
  UseCaches(const UseCaches&) = delete;
  UseCaches& operator=(const UseCaches&) = delete;

 private:
  const cpu::Caches real_;
};

}  // namespace rt::testing
