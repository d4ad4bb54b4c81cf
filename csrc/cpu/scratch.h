#pragma once

#include <cstddef>
#include <cstdint>

namespace rt::cpu {

// A thread keeps a few blocks from one kernel to the next, so they stay in its caches.
void* push_scratch(size_t bytes);
void pop_scratch();

// As CachingAllocator::fail_allocation, for the scratch of all threads together.
int64_t fail_scratch(int64_t nth);

// Uninitialized working memory, aligned to 64 bytes, for the length of a scope.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : data_(static_cast<T*>(push_scratch(count * sizeof(T)))) {}
  ~Scratch() { pop_scratch(); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  T* data() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  T* const data_;
};

}  // namespace rt::cpu
