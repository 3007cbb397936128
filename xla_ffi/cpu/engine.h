// A rank's kernel thread: runs its calls in the agreed order, and ends them all on any failure.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "xla_ffi/cpu/exchange.h"
#include "xla_ffi/cpu/sequencer.h"

namespace uccl_ep::cpu {

struct Call {
  Site site;
  std::string description;
  std::function<std::unique_ptr<Exchange>(const Turn&)> make;

  // Called exactly once, with an error or an empty string. It must not block.
  std::function<void(const std::string& error)> complete;
};

class Engine {
 public:
  // `on_failure` hears, on the engine's thread, of a failure that this engine found or was told of
  // by a peer. It does so before any call completes with that error.
  Engine(Endpoint& endpoint, const WindowLayout& layout,
         std::function<void(const std::string&)> on_failure);
  ~Engine();

  // The rest may be called from any thread.
  void submit(Call call);

  // Ends all calls, present and future, with `error`, and passes it on to the peers.
  void fail(const std::string& error);

  // Leaves the group. Peers may finish the calls that this rank has finished; what it has sent for
  // those is delivered for at most `linger`.
  void close(Duration linger);
  void join();

  uint64_t calls() const { return finished_.load(std::memory_order_relaxed); }

 private:
  struct Ending {
    std::string error;
    bool failed;
    Duration linger;
  };

  void run();
  bool step();
  bool admit();
  void watch_peers();
  void watch_deadline();
  void end(Ending ending);
  void wind_up();

  Endpoint& endpoint_;
  Doorbell& doorbell_;
  std::function<void(const std::string&)> on_failure_;

  std::mutex mutex_;
  std::vector<Call> inbox_;       // Guarded by `mutex_`.
  std::optional<Ending> ending_;  // Set once, under `mutex_`.
  std::atomic<bool> has_mail_{false}, is_ending_{false};
  std::atomic<uint64_t> finished_{0};

  // The engine's thread alone uses these.
  Rings rings_;
  Sequencer sequencer_;
  std::multimap<Site, Call> calls_;  // Posted or running.
  std::multimap<Site, Call>::iterator running_;
  std::unique_ptr<Exchange> exchange_;
  std::map<uint32_t, uint64_t> departed_;  // How many calls each peer that left had finished.
  Deadline last_progress_, next_look_;

  std::thread thread_;
};

}  // namespace uccl_ep::cpu
