// Names the library's threads, pins them to cores, and joins them.
#pragma once

#include <future>
#include <span>

namespace uccl_ep {

// Names the calling thread, for `top -H` and profilers, and then calls run_on_cores().
void set_up_thread(const char* name, std::span<const int> cores = {});

// Pins the calling thread to `cores`. With none, it gets the process's affinity, not its parent's.
void run_on_cores(std::span<const int> cores);

// Moves the calling thread to one of `cores` that it may use, without pinning it there.
void move_to_cores(std::span<const int> cores);

// Asks Linux 6.12 or later to give the calling thread short turns. It gets no more of a busy core,
// but gets it sooner after it wakes or yields. Otherwise a link would idle while XLA computes.
void take_short_turns();

// Waits for the threads of several ranks, and throws all their errors as one. One rank's failure
// makes others fail, and any of them may be the one that knows the cause.
void join_all(std::span<std::future<void>> threads);

}  // namespace uccl_ep
