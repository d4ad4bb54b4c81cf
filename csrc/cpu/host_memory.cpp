#include "cpu/host_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "core/sanitizer.h"

namespace rt::cpu {
namespace {

// Larger blocks are mapped, so that freeing them shrinks the process.
constexpr size_t kMapFrom = kSanitized ? SIZE_MAX : 128 << 10;

// A first write gets a huge page only if all of that page is mapped by then. So blocks of up to a
// few huge pages, as most weights are, are cut from a longer mapping. Each is unmapped on its own.
constexpr size_t kRun = 64 << 20, kMostCut = kRun / 8;

// Where the unused end of the latest run begins. Runs are aligned, so that also tells its length.
std::atomic<uintptr_t> unused = 0;

size_t left_of_run(uintptr_t at) { return -at % kRun; }

// Zero if it fails.
uintptr_t map(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return 0;
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return reinterpret_cast<uintptr_t>(data);
}

void unmap(uintptr_t at, size_t bytes) {
  if (bytes > 0) munmap(reinterpret_cast<void*>(at), bytes);
}

// Without a lock, which a forked child could find taken.
uintptr_t cut_from_run(size_t bytes) {
  static const size_t page = sysconf(_SC_PAGESIZE);
  bytes = (bytes + page - 1) / page * page;
  for (uintptr_t at = unused; bytes <= left_of_run(at);) {
    if (unused.compare_exchange_weak(at, at + bytes)) return at;
  }
  const uintptr_t mapped = map(2 * kRun);
  if (!mapped) return map(bytes);
  const size_t before = left_of_run(mapped);
  const uintptr_t run = mapped + before, abandoned = unused.exchange(run + bytes);
  unmap(mapped, before);
  unmap(run + kRun, kRun - before);
  unmap(abandoned, left_of_run(abandoned));
  return run;
}

}  // namespace

void* HostMemory::acquire(size_t bytes) {
  void* data = nullptr;
  if (bytes < kMapFrom) return posix_memalign(&data, 64, bytes) == 0 ? data : nullptr;
  return reinterpret_cast<void*>(bytes <= kMostCut ? cut_from_run(bytes) : map(bytes));
}

void HostMemory::release(void* data, size_t bytes) {
  if (bytes < kMapFrom) {
    std::free(data);
  } else {
    munmap(data, bytes);
  }
}

size_t HostMemory::capacity() const {
  static const size_t installed = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return installed;
}

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace rt::cpu
