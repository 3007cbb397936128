// Tools for waiting: deadlines, a backoff that spins and then yields, and a doorbell to sleep on.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <utility>

namespace uccl_ep {

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;
using Deadline = Clock::time_point;

inline Deadline after(Duration duration) { return Clock::now() + duration; }

// Returns a timeout for poll(2), which is rounded up and never negative.
int milliseconds_until(Deadline deadline);

// Spins briefly, then yields, then tells the caller to sleep, because ranks may outnumber cores.
class Backoff {
 public:
  // `spin_time` extends the time for which it yields.
  explicit Backoff(Duration spin_time = {}) : spin_time_(spin_time) {}

  // Waits a moment and returns true, or returns false at once when it is time to sleep.
  bool pause();
  void reset() { rounds_ = 0; }

 private:
  Duration spin_time_;
  uint32_t rounds_ = 0;
  Deadline sleep_at_;
};

// Lets one thread sleep until any other has work for it. It may live in shared memory.
//
// The sleeper calls arm(), looks for work once more, and only then sleeps. Both sides exchange
// the same word, so either the waker sees it armed or the sleeper sees the waker's work.
class Doorbell {
 public:
  void arm() { armed_.exchange(1, std::memory_order_acq_rel); }

  // Returns whether the owner may be asleep. It replaces ring() if the owner sleeps in poll(2).
  bool disarm() { return armed_.exchange(0, std::memory_order_acq_rel) != 0; }

  void sleep(Duration at_most);
  void ring();

 private:
  std::atomic<uint32_t> armed_{0};
};

// Paces a polling loop. It backs off, arms the doorbell, and allows one more poll before sleep.
class Idler {
 public:
  explicit Idler(Doorbell& doorbell, Duration spin_time = {})
      : doorbell_(doorbell), backoff_(spin_time), must_poll_(spin_time > Duration{}) {}

  // The loop calls this after every poll for work.
  bool should_sleep(bool found_work) {
    if (found_work) {
      if (std::exchange(armed_, false)) doorbell_.disarm();
      backoff_.reset();
      return false;
    }
    if (pause()) return false;
    armed_ = !armed_;
    if (armed_) doorbell_.arm();
    return !armed_;
  }

 private:
  bool pause();

  Doorbell& doorbell_;
  Backoff backoff_;
  const bool must_poll_;  // Some of the work comes with no ring of the doorbell.
  bool armed_ = false;
};

}  // namespace uccl_ep
