// Parallel loops on a thread pool that the host program lends. Without one they run serially.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

namespace rt {

struct ThreadPool {
  using Body = void (*)(int64_t begin, int64_t end, void* context);
  int (*size)();
  // Covers [0, count) with calls of `body`, which never throws, and waits for them.
  // The calling thread starts on 0 at once.
  void (*run)(int64_t count, Body body, void* context);
};

// Null for none. A forked child drops the pool, whose threads it did not inherit.
void use_thread_pool(const ThreadPool* pool);

// While it lives, this thread's loops go to another pool, even from inside a parallel loop.
class OwnPool {
 public:
  explicit OwnPool(const ThreadPool& pool);
  ~OwnPool();
  OwnPool(const OwnPool&) = delete;

 private:
  const ThreadPool* const previous_;
  const bool was_inside_worker_;
};

// How many threads to use on `work`, if a thread pays for itself from `grain` upwards.
// One inside a parallel loop.
int worker_count(int64_t work, int64_t grain);

// Calls `body(worker)` once for each of `workers`, and rethrows the first exception.
void run_workers(int workers, void (*body)(int worker, const void* context), const void* context);

template <class Body>
void run_workers(int workers, const Body& body) {
  if (workers <= 1) return body(0);
  const auto call = [](int worker, const void* context) {
    (*static_cast<const Body*>(context))(worker);
  };
  run_workers(workers, call, &body);
}

// Calls `body(begin, end)` on equal shares of [0, count), of at least `grain` each.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  if (count <= 0) return;
  const int workers = worker_count(count, grain);
  run_workers(workers,
              [&](int worker) { body(count * worker / workers, count * (worker + 1) / workers); });
}

// Hands out the tasks [0, count). Each worker goes through a share of its own, in order, and then
// helps with the others', so a thread that loses its core does not hold up the rest. It takes
// those from the end, away from what their owner has prefetched.
class TaskQueue {
 public:
  TaskQueue(int64_t count, int workers);
  std::optional<int64_t> next(int worker);

 private:
  // Padded so that no two share a cache line, and not aligned, since malloc is slow to align.
  struct Share {
    std::atomic<int64_t> unclaimed, end;
    int64_t next;  // Only the owner's.
    char padding[104];
  };
  const int workers_;
  Share only_share_;  // Spares small operations an allocation.
  std::unique_ptr<Share[]> many_shares_;
  Share* shares_;
};

// Calls `body(next)` once per worker; `next()` gives that worker's next task, or nothing.
template <class Body>
void parallel_tasks(int64_t count, int workers, const Body& body) {
  if (count <= 0) return;
  if (count < workers) workers = count;
  TaskQueue queue(count, workers);
  run_workers(workers, [&](int worker) { body([&] { return queue.next(worker); }); });
}

}  // namespace rt
