#include "workers.h"

#include <condition_variable>
#include <deque>
#include <future>
#include <thread>
#include <vector>

#include "core/parallel.h"

namespace rt::testing {
namespace {

// Lives on between jobs, as a host's threads do, and so keeps its thread-local state.
class Thread {
 public:
  std::future<void> submit(std::packaged_task<void()> job) {
    const std::lock_guard lock(mutex_);
    changed_.notify_one();
    return jobs_.emplace_back(std::move(job)).get_future();
  }

 private:
  void serve(std::stop_token stop) {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [&] { return !jobs_.empty(); })) {
      jobs_.front()();
      jobs_.pop_front();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::packaged_task<void()>> jobs_;
  std::jthread thread_{[this](std::stop_token stop) { serve(stop); }};
};

int pool_size = 1;

// The caller takes the first share, as with OpenMP.
void run(int64_t count, ThreadPool::Body body, void* context) {
  static Thread helpers[15];
  const int64_t shares = std::min<int64_t>(count, pool_size);
  const auto run_share = [=](int64_t share) {
    body(count * share / shares, count * (share + 1) / shares, context);
  };
  std::vector<std::future<void>> pending;
  for (int64_t share = 1; share < shares; ++share) {
    pending.push_back(
        helpers[share - 1].submit(std::packaged_task<void()>([=] { run_share(share); })));
  }
  run_share(0);
  for (std::future<void>& share : pending) share.get();
}

constexpr ThreadPool kPool{[] { return pool_size; }, run};

}  // namespace

UseWorkers::UseWorkers(int count) {
  pool_size = count;
  use_thread_pool(&kPool);
}

UseWorkers::~UseWorkers() { use_thread_pool(nullptr); }

}  // namespace rt::testing
