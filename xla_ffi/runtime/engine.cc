// Decides which thread runs a rank's calls, and when that thread sleeps.
#include "xla_ffi/runtime/engine.h"

#include <cfenv>

#include "proxy/os/thread.h"
#include "xla_ffi/cpu/processor.h"

namespace uccl_ep {
namespace {

using namespace std::chrono_literals;

constexpr auto kCheckInterval = 200ms;       // A lost process or a timeout is noticed this soon.
constexpr auto kDeviceCheckInterval = 10ms;  // A GPU kernel's fault is noticed this soon.
constexpr auto kQuietPollInterval = 100us;

// A submitting thread must go back to XLA soon, because a peer may be waiting in one of XLA's
// collectives, which that thread would run next.
constexpr auto kDriveTime = 10ms;

// The scheduler often puts two ranks' submitting threads on one core. A call that has this much
// work moves to its rank's own cores, which would cost a smaller one more than it gains.
constexpr uint32_t kStepsBeforeMove = 6;

}  // namespace

void Engine::or_fail(auto work) {
  try {
    work();
  } catch (const std::exception& error) {
    if (!inbox_.ended()) on_failure_(error.what());
    fail(error.what());
  }
}

Engine::Engine(RankParts rank, const Options& options, OnFailure on_failure)
    : options_(options),
      on_failure_(std::move(on_failure)),
      doorbell_(rank.endpoint.buffer()->doorbell()),
      rank_(std::move(rank)),
      thread_([this] {
        set_up_thread("ep-engine", rank_.endpoint.options().proxy.cores);
        std::fesetenv(FE_DFL_ENV);  // The creating thread may flush subnormals to zero.
        RunLock run_lock(run_mutex_);
        or_fail([&] { run(run_lock); });
        runner_.abandon(inbox_.ending().error);
        shutdown_.leave(runner_.finished(), inbox_.ending());
      }) {}

Engine::~Engine() {
  close(0s);
  join();
}

Engine::RunLock Engine::submit(Call call) {
  const bool may_drive = !rank_.device && call.site.alone();
  RunLock run_lock(run_mutex_, std::defer_lock);
  inbox_.push(std::move(call), rank_.recorder, [&] { return may_drive && run_lock.try_lock(); });
  if (run_lock && !busy()) return run_lock;
  wake();
  return {};
}

void Engine::drive(RunLock) {
  std::fenv_t environment;
  std::fegetenv(&environment);
  std::fesetenv(FE_DFL_ENV);
  or_fail([&] {
    const Deadline limit = after(kDriveTime);
    Idler idler(doorbell_);
    uint32_t steps = 0;
    do {
      const bool progress = runner_.step();
      if (progress && ++steps == kStepsBeforeMove)
        move_to_cores(rank_.endpoint.options().proxy.cores);
      if (idler.should_sleep(progress)) sleep(limit - Clock::now());
    } while (busy() && !inbox_.ended() && Clock::now() < limit);
  });
  std::fesetenv(&environment);
  if (!busy()) return;
  cpu::row_kernels().fence();  // The engine's thread must see the stores that this one streamed.
  inbox_.mark_pending();
  wake();
}

void Engine::run_unrecorded(const Operation& operation, uint64_t number,
                            const std::string& description, Duration timeout) {
  const RunLock run_lock(run_mutex_);
  if (inbox_.ended()) return;
  std::fesetenv(FE_DFL_ENV);
  or_fail([&] {
    const Deadline deadline = after(timeout);
    const auto exchange = cpu::make_exchange(
        {rank_.rings, number, description, rank_.on_fault, rank_.tuned}, operation);
    exchange->start();
    for (Idler idler(doorbell_); !exchange->done() && !inbox_.ended();) {
      if (!idler.should_sleep(exchange->advance())) continue;
      shutdown_.check_peers(0);
      if (Clock::now() > deadline) {
        throw failures::timeout(timeout, failures::list_ranks(exchange->awaited()),
                                "in " + description);
      }
      doorbell_.sleep(kQuietPollInterval);
    }
  });
}

void Engine::run(RunLock& run_lock) {
  const Duration interval = rank_.device ? kDeviceCheckInterval : kCheckInterval;
  Idler idler(doorbell_);
  while (!inbox_.ended()) {
    const bool progress = options_.sequenced && runner_.step();
    if ((progress || busy()) && !idler.should_sleep(progress)) continue;
    if (const auto error = rank_.device ? rank_.device->failure() : std::nullopt) {
      throw Error(*error);
    }
    shutdown_.check_peers(runner_.submitted());
    watchdog_.check();
    if (options_.sequenced && sequencer_.has_unsent() && sequencer_.poll()) continue;
    if (busy()) {
      sleep(interval);
      continue;
    }
    // An idle engine does not spin, because a core that looks busy gets none of XLA's threads.
    run_lock.unlock();
    idle_bell_.arm();
    if (!inbox_.pending() && !inbox_.ended()) idle_bell_.sleep(interval);
    run_lock.lock();
  }
}

void Engine::sleep(Duration at_most) {
  doorbell_.sleep(runner_.running() && options_.quiet_peers ? kQuietPollInterval : at_most);
}

void Engine::wake() {
  idle_bell_.ring();
  doorbell_.ring();
}

void Engine::end(const Ending& ending) {
  inbox_.end(ending, [&] {
    if (rank_.device) rank_.device->abort(ending.error);
    if (ending.failed) rank_.endpoint.abandon_stalled_peers();
    rank_.endpoint.wait_no_later_than(after(ending.linger));
  });
  wake();
}

void Engine::join() {
  if (thread_.joinable()) thread_.join();
}

}  // namespace uccl_ep
