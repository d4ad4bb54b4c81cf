#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <ostream>

#include "core/error.h"

namespace rt {

inline constexpr int kMaxRank = 8;

// Sizes, strides or dimension numbers, stored inline so that a view never allocates.
class Dims {
 public:
  Dims() = default;
  Dims(const int64_t* first, const int64_t* last) {
    for (; first != last; ++first) push_back(*first);
  }
  Dims(std::initializer_list<int64_t> values) : Dims(values.begin(), values.end()) {}

  static Dims filled(int size, int64_t value) {
    Dims dims;
    while (dims.size() < size) dims.push_back(value);
    return dims;
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t& operator[](int index) { return values_[index]; }
  int64_t operator[](int index) const { return values_[index]; }
  int64_t& back() { return values_[size_ - 1]; }
  int64_t* begin() { return values_; }
  int64_t* end() { return values_ + size_; }
  const int64_t* begin() const { return values_; }
  const int64_t* end() const { return values_ + size_; }

  void push_back(int64_t value) {
    require_supported(size_ < kMaxRank, "more than 8 dimensions");
    values_[size_++] = value;
  }
  void insert(int index, int64_t value) {
    push_back(value);
    for (int i = size_ - 1; i > index; --i) std::swap(values_[i], values_[i - 1]);
  }
  void erase(int index) {
    for (int i = index + 1; i < size_; ++i) values_[i - 1] = values_[i];
    --size_;
  }
  Dims slice(int first, int last) const { return {values_ + first, values_ + last}; }

  int64_t product() const {
    int64_t result = 1;
    for (int64_t value : *this) result *= value;
    return result;
  }

  friend bool operator==(const Dims& a, const Dims& b) {
    bool same = a.size_ == b.size_;
    for (int i = 0; same && i < a.size_; ++i) same = a[i] == b[i];
    return same;
  }

  friend std::ostream& operator<<(std::ostream& out, const Dims& dims) {
    out << '[';
    for (int i = 0; i < dims.size_; ++i) out << (i ? ", " : "") << dims[i];
    return out << ']';
  }

 private:
  int size_ = 0;
  int64_t values_[kMaxRank] = {};
};

// Turns a dimension number that may count from the end into one that does not.
inline int wrap_dim(int64_t dim, int rank) {
  if (dim < -rank || dim >= rank) fail("dimension ", dim, " is out of range for rank ", rank);
  return dim < 0 ? dim + rank : dim;
}

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

}  // namespace rt
