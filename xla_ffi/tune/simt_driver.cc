// Runs a GPU candidate on the SIMT executor.
#include <exception>

#include "xla_ffi/gpu/call.h"
#include "xla_ffi/gpu/simt/executor.h"
#include "xla_ffi/tune/driver.h"

int main(int count, char** words) try {
  using namespace uccl_ep;
  using namespace uccl_ep::tune;
  const Arguments arguments(count, words);
  const auto run = reinterpret_cast<void (*)(const void*, void*)>(arguments.find("uccl_ep_script"));
  const auto warp_size = reinterpret_cast<size_t (*)()>(arguments.find("uccl_ep_script_warp"));
  const size_t shared_bytes = 16 * gpu::kMaxThreads;  // A Term for each thread.
  const gpu::simt::Program program{"the candidate", run, sizeof(arguments.arena), shared_bytes};
  gpu::simt::Executor executor({.warp_size = static_cast<uint32_t>(warp_size())},
                               [](const std::string&) {});
  serve([&](Request::Kind kind) {
    if (kind == Request::kRun) executor.run(program, &arguments.arena, 1);
  });
} catch (const std::exception& error) {
  uccl_ep::tune::give_up(error.what());
}
