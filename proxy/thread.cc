// Thread set-up. It only affects speed, so failures are ignored.
#include "proxy/thread.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

namespace uccl_ep {

void set_up_thread(const char* name, std::span<const int> cores) {
  pthread_setname_np(pthread_self(), name);
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (int core : cores) CPU_SET(core, &mask);
  if (cores.empty() && sched_getaffinity(getpid(), sizeof(mask), &mask) != 0) return;
  sched_setaffinity(0, sizeof(mask), &mask);
}

}  // namespace uccl_ep
