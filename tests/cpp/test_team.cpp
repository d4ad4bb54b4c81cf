// Parallel loops within a team.
#include <thread>

#include "core/team.h"
#include "tensors.h"
#include "workers.h"

namespace rt::testing {
namespace {

TEST(a_team_runs_each_worker_of_each_loop_once) {
  const std::vector<std::byte> memory(300'000);
  const Team::Read whole(memory), reads[] = {whole, {}, whole.first(100), whole.subspan(77)};
  for (int size : {1, 2, 7}) {
    const UseWorkers pool(size);
    Team::lead(reads, 50'000, [&](Team& team) {
      CHECK(worker_count(1000, 1) == size);
      for (int loop = 0; loop < 200; ++loop) {
        team.expect_read(loop / 40);
        std::vector<int> calls(1 + loop % 9);
        run_workers(calls.size(), [&](int worker) { ++calls[worker]; });
        CHECK(calls == std::vector(calls.size(), 1));
      }
    });
  }
}

TEST(a_teams_helpers_work_beside_its_leader) {
  const UseWorkers pool(3);
  Team::lead({}, 0, [](Team&) {
    std::atomic<int> arrived = 0;
    std::vector<int> nested(3);
    run_workers(3, [&](int worker) {
      nested[worker] = worker_count(1000, 1);
      for (++arrived; arrived < 3;) std::this_thread::yield();
    });
    CHECK(nested == std::vector{1, 1, 1});
  });
}

TEST(a_team_ends_with_an_error_and_leaves_the_pool_usable) {
  const UseWorkers pool(3);
  const auto fail_in_a_helper = [](Team&) {
    Team::lead({}, 0, [](Team&) { run_workers(3, [](int) {}); });
    run_workers(3, [](int worker) { require(worker != 2, "planted"); });
  };
  CHECK_THROWS(InvalidArgument, "planted", Team::lead({}, 0, fail_in_a_helper));
  std::atomic<int> calls = 0;
  run_workers(3, [&](int) { ++calls; });
  CHECK(calls == 3 && worker_count(1000, 1) == 3);
}

}  // namespace
}  // namespace rt::testing
