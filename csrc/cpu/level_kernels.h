#pragma once

#include "common/kernels.h"

namespace rt::cpu {

// What one instruction set's build provides.
class LevelKernels : public Kernels {
 public:
  // Does about `operations` independent multiply-adds' worth of floating-point operations.
  virtual float burn(int64_t operations) const = 0;

 protected:
  ~LevelKernels() = default;
};

// clang-format off
namespace baseline { const LevelKernels& kernels(); }
namespace avx2 { const LevelKernels& kernels(); }
namespace avx512 { const LevelKernels& kernels(); }
namespace neon { const LevelKernels& kernels(); }
// clang-format on

}  // namespace rt::cpu
