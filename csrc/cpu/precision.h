#pragma once

#include <utility>

namespace rt::cpu {

// While it lives, the quantized matmuls that this thread launches round their inputs to 16 bits.
class WideInputs {
 public:
  WideInputs() : were_on_(std::exchange(on_, true)) {}
  ~WideInputs() { on_ = were_on_; }
  WideInputs(const WideInputs&) = delete;

  static bool are_on() { return on_; }

 private:
  static inline thread_local bool on_ = false;
  const bool were_on_;
};

}  // namespace rt::cpu
