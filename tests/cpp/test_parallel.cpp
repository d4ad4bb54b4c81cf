#include <algorithm>
#include <set>
#include <thread>
#include <vector>

#include "core/parallel.h"
#include "harness.h"
#include "workers.h"

namespace rt::testing {
namespace {

using Visits = std::vector<std::atomic<int>>;

bool each_once(const Visits& visits) {
  return std::ranges::all_of(visits, [](int count) { return count == 1; });
}

TEST(parallel_for_covers_the_range_once_in_shares_of_at_least_the_grain) {
  for (int pool_size : {1, 3, 16}) {
    const UseWorkers workers(pool_size);
    for (int64_t count : {0, 1, 2, 15, 17, 1000}) {
      for (int64_t grain : {0, 1, 7, 2000}) {
        Visits visits(count);
        parallel_for(count, grain, [&](int64_t begin, int64_t end) {
          CHECK(end > begin && end - begin >= std::min(grain, count));
          for (int64_t i = begin; i < end; ++i) ++visits[i];
        });
        CHECK(each_once(visits));
      }
    }
  }
}

TEST(parallel_for_uses_the_pool_only_if_there_is_one) {
  const auto threads_used = [] {
    std::vector<std::thread::id> ids(64);
    parallel_for(64, 1, [&](int64_t begin, int64_t) { ids[begin] = std::this_thread::get_id(); });
    std::erase(ids, std::thread::id());
    return std::set(ids.begin(), ids.end()).size();
  };
  CHECK(threads_used() == 1);
  const UseWorkers workers(16);
  CHECK(threads_used() == 16);
  CHECK(worker_count(199, 100) == 1 && worker_count(500, 100) == 5);
  CHECK(worker_count(300, 100) == 1 && worker_count(3, 1) == 3);
}

TEST(parallel_loops_inside_a_worker_are_serial) {
  const UseWorkers workers(3);
  run_workers(3, [](int) { CHECK(worker_count(1000, 1) == 1); });
  CHECK(worker_count(1000, 1) == 3);
}

TEST(parallel_workers_all_run_on_a_smaller_pool_or_none) {
  for (bool pooled : {false, true}) {
    std::optional<UseWorkers> workers;
    if (pooled) workers.emplace(3);
    Visits visits(16);
    run_workers(16, [&](int worker) { ++visits[worker]; });
    CHECK(each_once(visits));
  }
}

TEST(parallel_exceptions_reach_the_caller_after_every_worker_has_ended) {
  const UseWorkers workers(16);
  for (int thrower : {0, 7, 15}) {
    std::atomic<int> finished = 0;
    CHECK_THROWS(OutOfMemory, "no room", run_workers(16, [&](int worker) {
                   if (worker == thrower) throw OutOfMemory("no room");
                   ++finished;
                 }));
    CHECK(finished == 15);
  }
  CHECK_THROWS(InvalidArgument, "worker",
               run_workers(16, [](int worker) { fail("worker ", worker); }));
  CHECK(worker_count(1000, 1) == 16);
}

TEST(parallel_tasks_hands_out_each_task_once) {
  for (int pool_size : {1, 3, 16}) {
    const UseWorkers workers(pool_size);
    for (int64_t count : {0, 1, 5, 16, 10'007}) {
      Visits visits(count);
      parallel_tasks(count, pool_size, [&](auto next) {
        while (const auto task = next()) ++visits.at(*task);
      });
      CHECK(each_once(visits));
    }
  }
}

TEST(task_queue_gives_a_worker_its_own_share_and_then_the_others_from_the_end) {
  TaskQueue queue(7, 3);
  CHECK(queue.next(0) == 0);
  for (int64_t task : {2, 3, 6, 5, 4, 1}) CHECK(queue.next(1) == task);
  CHECK(!queue.next(0) && !queue.next(1) && !queue.next(2));
}

}  // namespace
}  // namespace rt::testing
