// Naming and placing the library's threads.
#pragma once

#include <span>

namespace uccl_ep {

// Names the calling thread, for `top -H` and profilers, and keeps it on `cores`. With no cores it
// may run wherever the process may, whatever the thread that started it was kept to.
void set_up_thread(const char* name, std::span<const int> cores = {});

}  // namespace uccl_ep
