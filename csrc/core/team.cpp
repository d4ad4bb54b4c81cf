#include "core/team.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <thread>
#include <utility>

namespace rt {
namespace {

thread_local Team* led_team = nullptr;

// Spins for some tens of microseconds, then offers its core to other threads, and at last sleeps.
class Backoff {
 public:
  void wait() {
    constexpr int kSpins = 1000, kYields = 5000;
    if (waits_ >= kSpins + kYields) return std::this_thread::sleep_for(kNap);
    if (++waits_ > kSpins) return std::this_thread::yield();
#if defined(__x86_64__)
    asm volatile("pause");
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

 private:
  static constexpr std::chrono::microseconds kNap{50};
  int waits_ = 0;
};

// Goes through one worker's share of each read, a few lines at a time.
class Fetcher {
 public:
  Fetcher(std::span<const Team::Read> reads, size_t budget, size_t worker, size_t workers)
      : reads_(reads), budget_(budget), worker_(worker), workers_(workers) {}

  // What was fetched of earlier reads no longer counts against the budget.
  void skip_to(size_t read) {
    for (; first_ < std::min(read, current_); ++first_) held_ -= share(first_).size();
    if (read > current_) first_ = current_ = read, held_ = offset_ = 0;
  }

  // False if there is nothing to fetch for now.
  bool fetch() {
    if (current_ >= reads_.size() || held_ >= budget_) return false;
    const Team::Read mine = share(current_);
    const size_t bytes = std::min(kBurstBytes, mine.size() - offset_);
    for (size_t at = 0; at < bytes; at += kLine) __builtin_prefetch(&mine[offset_ + at], 0, 2);
    held_ += bytes;
    if ((offset_ += bytes) == mine.size()) ++current_, offset_ = 0;
    return true;
  }

 private:
  static constexpr size_t kLine = 64, kBurstBytes = 16 * kLine;
  // Kernels leave less than this to one thread, which finds it in a neighbour's cache.
  static constexpr size_t kSharedFrom = 64 << 10;

  Team::Read share(size_t index) const {
    const Team::Read read = reads_[index];
    if (read.size() < kSharedFrom) return read;
    return read.subspan(read.size() / workers_ * worker_, read.size() / workers_);
  }

  const std::span<const Team::Read> reads_;
  const size_t budget_, worker_, workers_;
  size_t first_ = 0, current_ = 0, offset_ = 0, held_ = 0;
};

}  // namespace

void Team::lead(std::span<const Read> reads, size_t cache_bytes,
                const std::function<void(Team&)>& work) {
  static constexpr ThreadPool kLedTeam{[] { return int(led_team->mailboxes_.size()); },
                                       [](int64_t count, ThreadPool::Body body, void* context) {
                                         led_team->run(count, body, context);
                                       }};
  struct Leadership {
    explicit Leadership(Team& team) : previous(std::exchange(led_team, &team)) {}
    ~Leadership() {
      for (Mailbox& mailbox : led_team->mailboxes_) mailbox.state = State::Dismissed;
      led_team = previous;
    }
    Team* const previous;
    const OwnPool pool{kLedTeam};
  };

  const int size = worker_count(std::numeric_limits<int64_t>::max(), 1);
  Team team(size);
  if (size == 1) return work(team);
  run_workers(size, [&](int worker) {
    if (worker > 0) return team.help(worker, reads, cache_bytes);
    const Leadership leadership(team);
    work(team);
  });
}

void Team::run(int workers, ThreadPool::Body body, void* context) {
  const int posted = std::min<int>(workers, mailboxes_.size());
  for (Mailbox& mailbox : std::span(mailboxes_).subspan(1, posted - 1)) {
    mailbox.body = body, mailbox.context = context, mailbox.next_read = next_read_;
    mailbox.state.store(State::Posted, std::memory_order_release);
  }
  body(0, 1, context);
  if (posted < workers) body(posted, workers, context);
  for (int worker = 1; worker < posted; ++worker) {
    // A helper may have lost its core, or never have been given one.
    State state = State::Posted;
    std::atomic<State>& shared = mailboxes_[worker].state;
    if (shared == state && shared.compare_exchange_strong(state, State::Idle)) {
      body(worker, worker + 1, context);
    }
    for (Backoff backoff; shared != State::Idle;) backoff.wait();
  }
}

void Team::help(int worker, std::span<const Read> reads, size_t cache_bytes) {
  Mailbox& mailbox = mailboxes_[worker];
  Fetcher fetcher(reads, cache_bytes, worker, mailboxes_.size());
  Backoff backoff;
  for (State state; (state = mailbox.state) != State::Dismissed;) {
    if (state == State::Posted && mailbox.state.compare_exchange_strong(state, State::Taken)) {
      mailbox.body(worker, worker + 1, mailbox.context);
      const size_t next_read = mailbox.next_read;
      mailbox.state.store(State::Idle, std::memory_order_release);
      fetcher.skip_to(next_read);
      backoff = {};
    } else if (!fetcher.fetch()) {
      backoff.wait();
    }
  }
}

}  // namespace rt
