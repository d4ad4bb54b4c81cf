#include "core/parallel.h"

#include <pthread.h>

#include <algorithm>
#include <exception>
#include <utility>

namespace rt {
namespace {

std::atomic<const ThreadPool*> current_pool = nullptr;
thread_local const ThreadPool* own_pool = nullptr;
thread_local bool inside_worker = false;

const ThreadPool* pool_here() { return own_pool ? own_pool : current_pool.load(); }

struct Region {
  void (*body)(int, const void*);
  const void* context;
  std::atomic<bool> failed = false;
  std::exception_ptr error = nullptr;
};

void run_region(int64_t begin, int64_t end, void* context) {
  Region& region = *static_cast<Region*>(context);
  inside_worker = true;
  try {
    for (int64_t worker = begin; worker < end; ++worker) region.body(worker, region.context);
  } catch (...) {
    if (!region.failed.exchange(true)) region.error = std::current_exception();
  }
  inside_worker = false;
}

}  // namespace

void use_thread_pool(const ThreadPool* pool) {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });
  current_pool = pool;
}

OwnPool::OwnPool(const ThreadPool& pool)
    : previous_(std::exchange(own_pool, &pool)),
      was_inside_worker_(std::exchange(inside_worker, false)) {}

OwnPool::~OwnPool() {
  own_pool = previous_;
  inside_worker = was_inside_worker_;
}

int worker_count(int64_t work, int64_t grain) {
  grain = std::max<int64_t>(grain, 1);
  if (work < 2 * grain) return 1;
  const ThreadPool* pool = pool_here();
  if (!pool || inside_worker) return 1;
  // The host's pool wakes all of its threads for any loop, so a large pool needs a larger loop.
  // With a grain of 1, nothing bounds how long an item takes.
  constexpr int kWakeUpsPerGrain = 4;
  const int size = pool->size();
  if (!own_pool && grain > 1 && work / grain < size / kWakeUpsPerGrain) return 1;
  return std::min<int64_t>(work / grain, size);
}

void run_workers(int workers, void (*body)(int, const void*), const void* context) {
  Region region{body, context};
  if (const ThreadPool* pool = pool_here()) {
    pool->run(workers, run_region, &region);
  } else {
    run_region(0, workers, &region);
  }
  if (region.error) std::rethrow_exception(region.error);
}

TaskQueue::TaskQueue(int64_t count, int workers)
    : workers_(workers),
      many_shares_(workers > 1 ? new Share[workers] : nullptr),
      shares_(workers > 1 ? many_shares_.get() : &only_share_) {
  for (int worker = 0; worker < workers; ++worker) {
    const int64_t begin = count * worker / workers, end = count * (worker + 1) / workers;
    shares_[worker].unclaimed.store(end - begin, std::memory_order_relaxed);
    shares_[worker].end.store(end, std::memory_order_relaxed);
    shares_[worker].next = begin;
  }
}

std::optional<int64_t> TaskQueue::next(int worker) {
  for (int visited = 0; visited < workers_; ++visited) {
    Share& share = shares_[(worker + visited) % workers_];
    if (share.unclaimed.load(std::memory_order_relaxed) <= 0) continue;
    if (share.unclaimed.fetch_sub(1, std::memory_order_relaxed) <= 0) continue;
    return visited == 0 ? share.next++ : share.end.fetch_sub(1, std::memory_order_relaxed) - 1;
  }
  return std::nullopt;
}

}  // namespace rt
