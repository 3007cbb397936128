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
  // The first thread stays, so that a task is run even if no more can be started.
  Pool() { add_thread(true); }

  void run(std::function<void()> task) {
    std::unique_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    const bool needs_thread = tasks_.size() > idle_;
    lock.unlock();
    if (!needs_thread) return wake_.notify_one();
    try {
      add_thread(false);
    } catch (const std::system_error&) {
      // The task waits for a busy thread. Running it here could block an engine.
    }
  }

 private:
  void add_thread(bool stays) {
    std::thread([this, stays] {
      set_up_thread("ep-complete");
      while (std::function<void()> task = take(stays)) task();
    }).detach();
  }

  std::function<void()> take(bool stays) {
    std::unique_lock lock(mutex_);
    const auto has_work = [&] { return !tasks_.empty(); };
    ++idle_;
    stays ? wake_.wait(lock, has_work) : void(wake_.wait_for(lock, kIdleLifetime, has_work));
    --idle_;
    if (!has_work()) return nullptr;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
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
