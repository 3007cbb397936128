// Sets up and joins threads. Names and scheduling cannot change results, so failures are ignored.
#include "proxy/os/thread.h"

#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

#include "proxy/os/error.h"

namespace uccl_ep {

void set_up_thread(const char* name, std::span<const int> cores) {
  pthread_setname_np(pthread_self(), name);
  run_on_cores(cores);
}

void run_on_cores(std::span<const int> cores) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (int core : cores) CPU_SET(core, &mask);
  if (cores.empty() && sched_getaffinity(getpid(), sizeof(mask), &mask) != 0) return;
  sched_setaffinity(0, sizeof(mask), &mask);
}

void move_to_cores(std::span<const int> cores) {
  if (cores.empty() || std::ranges::find(cores, sched_getcpu()) != cores.end()) return;
  cpu_set_t allowed, wanted;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
  CPU_ZERO(&wanted);
  for (int core : cores) CPU_SET(core, &wanted);
  CPU_AND(&wanted, &wanted, &allowed);
  if (sched_setaffinity(0, sizeof(wanted), &wanted) != 0) return;
  sched_setaffinity(0, sizeof(allowed), &allowed);
}

void take_short_turns() {
  // This is the kernel's sched_attr, which older C libraries do not declare.
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime, deadline, period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof(attributes), 0) != 0) return;
  if (attributes.policy != SCHED_OTHER) return;
  attributes.runtime = 100'000;  // These are nanoseconds, and the least that Linux allows.
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

void join_all(std::span<std::future<void>> threads) {
  std::string errors;
  for (auto& thread : threads) {
    try {
      thread.get();
    } catch (const Error& error) {
      errors += concat(errors.empty() ? "" : "; ", error.what());
    }
  }
  if (!errors.empty()) throw Error(errors);
}

}  // namespace uccl_ep
