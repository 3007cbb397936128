// The engine's loop, its deadlines, and the farewell that every rank sends as it leaves.
#include "xla_ffi/engine.h"

#include <cfenv>
#include <cstring>

#include "proxy/thread.h"
#include "xla_ffi/cpu/processor.h"
#include "xla_ffi/failures.h"

namespace uccl_ep {
namespace {

using namespace std::chrono_literals;

constexpr auto kLookInterval = 200ms;       // How soon an ended process or a deadline is noticed.
constexpr auto kDeviceLookInterval = 10ms;  // The same for a kernel's error word.
constexpr auto kPollInterval = 100us;
constexpr auto kFailureLinger = 1s;

// Only the leader knows who is late, so the others leave it this long to speak first.
constexpr auto kLeaderGrace = 2s;

struct Farewell {
  uint64_t calls_finished;
  char error[WindowLayout::kFarewellBytes - 8];  // Empty if the rank simply closed its group.
};
static_assert(sizeof(Farewell) == WindowLayout::kFarewellBytes);

std::string list_ranks(const std::vector<uint32_t>& ranks) {
  constexpr size_t kMost = 16;
  std::string text;
  for (size_t i = 0; i < std::min(ranks.size(), kMost); ++i) {
    text += concat(i > 0 ? ", " : "", "rank ", ranks[i]);
  }
  return ranks.size() > kMost ? concat(text, " and ", ranks.size() - kMost, " more") : text;
}

}  // namespace

Engine::Engine(cpu::Rings rings, Endpoint& endpoint, gpu::Rank* device, Options options,
               Listeners listeners)
    : endpoint_(endpoint),
      doorbell_(endpoint.window()->doorbell()),
      device_(device),
      options_(options),
      listeners_(std::move(listeners)),
      rings_(std::move(rings)),
      sequencer_(rings_),
      thread_([this] {
        set_up_thread("ep-engine", endpoint_.options().proxy.cores);
        std::fesetenv(FE_DFL_ENV);  // The creator may flush subnormals to zero.
        try {
          run();
        } catch (const std::exception& error) {
          if (!is_ending_.load(std::memory_order_relaxed)) listeners_.on_failure(error.what());
          fail(error.what());
        }
        wind_up();
      }) {}

Engine::~Engine() {
  close(0s);
  join();
}

void Engine::submit(Call call) {
  if (!call.site) {
    throw Error("a call has no site number: its program was compiled before any Group existed");
  }
  std::unique_lock lock(mutex_);
  if (ending_) {
    lock.unlock();
    return call.complete(ending_->error);
  }
  inbox_.push_back(std::move(call));
  has_mail_.store(true, std::memory_order_relaxed);  // The mutex and the doorbell order these.
  lock.unlock();
  doorbell_.ring();
}

void Engine::fail(const std::string& error) { end({error, true, kFailureLinger}); }

void Engine::close(Duration linger) { end({"the group was closed", false, linger}); }

void Engine::join() {
  if (thread_.joinable()) thread_.join();
}

void Engine::end(Ending ending) {
  {
    const std::lock_guard lock(mutex_);
    if (ending_) return;
    ending_ = std::move(ending);
    if (device_) device_->abort(ending_->error);
    endpoint_.wait_no_later_than(after(ending_->linger));
  }
  is_ending_.store(true, std::memory_order_relaxed);
  doorbell_.ring();
}

void Engine::run() {
  Idler idler(doorbell_);
  while (!is_ending_.load(std::memory_order_relaxed)) {
    if (options_.sequenced) {
      // Between calls it sleeps at once: a core that looks busy gets none of XLA's threads.
      const bool progress = step();
      if (!idler.should_sleep(progress, !calls_.empty())) continue;
    }
    watch_peers();
    watch_deadline();
    sleep();
  }
}

void Engine::sleep() {
  // With the doorbell armed, the proxy would make a system call for each arrival, to no purpose.
  if (!options_.sequenced) return std::this_thread::sleep_for(kDeviceLookInterval);
  if (device_) return doorbell_.sleep(kDeviceLookInterval);
  doorbell_.sleep(exchange_ && options_.quiet_peers ? Duration(kPollInterval) : kLookInterval);
}

bool Engine::step() {
  bool progress = admit();
  progress |= sequencer_.poll();
  if (!exchange_) {
    const std::optional<Site> site = sequencer_.take_grant();
    if (!site) return progress;
    running_ = calls_.find(*site);
    if (running_ == calls_.end()) throw Error("rank 0 granted a call that was never posted");
    launch(running_->second);
  } else if (!exchange_->advance()) {
    return progress;
  }
  last_progress_ = Clock::now();
  if (!exchange_ || exchange_->done()) finish_running();
  return true;
}

void Engine::launch(Call& call) {
  if (device_) return device_->launch(call.operation, call.describe(), device_->stream());
  exchange_ =
      cpu::make_exchange({rings_, calls(), call.describe(), listeners_.on_fault}, call.operation);
  exchange_->start();
}

void Engine::finish_running() {
  exchange_.reset();
  finished_.fetch_add(1, std::memory_order_relaxed);
  auto complete = std::move(calls_.extract(running_).mapped().complete);
  if (!device_) return complete("");
  // A rank outlives what is on its stream.
  const auto report = [device = device_, complete] {
    complete(device->failure().value_or(device->interruption().value_or("")));
  };
  device_->device().then(report, device_->stream());
}

bool Engine::admit() {
  if (!has_mail_.load(std::memory_order_relaxed)) return false;
  // The leader's own arrival must not restart the wait of a rank that came earlier.
  if (calls_.empty() && !sequencer_.longest_unready()) last_progress_ = Clock::now();
  std::vector<Site> sites;
  {
    const std::lock_guard lock(mutex_);
    has_mail_.store(false, std::memory_order_relaxed);
    for (Call& call : inbox_) {
      sites.push_back(*call.site);
      calls_.emplace(sites.back(), std::move(call));
    }
    inbox_.clear();
  }
  for (const Site& site : sites) sequencer_.post(site);
  return true;
}

void Engine::watch_peers() {
  if (const auto failure = device_ ? device_->failure() : std::nullopt) throw Error(*failure);
  if (Clock::now() >= next_look_) {
    endpoint_.look_for_lost_processes();
    next_look_ = after(kLookInterval / 2);
  }
  // A peer hangs up only after its farewell has landed. So read the losses first.
  const auto losses = endpoint_.losses().causes();
  for (uint32_t peer : rings_.peers()) {
    cpu::RingReader& in = rings_.at(peer, rings_.layout().farewell().index).in;
    const std::byte* message = departed_.contains(peer) ? nullptr : in.peek(sizeof(Farewell));
    if (message == nullptr) continue;
    Farewell farewell;
    std::memcpy(&farewell, message, sizeof(farewell));
    farewell.error[sizeof(farewell.error) - 1] = 0;
    if (farewell.error[0] != 0) throw Error(farewell.error);
    departed_[peer] = farewell.calls_finished;
  }
  for (const auto& [peer, cause] : losses) {
    if (peer == Losses::kEveryone)
      throw Error("the proxy of rank ", rings_.rank(), " failed: ", cause);
    if (!departed_.contains(peer)) throw Error("lost rank ", peer, ": ", cause);
  }
  for (const auto& [peer, finished] : departed_) {
    const uint64_t submitted = finished_.load(std::memory_order_relaxed) + calls_.size();
    if (std::max(submitted, device_ ? device_->totals().started : 0) <= finished) continue;
    throw Error("rank ", peer, " closed its group or exited after ", finished, " calls, but rank ",
                rings_.rank(), " has made more");
  }
}

void Engine::watch_deadline() {
  const Duration timeout = endpoint_.options().timeout, idle = Clock::now() - last_progress_;
  const auto time_out = [&](const std::vector<uint32_t>& ranks, const std::string& what) {
    throw failures::timeout(timeout, list_ranks(ranks), what);
  };
  if (idle < timeout) return;
  if (exchange_) {
    time_out(exchange_->awaited(), "in " + running_->second.describe());
  } else if (const auto unready = sequencer_.longest_unready()) {
    if (Clock::now() - unready->since < timeout) return;
    time_out(unready->missing, concat("to reach ", unready->site.describe()));
  } else if (!calls_.empty() && idle >= timeout + kLeaderGrace) {
    time_out({Sequencer::kLeader}, concat("to reach ", calls_.begin()->first.describe()));
  }
}

void Engine::wind_up() {
  std::vector<Call> unposted;
  {
    const std::lock_guard lock(mutex_);
    unposted.swap(inbox_);
  }
  exchange_.reset();
  cpu::row_kernels().fence();  // No streamed store may land after XLA has taken its buffers back.
  for (auto& [site, call] : calls_) call.complete(ending_->error);
  for (Call& call : unposted) call.complete(ending_->error);
  calls_.clear();

  Farewell farewell{calls(), {}};
  if (ending_->failed) ending_->error.copy(farewell.error, sizeof(farewell.error) - 1);
  const Deadline deadline = after(ending_->linger);
  for (uint32_t peer : rings_.peers()) {
    cpu::RingWriter& out = rings_.at(peer, rings_.layout().farewell().index).out;
    try {
      if (std::byte* message = out.reserve(sizeof(farewell))) {
        std::memcpy(message, &farewell, sizeof(farewell));
        out.commit(sizeof(farewell));
      }
    } catch (const Error&) {
      // The proxy is stuck. This peer will see the connection close instead.
    }
  }
  endpoint_.close(deadline);
}

}  // namespace uccl_ep
