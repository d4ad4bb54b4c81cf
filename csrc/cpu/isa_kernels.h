#pragma once

#include "common/kernels.h"

namespace rt::cpu {

// What one instruction set's build provides.
class IsaKernels : public Kernels {
 public:
  // Does about `operations` independent multiply-adds' worth of floating-point operations.
  virtual float burn(int64_t operations) const = 0;

 protected:
  ~IsaKernels() = default;
};

// clang-format off
namespace baseline { const IsaKernels& kernels(); }
namespace avx2 { const IsaKernels& kernels(); }
namespace avx512 { const IsaKernels& kernels(); }
namespace neon { const IsaKernels& kernels(); }
// clang-format on

}  // namespace rt::cpu
