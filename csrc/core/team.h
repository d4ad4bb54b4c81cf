// Keeps the pool's threads at hand for a run of many short parallel loops, such as a graph's.
//
// Handing a loop to a thread that is already waiting costs two cache lines, where the pool wakes
// and gathers all of its threads. And between loops the helpers fetch what will be read next, so
// that the memory stays busy while the leader works alone.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "core/parallel.h"

namespace rt {

class Team {
 public:
  using Read = std::span<const std::byte>;

  // Calls `work` as the leader of a team, to which its parallel loops go. `reads` is the memory
  // that they will read, in order. A helper keeps at most `cache_bytes` of it fetched ahead.
  static void lead(std::span<const Read> reads, size_t cache_bytes,
                   const std::function<void(Team&)>& work);

  // The reads before this one are done once the next loop ends.
  void expect_read(size_t index) { next_read_ = index; }

 private:
  enum class State { Idle, Posted, Taken, Dismissed };

  // A helper's own cache line, so a loop disturbs only the threads that it needs.
  struct alignas(64) Mailbox {
    std::atomic<State> state = State::Idle;
    ThreadPool::Body body = nullptr;
    void* context = nullptr;
    size_t next_read = 0;
  };

  explicit Team(int size) : mailboxes_(size) {}
  void run(int workers, ThreadPool::Body body, void* context);
  void help(int worker, std::span<const Read> reads, size_t cache_bytes);

  std::vector<Mailbox> mailboxes_;
  alignas(64) size_t next_read_ = 0;
};

}  // namespace rt
