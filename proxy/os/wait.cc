// Implements the backoff, and the doorbell as a futex.
#include "proxy/os/wait.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <thread>

namespace uccl_ep {
namespace {

constexpr uint32_t kSpinRounds = 4;
constexpr int kPausesPerRound = 16;
constexpr auto kYieldTime = std::chrono::microseconds(100);
constexpr auto kLongYield = std::chrono::microseconds(500);
constexpr auto kCrowdedTime = std::chrono::seconds(1);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

int milliseconds_until(Deadline deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  return static_cast<int>(std::clamp<int64_t>(left.count(), 0, INT_MAX));
}

bool Backoff::pause() {
  if (rounds_ < kSpinRounds) {
    if (++rounds_ == kSpinRounds) sleep_at_ = after(kYieldTime + spin_time_);
    for (int i = 0; i < kPausesPerRound; ++i) relax();
    return true;
  }
  if (Clock::now() >= sleep_at_) return false;
  std::this_thread::yield();
  return true;
}

// A thread that yields to one that computes gets its core back only when that one's turn ends,
// whereas a sleeper gets it as soon as it is woken. So after one long yield it sleeps for a while.
bool Idler::pause() {
  thread_local Deadline crowded_until;
  if (must_poll_) return backoff_.pause();
  const Deadline before = Clock::now();
  if (before < crowded_until) return false;
  const bool paused = backoff_.pause();
  if (Clock::now() - before > kLongYield) crowded_until = before + kCrowdedTime;
  return paused;
}

// The futex is not FUTEX_PRIVATE, because several processes may map it.
void Doorbell::sleep(Duration at_most) {
  const int64_t nanoseconds = std::max<int64_t>(std::chrono::nanoseconds(at_most).count(), 0);
  const timespec time{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  syscall(SYS_futex, &armed_, FUTEX_WAIT, 1, &time, nullptr, 0);
  disarm();
}

void Doorbell::ring() {
  if (disarm()) syscall(SYS_futex, &armed_, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

}  // namespace uccl_ep
