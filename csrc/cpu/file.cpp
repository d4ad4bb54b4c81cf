#include "cpu/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "core/parallel.h"

namespace rt::cpu {

int read_file(int descriptor, int64_t offset, std::span<std::byte> target) {
  constexpr int64_t kGrain = 128 << 10;
  std::atomic<int> failure = 0;
  parallel_for(target.size(), kGrain, [&](int64_t begin, int64_t end) {
    while (begin < end && !failure) {
      const ssize_t count = pread(descriptor, &target[begin], end - begin, offset + begin);
      if (count > 0) begin += count;
      if (count == 0 || (count < 0 && errno != EINTR)) failure = count == 0 ? ENODATA : errno;
    }
  });
  return failure;
}

intptr_t map_file(int descriptor, int64_t offset, size_t size, bool shared, intptr_t address) {
  // Without MAP_NORESERVE a private mapping must fit in memory, written to or not.
  const int flags = shared ? MAP_SHARED : MAP_PRIVATE | MAP_NORESERVE;
  // Elsewhere first: a MAP_FIXED that fails may have unmapped the old pages already.
  void* const fresh = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, descriptor, offset);
  if (fresh == MAP_FAILED) return -errno;
  if (!address) return reinterpret_cast<intptr_t>(fresh);
  void* const old = reinterpret_cast<void*>(address);
  if (mremap(fresh, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, old) == old) return address;
  const int failure = errno;
  munmap(fresh, size);
  return -failure;
}

void unmap_file(intptr_t address, size_t size) { munmap(reinterpret_cast<void*>(address), size); }

void punch_hole(int descriptor, int64_t offset, int64_t size) {
  constexpr int kMode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
  while (fallocate(descriptor, kMode, offset, size) != 0 && errno == EINTR) {
  }
}

}  // namespace rt::cpu
