// A pool that grows whenever all of its threads are busy.
#include "xla_ffi/spare_threads.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "proxy/thread.h"

namespace uccl_ep {
namespace {

constexpr auto kIdleLifetime = std::chrono::seconds(1);

class Pool {
 public:
  void run(std::function<void()> task) {
    std::unique_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    const bool needs_thread = tasks_.size() > idle_;
    lock.unlock();
    if (!needs_thread) return wake_.notify_one();
    try {
      std::thread([this] {
        set_up_thread("ep-complete");
        serve();
      }).detach();
    } catch (const std::system_error&) {
      // Out of threads. A future that is never completed hangs for certain; this only might.
      std::unique_lock again(mutex_);
      if (!tasks_.empty()) run_next(again);
    }
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      ++idle_;
      const bool has_work = wake_.wait_for(lock, kIdleLifetime, [&] { return !tasks_.empty(); });
      --idle_;
      if (!has_work) return;
      run_next(lock);
    }
  }

  void run_next(std::unique_lock<std::mutex>& lock) {
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> tasks_;
  size_t idle_ = 0;
};

}  // namespace

void run_on_spare_thread(std::function<void()> task) {
  static auto* pool = new Pool;  // Never destroyed: its threads are detached.
  pool->run(std::move(task));
}

}  // namespace uccl_ep
