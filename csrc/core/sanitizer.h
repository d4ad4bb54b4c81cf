// AddressSanitizer knows the bounds of heap blocks only. Code that rounds sizes up or keeps blocks
// for reuse would hide overruns from it, and uses these not to.
#pragma once

#include <cstddef>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace rt {

#ifdef __SANITIZE_ADDRESS__
inline constexpr bool kSanitized = true;

// Makes it an error to touch any but the first `usable` bytes of a block.
inline void restrict_access(void* block, size_t bytes, size_t usable) {
  ASAN_POISON_MEMORY_REGION(block, bytes);
  ASAN_UNPOISON_MEMORY_REGION(block, usable);
}
#else
inline constexpr bool kSanitized = false;

inline void restrict_access(void*, size_t, size_t) {}
#endif

}  // namespace rt
