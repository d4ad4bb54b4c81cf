// Linked in place of this folder's other files, but for support.cpp, when the build has no CUDA.
#include "cuda/device.h"
#include "cuda/pinned.h"

namespace rt::cuda {

std::string architectures() { return {}; }

Availability availability() {
  return {0, "remotetensor was built without CUDA: reinstall it with nvcc and RT_CUDA=ON"};
}

Device& device(int) { unsupported(availability().reason); }

std::shared_ptr<Buffer> pinned_buffer(int, size_t) { unsupported(availability().reason); }

}  // namespace rt::cuda
